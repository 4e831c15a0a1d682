"""Sends a worker the pixels that it asks for."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping

from trunkline.gateway.pool.request_state import RequestState
from trunkline.protocol.wire import Pixels, ToWorker


class PixelSender:
    """One image in each turn of the loop, so that copying them does not pause the streams."""

    def __init__(
        self, send: Callable[[ToWorker], None], inflight: Mapping[int, RequestState]
    ) -> None:
        self._send = send
        self._inflight = inflight
        self._wanted: deque[tuple[int, bytes]] = deque()

    def ask(self, wanted: dict[int, list[bytes]]) -> None:
        if not self._wanted:
            asyncio.get_running_loop().call_soon(self._send_next)
        self._wanted += ((number, each) for number, digests in wanted.items() for each in digests)

    def _send_next(self) -> None:
        while self._wanted:
            number, digest = self._wanted.popleft()
            if request := self._inflight.get(number):  # or else the worker hears that it has left
                self._send(Pixels(number, digest, request.pixels.get(digest, b"")))
                break
        if self._wanted:
            asyncio.get_running_loop().call_soon(self._send_next)
