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
                    ids = {"trace": span.trace_id, "id": span.span_id, "parent": span.parent_span_id}
                    facts = {one.key: str(one.value) for one in span.attributes} | {
                        "error": span.status.message
                    }
                    line = {"service": service, "name": span.name, **facts}
                    print(json.dumps(line | {key: value.hex() for key, value in ids.items()}), file=file)
        self.send_response(200)
        self.end_headers()


if __name__ == "__main__":
    ThreadingTCPServer((sys.argv[1], 4318), Receiver).serve_forever()
