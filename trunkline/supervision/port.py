"""The HTTP port: a listening socket for each gateway, among which the kernel deals connections."""

import errno
import socket
from typing import Any

from trunkline.shared.child import StartupError
from trunkline.shared.launch import LISTEN_BACKLOG


class PortTakenError(StartupError):
    """Another program listens there."""


class Port:
    def __init__(self, host: str, number: int) -> None:
        """Check that nobody holds the port; with `SO_REUSEPORT` we would silently share it."""
        if number > 65535:
            raise StartupError(f"There is no port {number}; lower --port")
        try:
            found = socket.getaddrinfo(
                host or None, number, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
            )
            # For a name such as localhost, clients are surest to try its IPv4 address.
            family, _, _, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
            self._family: socket.AddressFamily = family
            with self._socket() as probe:
                probe.bind(address)
                self._address: tuple[Any, ...] = probe.getsockname()
        except (OSError, UnicodeError) as error:
            if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
                raise PortTakenError(
                    f"Port {number} on {host} is in use; free it or choose another --port"
                ) from None
            raise StartupError(
                f"Cannot listen on {host!r}, port {number}: {error}; check --host and --port"
            ) from None

    @property
    def number(self) -> int:
        return int(self._address[1])

    @property
    def authority(self) -> str:
        """`host:port`, as a URL has it."""
        host = self._address[0]
        return f"[{host}]:{self.number}" if ":" in host else f"{host}:{self.number}"

    def listen(self) -> socket.socket:
        listener = self._socket()
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            listener.bind(self._address)
            listener.listen(LISTEN_BACKLOG)
        except OSError:
            listener.close()
            raise
        return listener

    def _socket(self) -> socket.socket:
        made = socket.socket(self._family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # ignore closed connections
        return made
