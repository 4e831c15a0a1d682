"""Runs responses that no connection waits for.

The gateway that runs one rewrites its record at intervals. That one write shows its progress to
the other gateways, renews its lease, and finds out that it has been cancelled or deleted.
"""

import asyncio
import time
from contextlib import suppress

from msgspec.structs import replace

from gateway.api.responses.archive import Archive
from gateway.api.responses.draft import Draft
from gateway.errors import ApiError
from gateway.generation import Generation
from protocol.responses import Item
from protocol.stored import Response

SAVE_INTERVAL = 0.5  # seconds
_LAST_SAVE_SECONDS = 1.0


class Background:
    def __init__(self, lease: float) -> None:
        self._lease = lease  # seconds
        self._running: dict[asyncio.Task[None], Generation] = {}

    async def start(
        self, archive: Archive, generation: Generation, draft: Draft, items: list[Item]
    ) -> Response:
        """Returns the response as any gateway can now find it. Closes the generation in the end."""
        draft.response.alive_until = time.time() + self._lease
        try:
            await archive.add(draft.response, items)
        except BaseException:
            generation.close()
            raise
        task = asyncio.create_task(self._run(archive, generation, draft))
        self._running[task] = generation
        task.add_done_callback(self._running.pop)
        return replace(draft.response, blocks=[])  # the draft will run ahead of the store

    async def drain(self) -> None:
        if self._running:
            await asyncio.wait(self._running)

    async def close(self) -> None:
        """Fail what still runs, so that its clients need not wait for the lease to end."""
        for generation in self._running.values():
            message = "The gateway that ran this response has stopped. Send it again."
            generation.fail(ApiError(message, status=503))
        with suppress(TimeoutError):
            await asyncio.wait_for(self.drain(), _LAST_SAVE_SECONDS)
        for task in self._running:
            task.cancel()

    async def _run(self, archive: Archive, generation: Generation, draft: Draft) -> None:
        response = draft.response
        deadline, unsaved = response.alive_until, False
        with generation:
            while True:
                unsaved |= await _gather(generation, draft)
                try:
                    if unsaved or deadline - time.time() < self._lease * 0.75:
                        response.alive_until = time.time() + self._lease
                        stored = await archive.advance(response)
                        deadline, unsaved = response.alive_until, False
                    else:
                        stored = await archive.get(response.id)
                    if stored.status != "in_progress":
                        return
                except ApiError as error:
                    if error.status != 503 or time.time() > deadline:
                        return  # deleted, or out of reach for so long that it counts as failed


async def _gather(generation: Generation, draft: Draft) -> bool:
    """Add events to the draft until it is time to save it. Returns whether it has changed."""
    if draft.response.status != "in_progress":  # only the last save is left, and it failed
        await asyncio.sleep(SAVE_INTERVAL)
        return False
    changed = False
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(SAVE_INTERVAL):
                async for events in generation:
                    draft.add(events)
                    changed = True
    except ApiError as error:
        draft.fail(error)
        return True
    return changed
