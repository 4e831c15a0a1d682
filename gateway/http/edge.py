"""The layer that every request passes first. It names, admits and counts it."""

import logging
import os
import re
import time
from collections.abc import Awaitable, Callable

import orjson
from msgspec.structs import asdict
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trunkline.gateway.errors import ApiError
from trunkline.gateway.http.access import POLLED_PATHS, Access
from trunkline.gateway.request import Caller, Receipt
from trunkline.shared.metrics import GatewayMetrics
from trunkline.shared.settings.server import ServerSettings

_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_ANTHROPIC_PATH = "/v1/messages"
_CLIENT_LEFT = 499  # nginx's name for a request that got no answer
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|[^\\])*?(?:\1(?!\w)|$)""", re.S)
_MAX_LOGGED = 300  # characters of a field

log = logging.getLogger(__name__)


class Edge:
    """Sets `scope["caller"]`, without which the application answers nothing."""

    def __init__(
        self,
        app: ASGIApp,
        settings: ServerSettings,
        metrics: GatewayMetrics,
        error_body: Callable[[ApiError, str], object],
    ) -> None:
        """`error_body` gives an error the shape of the dialect that a path belongs to."""
        self._error_body = error_body
        self._app = app
        self._access = Access(settings)
        self._metrics = metrics
        self._prefix = settings.path_prefix and f"{settings.path_prefix}/"
        self._log_requests = settings.log_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()
        request_id, keys = _read_headers(scope["headers"])
        id_headers = [(b"x-request-id", request_id)]
        path: str = scope["path"]
        if "//" in path or path[-1:] == "/":  # as from a base URL that ends in a slash
            path = scope["path"] = "/" + "/".join(filter(None, path.split("/")))
        # Not as ASGI's `root_path`, which the router would strip after access has been decided.
        if self._prefix and path.startswith(self._prefix):
            path = scope["path"] = path[len(self._prefix) - 1 :]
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

        receipt = Receipt() if self._log_requests else None
        try:
            tenant = self._access.admit(scope, keys)
            scope["caller"] = Caller(request_id.decode(), tenant, receipt=receipt)
            app = self._app
        except ApiError as error:
            app = _refusal(error, self._error_body(error, path))
            receipt = receipt and Receipt(error=error.message)
        # A probe's 503 is no client's error, nor is the 401 that makes the dashboard ask for a key.
        if path in POLLED_PATHS and (app is self._app or not keys):
            return await app(scope, receive, send_with_id)

        self._metrics.request_began()
        try:
            await app(scope, receive, send_with_id)
        except Exception:
            status = status or 500
            raise
        finally:
            self._metrics.request_ended(status or _CLIENT_LEFT)
            if receipt:
                _log_request(scope, request_id, status or _CLIENT_LEFT, began, receipt)


def with_cors(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
    """Goes around the edge, since a browser's preflight carries no key."""
    if not settings.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=[origin.rstrip("/") for origin in settings.allowed_origins],
        allow_credentials=settings.allow_credentials,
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


def _refusal(error: ApiError, body: object) -> Response:
    headers = {"www-authenticate": "Bearer"} if error.status == 401 else None
    return Response(orjson.dumps(body), error.status, headers, "application/json")


def _log_request(
    scope: Scope, request_id: bytes, status: int, began: float, receipt: Receipt
) -> None:
    # What an error quotes comes from the prompt or the answer.
    receipt.error = receipt.error and _QUOTED.sub("'...'", receipt.error[:_MAX_LOGGED])
    receipt.model = receipt.model and receipt.model[:_MAX_LOGGED]
    fields = {
        "request_id": request_id.decode(),
        "method": scope["method"],
        "path": scope["raw_path"][:200].decode(),
        "status": status,
        "seconds": round(time.perf_counter() - began, 4),
        **{name: value for name, value in asdict(receipt).items() if value is not None},
    }
    log.info("Request", extra={"fields": fields})
