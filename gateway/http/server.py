"""Serves an application on the supervisor's socket until SIGTERM, and then drains."""

import asyncio
import contextlib
import math
import resource
import signal
import socket
import ssl
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from gateway.http.connection import Connection
from shared.child import BEAT_INTERVAL, Pulse, StartupError, report_leaving
from shared.launch import LISTEN_BACKLOG
from shared.settings.server import ServerSettings

_UNACKNOWLEDGED_MS = 90_000


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            interface="asgi3",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            backlog=LISTEN_BACKLOG,
            timeout_keep_alive=settings.keep_alive_timeout,
            timeout_graceful_shutdown=math.ceil(settings.drain_timeout),
        )
        config.load()
        config.ssl = _tls(settings)
        super().__init__(config)

    async def serve_on(self, descriptor: int) -> None:
        _raise_open_file_limit()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._drain)
        beating = asyncio.create_task(_beat())
        listener = socket.socket(fileno=descriptor)
        listener.set_inheritable(False)
        # Connections inherit this. Closing alone never frees one whose client has stopped reading.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)
        try:
            await self.serve([listener])
        finally:
            beating.cancel()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again after draining, and end with a failure

    def _drain(self) -> None:
        self.should_exit = True
        report_leaving()


async def _beat() -> None:
    pulse = Pulse()
    while True:
        pulse.beat()
        await asyncio.sleep(BEAT_INTERVAL)


def _tls(settings: ServerSettings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        if settings.ssl_keyfile or settings.ssl_ca_certs:
            raise StartupError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        password = settings.ssl_keyfile_password or ""  # or OpenSSL would ask for it
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password)
        if settings.ssl_ca_certs:
            context.load_verify_locations(settings.ssl_ca_certs)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise StartupError(
            f"Cannot load the TLS files: {error}; check --ssl-certfile, --ssl-keyfile, "
            "--ssl-keyfile-password and --ssl-ca-certs"
        ) from None
    return context


def _raise_open_file_limit() -> None:
    """Each connection is a file, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
