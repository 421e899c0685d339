"""Builds the exporter of traces from the standard variables. It is imported only where an endpoint is set."""

import os
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Sampler, SamplingResult

from dra_api.errors import AliquotError
from dra_api.tracing import root_ids


class _ClaimIds(RandomIdGenerator):
    def generate_trace_id(self) -> int:
        return root.trace_id if (root := root_ids.get()) else super().generate_trace_id()

    def generate_span_id(self) -> int:
        return root.span_id if (root := root_ids.get()) else super().generate_span_id()


class _ByClaim(Sampler):
    """Samples each span as if it were its trace's root, so a claim is kept whole or not at all."""

    def __init__(self, chosen: Sampler) -> None:
        self._chosen = chosen

    def should_sample(
        self, parent_context: Context | None, trace_id: int, *more: Any, **named: Any
    ) -> SamplingResult:
        # A ratio looks at the low 64 bits, and a UUID fixes the first two of those.
        return self._chosen.should_sample(Context(), trace_id << 2, *more, **named)

    def get_description(self) -> str:
        return f"ByClaim{{{self._chosen.get_description()}}}"


def exporting_provider(service: str, protocol: str) -> TracerProvider:
    if protocol not in ("grpc", "http/protobuf"):
        raise AliquotError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol}. Write grpc or http/protobuf.")
    resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", service)})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False, id_generator=_ClaimIds())
    provider.sampler = _ByClaim(provider.sampler)
    provider.add_span_processor(BatchSpanProcessor(OverGrpc() if protocol == "grpc" else OverHttp()))
    return provider
