"""One trace for each claim. Its id is the claim's UID, so components join it with nothing to propagate."""

import hashlib
import uuid
from contextlib import AbstractContextManager

from opentelemetry import trace
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, TraceFlags

_tracer = trace.get_tracer("aliquot")


def trace_id(claim_uid: str) -> int:
    try:
        return uuid.UUID(claim_uid).int
    except ValueError:  # Kubernetes makes UUIDs, but doesn't promise to
        return int.from_bytes(hashlib.sha256(claim_uid.encode()).digest()[:16])


def claim_span(
    name: str, uid: str, namespace: str, claim: str, start_ns: int | None = None
) -> AbstractContextManager[Span]:
    identity = trace_id(uid)
    root = SpanContext(
        identity, identity >> 64 or 1, is_remote=True, trace_flags=TraceFlags(TraceFlags.SAMPLED)
    )
    return _tracer.start_as_current_span(
        name,
        context=trace.set_span_in_context(NonRecordingSpan(root)),
        attributes={"k8s.namespace.name": namespace, "aliquot.claim.name": claim, "aliquot.claim.uid": uid},
        start_time=start_ns,
    )
