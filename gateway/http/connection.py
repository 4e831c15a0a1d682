"""uvicorn's httptools connection, with what a port that faces clients needs beside."""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 1024
_FIRST_REQUEST_GRACE = 1.0  # seconds
_DISCARDED_PER_SECOND = 2**28  # bytes of refused bodies, on all connections together


class Connection(HttpToolsProtocol):
    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_when_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()  # after a reset, the timer would keep this in memory

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("This is not a valid HTTP/1.1 request.")
            return
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
            return
        if self.scope and "path" in self.scope:  # the head is complete
            self._head_bytes = 0
            if self.cycle.more_body or self.cycle.response_complete:  # a body may never end
                self._close_when_idle()
        elif self._head_bytes + len(data) > MAX_HEAD_BYTES:
            self.send_400_response(f"The request's headers exceed {MAX_HEAD_BYTES} bytes.")
        else:
            self._head_bytes += len(data)
            if self.cycle is None or self.cycle.response_complete:
                self._close_when_idle()

    @property
    def is_dashboard(self) -> bool:
        """Whether its latest request was the dashboard's poll."""
        return self.cycle is not None and self.cycle.scope["path"] == "/dashboard/state"

    def on_body(self, body: bytes) -> None:
        """Most clients read a refusal only once they have sent all, so the rest is taken in."""
        if not self.cycle.response_complete:
            super().on_body(body)
        elif not self.flow.read_paused:
            self.flow.pause_reading()
            pause = len(body) * len(self.connections) / _DISCARDED_PER_SECOND
            self.loop.call_later(pause, self._read_on)

    def shutdown(self) -> None:
        """Clients retry on a reused connection that closes, but not on a new one."""
        if self.cycle is None:
            self.loop.call_later(_FIRST_REQUEST_GRACE, super().shutdown)
        else:
            super().shutdown()

    def _read_on(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _should_upgrade(self) -> bool:
        return True  # so that uvicorn leaves such a request to `_decline_upgrade`

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parse the request again without its offer, for which the parser would drop the body.

        Java's HTTP client offers HTTP/2 like this on every plain connection.
        """
        method = self.parser.get_method()
        if method == b"CONNECT":
            self.send_400_response("This server is not a proxy.")
            return
        headers = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(
            b"%s %s HTTP/1.1\r\n%s\r\n%s" % (method, self.url, b"".join(headers), rest)
        )

    def _close_when_idle(self) -> None:
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )
