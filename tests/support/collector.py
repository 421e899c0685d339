"""Run as a program: an OTLP receiver that appends each span to a file, as a line of JSON."""

import json
import sys
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        with open(sys.argv[2], "a") as file:
            for batch in request.resource_spans:
                service = next(
                    one.value.string_value for one in batch.resource.attributes if one.key == "service.name"
                )
                for span in (span for scope in batch.scope_spans for span in scope.spans):
                    print(
                        json.dumps({"service": service, "name": span.name, "trace": span.trace_id.hex()}),
                        file=file,
                    )
        self.send_response(200)
        self.end_headers()


if __name__ == "__main__":
    ThreadingTCPServer((sys.argv[1], 4318), Receiver).serve_forever()
