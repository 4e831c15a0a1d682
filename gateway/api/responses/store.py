"""One tenant's stored responses.

A response is two records. Its input holds the whole conversation, so that it outlives the
responses that it continues. The other is rewritten while it runs in the background.
"""

import re
import time
from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from trunkline.gateway.api.base.body import MAX_BODY_BYTES
from trunkline.gateway.api.responses.items import SERVER_ITEMS, has_image, with_ids
from trunkline.gateway.api.responses.shapes import output_items, response_id_of
from trunkline.gateway.errors import ApiError
from trunkline.gateway.store.records import Kind, Records
from trunkline.protocol.responses import Item
from trunkline.protocol.stored import Block, Failure, Response

_FIRST_TYPES = {"message", "reasoning", "function_call", "function_call_output", *SERVER_ITEMS}


def _version(items: Sequence[Item | Block]) -> int:
    plain = all(item.type in _FIRST_TYPES and not item.namespace for item in items)
    return 1 if plain else 2


def _input_version(items: list[Item]) -> int:
    return 3 if any(map(has_image, items)) else _version(items)


RESPONSE: Kind[Response] = Kind("response", 2, Response, lambda one: _version(one.blocks))
INPUT: Kind[list[Item]] = Kind("response-input", 3, list[Item], _input_version)

_ID = re.compile(r"resp_[0-9a-f]{32}")
_ORPHANED = Failure("server_error", "The gateway that ran this response is gone. Send it again.")


class ResponseStore:
    def __init__(self, records: Records, tenant: str) -> None:
        self._records = records
        self._tenant = tenant

    async def check(self) -> None:
        """Raise the store's 503 now, rather than after the work and the headers."""
        await self._records.check()

    async def add(self, response: Response, items: list[Item]) -> None:
        await self._records.put(INPUT, self._tenant, response.id, with_ids(items))
        await self._records.put(RESPONSE, self._tenant, response.id, response)

    async def get(self, name: str) -> Response:
        def fail_orphan(response: Response) -> Response | None:
            if response.alive_until < time.time():
                return replace(response, status="failed", failure=_ORPHANED, turns=[])
            return None

        return await self._while_running(name, fail_orphan)

    async def advance(self, response: Response) -> Response | None:
        """Store its progress, unless it has ended or been taken over. Returns what is stored."""
        return await self._as_attempt(response.id, response.attempt, lambda _: response)

    async def take_over(self, name: str, attempt: int) -> Response | None:
        """Shut out earlier attempts. Returns what they stored, if there is more to do."""
        response = await self._as_attempt(name, attempt, lambda old: replace(old, attempt=attempt))
        mine = response and response.status == "in_progress" and response.attempt == attempt
        return response if mine else None

    async def cancel(self, name: str) -> Response:
        if not (await self.get(name)).echo["background"]:
            raise ApiError("Only a response created with `background` can be cancelled.")
        return await self._while_running(
            name, lambda old: replace(old, status="cancelled", turns=[])
        )

    async def delete(self, name: str) -> None:
        _check_id(name)
        # The input goes first: after a failure in between, deleting again finds the rest.
        await self._records.delete(INPUT, self._tenant, name)
        if not await self._records.delete(RESPONSE, self._tenant, name):
            raise _not_found(name)

    async def input_items(self, name: str) -> list[Item]:
        _check_id(name)
        items = await self._records.get(INPUT, self._tenant, name)
        if items is None:
            raise _not_found(name)
        return items

    async def conversation(
        self, previous: str | None, items: list[Item], most: int = MAX_BODY_BYTES
    ) -> list[Item]:
        """All that came before the new `items`, then those, with references looked up."""
        whole = await self._history(previous) if previous else []
        size = len(msgspec.json.encode(whole))
        outputs: dict[str | None, Item] = {}
        for item in items:
            if item.type == "item_reference":
                if item.id not in outputs:
                    outputs |= await self._siblings(item.id or "")
                item = outputs[item.id]
            size += len(msgspec.json.encode(item))
            if size > most:
                raise ApiError(
                    f"With its history, `input` is over {most >> 20} MiB.", param="input"
                )
            whole.append(item)
        return whole

    async def _history(self, name: str) -> list[Item]:
        try:
            response, items = await self.get(name), await self.input_items(name)
        except ApiError as error:
            if error.status == 404:
                error.param, error.code = "previous_response_id", "previous_response_not_found"
            raise
        if response.status == "in_progress":
            raise ApiError(
                f"The response {name!r} is still in progress; wait for it or cancel it.",
                param="previous_response_id",
            )
        return items + _as_input(response)

    async def _siblings(self, name: str) -> dict[str | None, Item]:
        """The output items, by id, of the response that has the one named."""
        owner = response_id_of(name)
        response = await self._records.get(RESPONSE, self._tenant, owner) if owner else None
        items = {item.id: item for item in _as_input(response)} if response else {}
        if name not in items:
            message = f"No stored response has the output item {name[:100]!r}."
            raise ApiError(message, status=404, param="input", code="item_not_found")
        return items

    async def _as_attempt(
        self, name: str, attempt: int, change: Callable[[Response], Response]
    ) -> Response | None:
        def if_current(old: Response) -> Response | None:
            return change(old) if old.status == "in_progress" and old.attempt <= attempt else None

        return await self._records.update(RESPONSE, self._tenant, name, if_current)

    async def _while_running(
        self, name: str, change: Callable[[Response], Response | None]
    ) -> Response:
        """Whichever gateway ends a response first decides how it ended."""
        _check_id(name)
        response = await self._records.update(
            RESPONSE,
            self._tenant,
            name,
            lambda old: change(old) if old.status == "in_progress" else None,
        )
        if response is None:
            raise _not_found(name)
        return response


def _as_input(response: Response) -> list[Item]:
    return msgspec.convert(output_items(response), list[Item])


def _check_id(name: str) -> None:
    if not _ID.fullmatch(name):
        raise _not_found(name)


def _not_found(name: str) -> ApiError:
    return ApiError(
        f"The response {name[:100]!r} was not found. It was not stored under this API key, or it "
        "has expired or been deleted.",
        status=404,
        code="response_not_found",
    )
