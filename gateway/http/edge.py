"""The layer that every request passes first. It names, admits and counts it."""

import logging
import os
import re
import time
from collections.abc import Awaitable

import orjson
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.api.errors import openai_error
from gateway.api.messages.errors import error_body as anthropic_error
from gateway.errors import ApiError
from gateway.http.access import Access
from gateway.request import Caller
from shared.metrics import GatewayMetrics
from shared.settings.server import ServerSettings

_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_ANTHROPIC_PATH = "/v1/messages"
_CLIENT_LEFT = 499  # nginx's name for a request that got no answer

log = logging.getLogger(__name__)


class Edge:
    """Sets `scope["caller"]`, without which the application answers nothing."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, metrics: GatewayMetrics) -> None:
        self._app = app
        self._access = Access(settings)
        self._metrics = metrics
        self._log_requests = settings.log_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()
        request_id, keys = _read_headers(scope["headers"])
        id_headers = [(b"x-request-id", request_id)]
        path: str = scope["path"]
        if "//" in path or path[-1:] == "/":  # as from a base URL that ends in a slash
            path = scope["path"] = "/" + "/".join(filter(None, path.split("/")))
        if path.startswith(_ANTHROPIC_PATH):
            id_headers.append((b"request-id", request_id))
        status = 0

        # Not a coroutine: each frame of a stream passes through, and should pay for one test only.
        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if not status:
                status = message["status"]
                message = {**message, "headers": [*message.get("headers", ()), *id_headers]}
            return send(message)

        self._metrics.request_began()
        try:
            try:
                scope["caller"] = Caller(request_id.decode(), self._access.admit(scope, keys))
                app = self._app
            except ApiError as error:
                app = _refusal(error, path)
            await app(scope, receive, send_with_id)
        except Exception:
            status = status or 500
            raise
        finally:
            self._metrics.request_ended(status or _CLIENT_LEFT)
            if self._log_requests:
                _log_request(scope, request_id, status or _CLIENT_LEFT, began)


def with_cors(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    """Goes around the edge, since a browser's preflight carries no key."""
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=[origin.rstrip("/") for origin in origins],
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "request-id", "retry-after"],
    )


def _read_headers(headers: list[tuple[bytes, bytes]]) -> tuple[bytes, list[bytes]]:
    """The request's id, which is the client's if that is usable, and the keys that it offers."""
    request_id, keys = None, []
    for name, value in headers:
        if name == b"authorization":
            if value[:7].lower() == b"bearer ":
                keys.append(value[7:].strip())
        elif name == b"x-api-key":
            keys.append(value)
        elif name == b"x-request-id" and _USABLE_ID.fullmatch(value):
            request_id = value
    return request_id or b"req_" + os.urandom(12).hex().encode(), keys[:2]


def _refusal(error: ApiError, path: str) -> Response:
    shape = anthropic_error if path.startswith(_ANTHROPIC_PATH) else openai_error
    headers = {"www-authenticate": "Bearer"} if error.status == 401 else None
    return Response(orjson.dumps(shape(error)), error.status, headers, "application/json")


def _log_request(scope: Scope, request_id: bytes, status: int, began: float) -> None:
    fields = {
        "request_id": request_id.decode(),
        "method": scope["method"],
        "path": scope["raw_path"][:200].decode(),
        "status": status,
        "seconds": round(time.perf_counter() - began, 4),
    }
    log.info("Request", extra={"fields": fields})
