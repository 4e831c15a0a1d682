"""Answers a batch's lines by the gateway's own routes, a limited number at a time."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from starlette.routing import Route
from starlette.types import Message

from trunkline.gateway.api.base.body import MAX_BODY_BYTES
from trunkline.gateway.request import Caller
from trunkline.gateway.store.leases import TRANSIENT
from trunkline.protocol.batches import Entry
from trunkline.shared.batch_lines import ATTEMPTS, ROUTES, Outcome, read_reply

MAX_RESULT_BYTES = MAX_BODY_BYTES
_SLOT_BYTES = 64 << 10  # a longer line counts as several, which bounds their memory too
_LONGEST_PAUSE = 5.0  # seconds


class Sender:
    def __init__(self, routes: Sequence[Route], concurrency: int) -> None:
        served = {one.path.removeprefix("/v1"): one for one in routes if "/v1/" in one.path}
        self.routes = {path: served[path] for path in ROUTES if path in served}
        self._concurrency = self._free = concurrency
        self._freed = asyncio.Event()
        self._turn = asyncio.Lock()
        self._tenants: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def admit(self, tenant: str, entry: Entry) -> Callable[[object], None]:
        """Wait for room to send it; the result gives that back. Tenants take turns, not batches."""
        slots = min(1 + len(entry.body) // _SLOT_BYTES, self._concurrency)
        async with self._tenants[tenant], self._turn:
            while self._free < slots:
                self._freed.clear()
                await self._freed.wait()
            self._free -= slots

        def release(_: object) -> None:
            self._free += slots
            self._freed.set()

        return release

    async def send(self, tenant: str, entry: Entry) -> Outcome:
        """It waits out an overload or an outage, for as long as its batch lets it."""
        caller, attempts, pause = Caller(entry.id, tenant, batch=True), 0, 0.1
        while True:
            start, body = await self._call(entry, caller)
            if len(body) > MAX_RESULT_BYTES:
                message = f"The answer is over {MAX_RESULT_BYTES >> 20} MiB; ask for less."
                return Outcome(None, ("result_too_large", message))
            status = start["status"]
            attempts += status not in TRANSIENT
            passing = status in TRANSIENT or (attempts < ATTEMPTS and status in (408, 500))
            if not passing or (b"x-should-retry", b"false") in start["headers"]:
                return read_reply(entry, status, body)
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _call(self, entry: Entry, caller: Caller) -> tuple[Message, bytes]:
        route = self.routes[entry.route]
        scope: dict[str, Any] = {
            "type": "http",
            "method": "POST",
            "path": route.path,
            "headers": [(b"content-length", b"%d" % len(entry.body))],
            "caller": caller,
        }
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": entry.body})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        await route.app(scope, inbox.get, send)
        return sent[0], b"".join(message["body"] for message in sent[1:])
