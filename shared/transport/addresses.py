"""The URLs that name workers."""

import ipaddress
import re
import socket
from typing import NamedTuple

import zmq

MAX_URL_LENGTH = 1024

_NETWORK = re.compile(r"(tcp|dns)://(\[[0-9a-f:.]+\]|[a-z0-9_.-]+|\*):([0-9]{1,5})/?", re.I | re.A)
_PATH = re.compile(r"(ipc|file)://(/.+)")


class Address(NamedTuple):
    scheme: str  # tcp, dns, ipc or file
    host: str  # or the path
    port: int = 0

    def __str__(self) -> str:
        if self.scheme in ("ipc", "file"):
            return f"{self.scheme}://{self.host}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def local(self) -> bool:
        """Whether it stays on this machine, and so may go without keys."""
        if self.scheme in ("ipc", "file") or self.host == "localhost":
            return True
        return (ip := self.ip) is not None and ip.is_loopback


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def parse_address(url: str) -> Address:
    """Raises ValueError. Equal addresses come out equal, however they were spelled."""
    if len(url) > MAX_URL_LENGTH:
        raise ValueError(f"A worker's URL may have at most {MAX_URL_LENGTH} characters")
    if url.isprintable() and (match := _PATH.fullmatch(url)):
        if match[1] == "ipc" and len(match[2].encode()) > zmq.IPC_PATH_MAX_LEN:
            raise ValueError(f"The path of {url!r} is longer than {zmq.IPC_PATH_MAX_LEN} bytes")
        return Address(match[1], match[2])
    if (match := _NETWORK.fullmatch(url)) and 0 < int(match[3]) < 65536:
        address = Address(match[1].lower(), match[2].strip("[]").lower(), int(match[3]))
        if ip := address.ip:
            return address._replace(host=str(ip))
        if not match[2].startswith("["):
            return address
    raise ValueError(
        f"{url!r} is not a worker's URL; use tcp://HOST:PORT, dns://NAME:PORT, ipc:///PATH or "
        "file:///PATH"
    )
