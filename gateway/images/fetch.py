"""Fetches an image's URL, from the hosts that the operator allows and from no others."""

import asyncio
import socket
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from ssl import SSLContext

import httpx2

from trunkline.gateway.images.decode import BadImage, check_bytes
from trunkline.shared.fair_threads import FairThreads
from trunkline.shared.settings.media import MediaSettings

MAX_REDIRECTS = 5
_AT_ONCE = 32  # for each key, which could otherwise hold all of a gateway's sockets
_HEADERS = {
    "accept": "image/png,image/jpeg,image/webp,image/gif,*/*;q=0.1",
    "accept-encoding": "identity",
    "user-agent": "Trunkline (image fetcher)",  # some hosts refuse a library's default
}
_GLOBAL_IPV6, _NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")


def resolve(host: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return is_public(IPv4Address(address.packed[-4:]))
        if address not in _GLOBAL_IPV6 or address.sixtofour or address.teredo:
            return False
    return address.is_global and not address.is_multicast


class Fetcher:
    def __init__(
        self,
        settings: MediaSettings,
        resolver: Callable[[str], list[str]] = resolve,
        transport: Callable[[], httpx2.AsyncBaseTransport] | None = None,
    ) -> None:
        self._hosts = {_plain(host) for host in settings.hosts}
        self._timeout, self._most = settings.media_timeout, settings.max_image_mb << 20
        self._resolver = resolver
        # Below a client, there are no proxies, cookies, credentials or redirects of its own.
        self._transport = transport or (lambda: httpx2.AsyncHTTPTransport(verify=self._tls))
        self._threads = FairThreads(16, 4, "resolve")  # a look-up cannot be cancelled
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_AT_ONCE)
        )

    def close(self) -> None:
        self._threads.close()

    @cached_property
    def _tls(self) -> SSLContext:
        return httpx2.create_ssl_context()

    async def fetch(self, url: str, user: str, hold: Callable[[int], None]) -> bytes:
        """`hold` is told of each piece's size, and may raise."""
        try:
            async with self._turns[user], asyncio.timeout(self._timeout):
                target = httpx2.URL(url.strip())
                for _ in range(MAX_REDIRECTS + 1):
                    found = await self._visit(target, user, hold)
                    if isinstance(found, bytes):
                        return found
                    target = target.join(found)
        except TimeoutError:
            raise BadImage(f"did not arrive within {self._timeout:g} seconds") from None
        except (httpx2.InvalidURL, ValueError):
            raise BadImage("has or leads to a malformed URL") from None
        except (httpx2.HTTPError, OSError) as error:
            cause = str(error)[:200] or type(error).__name__
            raise BadImage(f"could not be fetched: {cause}") from None
        raise BadImage(f"is redirected more than {MAX_REDIRECTS} times")

    async def _visit(self, url: httpx2.URL, user: str, hold: Callable[[int], None]) -> bytes | str:
        """The file, or where it has moved."""
        *others, last = await self._addresses(url, user)
        for address in others:
            try:
                return await self._get(url, address, hold)
            except httpx2.ConnectError:
                continue
        return await self._get(url, last, hold)

    async def _addresses(self, url: httpx2.URL, user: str) -> list[str]:
        if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 2**16:
            raise BadImage("has or leads to a URL that is not http(s)://HOST/...")
        host = url.raw_host.decode()
        named = not self._hosts.isdisjoint({_plain(host), _plain(url.host)} - {"*"})
        if not named and "*" not in self._hosts:
            raise BadImage(
                f"is at {host[:100]!r}, which is not in --allowed-media-domains; send it as data"
            )
        try:
            found = await asyncio.wrap_future(self._threads.submit(user, self._resolver, host))
        except OSError:
            found = []
        # One message for both, which tells nobody what names exist in a private network.
        if not found or not (named or all(is_public(ip_address(each)) for each in found)):
            raise BadImage(
                f"is at {host[:100]!r}, which has no {'' if named else 'public '}address"
            )
        return found

    async def _get(self, url: httpx2.URL, address: str, hold: Callable[[int], None]) -> bytes | str:
        """Connects to the address that was checked, since a second look-up might give another."""
        request = httpx2.Request(
            "GET",
            url.copy_with(host=address),
            headers=_HEADERS | {"host": url.netloc.decode()},
            extensions={"sni_hostname": url.raw_host.decode()},
        )
        async with self._transport() as transport:
            response = await transport.handle_async_request(request)
            if response.has_redirect_location:
                return str(response.headers["location"])
            if response.status_code != 200:
                raise BadImage(f"could not be fetched: its host answered {response.status_code}")
            declared, file = int(response.headers.get("content-length", 0)), bytearray()
            check_bytes(declared, self._most)
            async for piece in response.aiter_raw():
                check_bytes(len(file) + len(piece), self._most)
                hold(len(piece))
                file += piece
            return bytes(file)


def _plain(host: str) -> str:
    return host.lower().strip("[]").removesuffix(".")
