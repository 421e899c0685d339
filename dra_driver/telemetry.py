"""Sets a daemon up: its logs, its trace export, and its clean shutdown."""

import json
import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from opentelemetry import trace

FLUSH_SECONDS = 2


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        if (span := trace.get_current_span().get_span_context()).is_valid:
            line["trace_id"] = trace.format_trace_id(span.trace_id)
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, ensure_ascii=False)


@contextmanager
def running_daemon(service: str) -> Iterator[threading.Event]:
    """Yields the event that a request to stop sets."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    stop = threading.Event()
    for ending in (signal.SIGTERM, signal.SIGINT):
        # From another thread: the interrupted one may hold the event's lock.
        signal.signal(ending, lambda *_: threading.Thread(target=stop.set).start())
    with _exporting_traces(service):
        yield stop


@contextmanager
def _exporting_traces(service: str) -> Iterator[None]:
    def setting(name: str) -> str | None:
        return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(
            f"OTEL_EXPORTER_OTLP_{name}"
        )

    if not setting("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        yield
        return
    from dra_driver.trace_export import exporting_provider

    provider = exporting_provider(service, setting("PROTOCOL") or "http/protobuf")
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        # A dead collector must not hold up a restart.
        flushing = threading.Thread(target=provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(FLUSH_SECONDS)
