"""OpenTelemetry spans: one for each request, and within it one for its generation."""

import time
from collections.abc import Awaitable

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.propagate import extract
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trunkline.gateway.http.access import OPEN_PATHS, POLLED_PATHS
from trunkline.shared.metrics import Generated


class Tracing:
    def __init__(self, app: ASGIApp, endpoint: str, process: str) -> None:
        self._app = app
        ours = Resource.create({"service.name": "trunkline", "service.instance.id": process})
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(_url(endpoint))))
        self._tracer = self._provider.get_tracer("trunkline")
        # By request id, since a generation may end outside its request's task.
        self._parents: dict[str, Context] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path, request_id = scope["method"], scope["path"], scope["caller"].request_id
        if path in OPEN_PATHS or path in POLLED_PATHS:
            return await self._app(scope, receive, send)
        attributes = {"http.request.method": method, "url.path": path, "request.id": request_id}
        parent = extract(Headers(scope=scope))
        span = self._tracer.start_span(method, parent, SpanKind.SERVER, attributes)

        def send_and_note(message: Message) -> Awaitable[None]:
            if status := message.get("status"):
                span.set_attribute("http.response.status_code", status)
                if status >= 500:
                    span.set_status(StatusCode.ERROR)
                if status != 404 and not scope.get("path_params"):  # names must stay few
                    span.update_name(f"{method} {path}")
            return send(message)

        self._parents[request_id] = set_span_in_context(span)
        try:
            await self._app(scope, receive, send_and_note)
        finally:
            self._parents.pop(request_id, None)
            span.end()

    def generated(self, ended: Generated) -> None:
        began = time.time_ns() - int(ended.seconds * 1e9)
        span = self._tracer.start_span(
            "generate",
            self._parents.get(ended.request_id, Context()),
            start_time=began,
            attributes={
                "request.id": ended.request_id,
                "gen_ai.response.finish_reasons": [ended.outcome],
                "gen_ai.usage.input_tokens": ended.prompt_tokens,
                "gen_ai.usage.cache_read.input_tokens": ended.cached_tokens,
                "gen_ai.usage.output_tokens": ended.output_tokens,
            },
        )
        if ended.first_token_seconds is not None:
            span.add_event("first token", timestamp=began + int(ended.first_token_seconds * 1e9))
        if ended.outcome == "error":
            span.set_status(StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        """Send the spans that are left."""
        self._provider.shutdown()


def _url(endpoint: str) -> str:
    url = (endpoint if "://" in endpoint else f"http://{endpoint}").rstrip("/")
    return url if url.count("/") > 2 else f"{url}/v1/traces"
