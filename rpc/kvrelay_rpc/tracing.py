"""Spans over OTLP. Import this only once tracing is known to be on: OpenTelemetry is slow to load."""

import os
import socket
import threading
from collections.abc import Mapping
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_FLUSH_S = 2.0
_PROPAGATOR = TraceContextTextMapPropagator()


class Span:
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer = tracer
        self._span = span
        self._context = trace.set_span_in_context(span, Context())

    @property
    def is_open(self) -> bool:
        return self._span.is_recording()

    def traceparent(self) -> str:
        headers: dict[str, str] = {}
        _PROPAGATOR.inject(headers, self._context)
        return headers["traceparent"]

    def child(self, name: str, **attributes: str | int) -> "Span":
        span = self._tracer.start_span(name, self._context, attributes=_qualified(attributes))
        return Span(self._tracer, span)

    def rename(self, name: str) -> None:
        self._span.update_name(name)

    def note(self, **attributes: str | int) -> None:
        self._span.set_attributes(_qualified(attributes))

    def end(self, error: str | None = None) -> None:
        """`error` is a code. A message could quote the request."""
        if self.is_open:
            if error is not None:
                self._span.set_attribute("error.type", error)
                self._span.set_status(trace.StatusCode.ERROR)
            self._span.end()


class Tracer:
    """Exports from a thread, and drops spans rather than wait for a collector that is slow or gone."""

    def __init__(self, endpoint: str, role: str) -> None:
        if urlsplit(endpoint).path in ("", "/"):
            endpoint = endpoint.rstrip("/") + "/v1/traces"
        instance = f"{socket.gethostname()}:{os.getpid()}"
        ours = Resource({"service.name": f"kvrelay-{role}", "service.instance.id": instance})
        # OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES override ours.
        resource = Resource.create(ours.merge(OTELResourceDetector().detect()).attributes)
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("kvrelay")

    def serve(self, name: str, headers: Mapping[str, str]) -> Span | None:
        """Continues the trace that `headers` name, or begins one. None if it is not sampled."""
        span = self._tracer.start_span(name, _PROPAGATOR.extract(headers, Context()), trace.SpanKind.SERVER)
        return Span(self._tracer, span) if span.is_recording() else None

    def close(self) -> None:
        flush = threading.Thread(target=self._provider.shutdown, name="flush-spans", daemon=True)
        flush.start()
        flush.join(_FLUSH_S)


def _qualified(attributes: Mapping[str, str | int]) -> dict[str, str | int]:
    return {f"kvrelay.{name}": value for name, value in attributes.items()}
