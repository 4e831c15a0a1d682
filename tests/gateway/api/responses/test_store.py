"""The stored format of the first release opens, with its meaning."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from openai.types.responses import Response

from trunkline.gateway.api.responses.items import to_messages
from trunkline.gateway.api.responses.shapes import response_object
from trunkline.gateway.api.responses.store import INPUT, ResponseStore
from trunkline.gateway.api.responses.tools import ResponsesTools
from trunkline.gateway.errors import ApiError
from trunkline.gateway.images.marks import ImageSources
from trunkline.gateway.request import Message, PastCall
from trunkline.gateway.store.records import Kind, open_records
from trunkline.protocol.responses import Item, Part
from trunkline.shared.settings.store import StoreSettings

ID = "resp_0123456789abcdef0123456789abcdef"


def test_version_1_opens(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.sqlite3")) as db:
        db.executescript(Path(__file__).with_name("store-v1.sql").read_text())

    async def read():
        records = open_records(StoreSettings(data_dir=str(tmp_path)))
        await records.start()
        store = ResponseStore(records, "ann")
        names = ID, "resp_" + "1" * 32, "resp_" + "2" * 32
        found = [await store.get(name) for name in names], await store.conversation(ID, [])
        await records.close()
        return found

    (done, running, failed), items = asyncio.run(read())
    response = Response.model_validate(response_object(done))
    assert (response.status, response.completed_at) == ("completed", 1790000001)
    assert response.output[1].id == "msg_0123456789abcdef0123456789abcdef0001"
    assert response.output[1].content[0].logprobs[0].logprob == -0.5
    usage = response.usage
    assert (usage.total_tokens, usage.input_tokens_details.cached_tokens) == (49, 16)
    assert to_messages(None, items, ResponsesTools(bool), ImageSources()) == (
        Message("user", "Weather?"),
        Message("assistant", "", "Look it up.", (PastCall("call_1", "weather", "{}"),)),
        Message("tool", "Which city?", call_id="call_1", name="weather"),
        Message(
            "assistant", "Wait", "Oslo then.", (PastCall("call_2", "weather", '{"city":"Oslo"}'),)
        ),
    )
    assert running.status == "in_progress"
    assert response_object(failed)["error"] == {"code": "server_error", "message": "Lost."}


def test_an_older_gateway_reads_what_it_understands_and_refuses_the_rest(tmp_path):
    older = Kind(INPUT.name, 1, list[Item])

    async def read(*items):
        records = open_records(StoreSettings(data_dir=str(tmp_path)))
        await records.start()
        try:
            await records.put(INPUT, "ann", ID, list(items))
            assert await records.get(INPUT, "ann", ID) == list(items)
            return await records.get(older, "ann", ID)
        finally:
            await records.close()

    plain = Item("function_call", name="f")
    assert asyncio.run(read(plain)) == [plain]
    for newer in Item("function_call", name="f", namespace="n"), Item("custom_tool_call"):
        with pytest.raises(ApiError, match="version 2"):
            asyncio.run(read(plain, newer))
    image = [Part("input_image", image_url="data:,")]  # which it would take for empty text
    for newer in Item("message", content=image), Item("function_call_output", output=image):
        with pytest.raises(ApiError, match="version 3"):
            asyncio.run(read(plain, newer))
