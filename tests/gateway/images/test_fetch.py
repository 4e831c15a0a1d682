"""Fetching URLs. The resolver is fake, and whatever address is chosen, packets go only to the
server that the test has started."""

import asyncio
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from urllib.parse import unquote

import httpx2
import pytest

from trunkline.gateway.images.decode import BadImage
from trunkline.gateway.images.fetch import Fetcher, is_public
from trunkline.shared.settings.media import MediaSettings

PUBLIC, DOWN = "93.184.216.34", "2606:2800:220:1::1"
NAMES = {
    "pictures.test": [PUBLIC],
    "half-down.test": [DOWN, PUBLIC],
    "inside.test": ["10.0.0.5"],
    "both.test": [PUBLIC, "127.0.0.1"],
    "2130706433": ["127.0.0.1"],
    "::1": ["::1"],
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path[1:]
        self.send_response(
            302 if path.startswith(("to/", "loop")) else 404 if path == "no" else 200
        )
        self.send_header("location", unquote(path[3:]) if path.startswith("to/") else "/loop")
        if path == "declared":
            self.send_header("content-length", str(2**21))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(bytes(2**21) if path == "large" else self.headers["host"].encode())
            if path in ("slow", "declared"):
                self.rfile.read(1)  # until the client leaves

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def port():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


class Network:
    def __init__(self, port):
        self.port, self.looked_up, self.connected, self.held = port, [], [], []

    def resolve(self, host):
        self.looked_up.append(host)
        if host not in NAMES:
            raise socket.gaierror
        return NAMES[host]

    def transport(network):
        class ToOurServer(httpx2.AsyncHTTPTransport):
            async def handle_async_request(self, request):
                network.connected.append((request.url.host, request.extensions["sni_hostname"]))
                if request.url.host == DOWN:
                    raise httpx2.ConnectError("unreachable")
                own = httpx2.URL(f"http://127.0.0.1:{network.port}")
                request.url = own.copy_with(raw_path=request.url.raw_path)
                return await super().handle_async_request(request)

        return ToOurServer(verify=False)

    def fetch(self, url, *hosts, **settings):
        settings = MediaSettings(allowed_media_domains=hosts, max_image_mb=1, **settings)
        fetcher = Fetcher(settings, self.resolve, self.transport)
        try:
            return asyncio.run(fetcher.fetch(url, "a", self.held.append))
        finally:
            fetcher.close()


@pytest.fixture
def network(port):
    return Network(port)


def test_it_connects_to_the_address_that_it_checked_under_the_hosts_name(network):
    file = network.fetch("https://Pictures.test:8443/cat.png?v=1", "*")
    assert file == b"pictures.test:8443" and sum(network.held) == len(file)
    assert network.looked_up == ["pictures.test"]
    assert network.connected == [(PUBLIC, "pictures.test")]


def test_it_follows_redirects_and_tries_each_address(network):
    assert (
        network.fetch("http://pictures.test/to/http://half-down.test/to//a", "*")
        == b"half-down.test"
    )
    assert [address for address, _ in network.connected] == [PUBLIC, DOWN, PUBLIC, DOWN, PUBLIC]


def test_a_host_that_is_named_may_be_private(network):
    assert network.fetch("http://inside.test/a", "pictures.test,Inside.test") == b"inside.test"
    assert network.fetch("http://[::1]/a", "[::1]") == b"[::1]"


@pytest.mark.parametrize("redirected", [False, True])
@pytest.mark.parametrize(
    ("url", "allowed", "cause"),
    [
        ("http://inside.test/", "*", "no public address"),
        ("http://both.test/", "*", "no public address"),
        ("http://2130706433/", "*", "no public address"),
        ("http://[::1]/", "*", "no public address"),
        ("http://nowhere.test/", "*", "no public address"),
        ("http://half-down.test/", "pictures.test", "not in --allowed-media-domains"),
        ("http://a.pictures.test/", "pictures.test", "not in --allowed-media-domains"),
        ("http://pictures.test@inside.test/", "pictures.test", "not in --allowed-media-domains"),
        ("ftp://pictures.test/", "*", "not http"),
        ("http://pictures.test:99999/", "*", "not http"),
        ("http://pictures.test:x/", "*", "malformed"),
    ],
)
def test_no_other_is_reached(network, url, allowed, cause, redirected):
    start = "http://pictures.test/to/" + url.replace("[", "%5B").replace("]", "%5D")
    with pytest.raises(BadImage, match=cause):
        network.fetch(start if redirected else url, allowed)
    assert network.connected == [(PUBLIC, "pictures.test")] * redirected
    assert allowed == "*" or set(network.looked_up) <= {allowed}


@pytest.mark.parametrize(
    ("path", "seconds", "cause"),
    [
        ("no", 60, "answered 404"),
        ("loop", 60, "redirected more than 5 times"),
        ("large", 60, "over --max-image-mb"),
        ("declared", 60, "over --max-image-mb"),
        ("slow", 0.2, "within 0.2 seconds"),
    ],
)
def test_a_host_cannot_take_more_time_or_memory(network, path, seconds, cause):
    with pytest.raises(BadImage, match=cause):
        network.fetch(f"http://pictures.test/{path}", "*", media_timeout=seconds)
    assert sum(network.held) <= 2**20


def test_which_addresses_are_public():
    private = """0.0.0.0 10.1.2.3 100.64.0.1 127.8.8.8 169.254.0.9 172.16.0.1 192.168.1.1
        198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 ::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1
        64:ff9b:1::1 2002:7f00:1:: 2001::1 fc00::1 fe80::1 fec0::1 ff0e::1"""
    assert not [one for one in private.split() if is_public(ip_address(one))]
    assert all(is_public(ip_address(one)) for one in (PUBLIC, DOWN, f"64:ff9b::{PUBLIC}"))
