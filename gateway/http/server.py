"""Accepts connections on the supervisor's socket and hands them to uvicorn's HTTP protocol."""

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
from collections.abc import Callable

from starlette.types import ASGIApp
from uvicorn import Config
from uvicorn.server import ServerState

from trunkline.gateway.http.connection import Connection
from trunkline.shared.child import StartupError
from trunkline.shared.settings.server import ServerSettings

_ACCEPTS_PER_TURN = 256
_ACCEPT_PAUSE = 0.5  # seconds, after running out of files
_DASHBOARD_GRACE = 1.5  # seconds, in which an open dashboard asks once more
# A client's kernel takes more only once its program has read 100 to 400 KB, so one that reads
# 1 KB/s shows no sign of life for as many seconds.
_UNREAD_MS = 600_000

log = logging.getLogger(__name__)


class HttpServer:
    """uvicorn's own server leaves accepting to libuv, which takes one connection per turn of the
    loop. On a busy gateway the last of 512 new clients then waits for seconds.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings, descriptor: int) -> None:
        self._config = Config(
            app,
            http=Connection,
            ws="none",
            interface="asgi3",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=settings.keep_alive_timeout,
        )
        self._config.load()
        self._tls = tls_context(settings)
        self._state = ServerState()
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._listener = socket.socket(fileno=descriptor)
        self._listener.set_inheritable(False)
        self._listener.setblocking(False)
        # Connections inherit these. Closing alone never frees one whose client stopped reading.
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MS)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _raise_open_file_limit()

    def start(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    async def drain(self, host_is_draining: Callable[[], bool]) -> None:
        """Take no more connections, and wait until each has had its last answer.

        A dashboard could not connect again, so it keeps its connection to see the drain.
        """
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        told: set[object] = set()
        grace_ends = self._loop.time() + _DASHBOARD_GRACE
        while self._opening or self._state.connections or self._state.tasks:
            for connection in [one for one in self._state.connections if one not in told]:
                assert isinstance(connection, Connection)
                watching = connection.is_dashboard
                if not (watching and (self._loop.time() < grace_ends or host_is_draining())):
                    told.add(connection)
                    connection.shutdown()
            await asyncio.sleep(0.05)

    async def flush(self) -> None:
        """Give requests that were ended by force a moment to tell their clients."""
        if self._state.tasks:
            await asyncio.wait(self._state.tasks, timeout=0.5)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                client, _address = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                log.warning("Cannot accept connections for now: %s", error)
                self._loop.remove_reader(self._listener.fileno())
                self._loop.call_later(_ACCEPT_PAUSE, self.start)
                return
            task = self._loop.create_task(self._open(client))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, client: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(
                lambda: Connection(self._config, self._state, {}, self._loop), client, ssl=self._tls
            )
        except OSError as error:  # the client left, or failed the TLS handshake
            log.debug("Lost a new connection: %s", error)
            client.close()


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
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
