"""Gateways in one process, with a route that echoes, on a real store that fails or is left."""

import asyncio
import contextlib
import json
import random
import sqlite3
from collections import Counter

import httpx
import pytest
from starlette.routing import Router

from tests.harness.batches import ENDED, jsonl, line
from trunkline.gateway.api.base.exchange import route
from trunkline.gateway.api.batches import files, reading, routes, run, upload
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Caller
from trunkline.gateway.store import leases
from trunkline.gateway.store.interface import StoreDownError
from trunkline.gateway.store.records import Records
from trunkline.gateway.store.sqlite import SqliteStore
from trunkline.shared.settings.store import StoreSettings

pytestmark = pytest.mark.anyio
LINES = [line(f"r{k}", prompt=k) for k in range(6)]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(leases, "POLL_INTERVAL", 0.005)
    monkeypatch.setattr(run, "SAVE_INTERVAL", 0.005)
    monkeypatch.setattr(files, "CHUNK_BYTES", 300)
    monkeypatch.setattr("trunkline.gateway.store.reserve.MOST_BYTES", 1 << 18)


class Gateway:
    """`before` is awaited before each of its calls to the store."""

    def __init__(self, folder, lease=60.0, model="m", **settings):
        self.before = self.answering = lambda: asyncio.sleep(0)
        self.asked = []
        self._store = SqliteStore(folder, 1 << 30)
        attempt = self._store._run

        async def intercepted(*arguments, **options):
            await self.before()
            return await attempt(*arguments, **options)

        self._store._run = intercepted
        records = Records(self._store, 1000)
        self.leases = leases.Leases(records, model, lease, lambda: True)
        echo = [route("/v1/completions", self._echo)]
        router = Router(
            routes.Batches(StoreSettings(**settings), records, self.leases, model, echo).routes()
        )

        async def app(scope, receive, send):
            tenant = dict(scope["headers"]).get(b"key", b"").decode()
            await router(scope | {"caller": Caller("test", tenant)}, receive, send)

        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://-/v1")

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        self.before = lambda: asyncio.sleep(0)
        await self.leases.close()
        await self._store.close()

    async def _echo(self, exchange):
        body = await exchange.json()
        self.asked.append((exchange.caller.tenant, body["prompt"]))
        await self.answering()
        await exchange.reply({"text": body["prompt"], "usage": {"output_tokens": 1}})

    async def upload(self, content, key=""):
        form = {"data": {"purpose": "batch"}, "files": {"file": content}}
        return await self.http.post("/files", **form, headers={"key": key})

    async def create(self, file, key=""):
        body = {"input_file_id": file.json()["id"], "endpoint": "/v1/completions"}
        return await self.http.post("/batches", json=body, headers={"key": key})

    async def start(self, lines, key=""):
        file = await self.upload(lines if isinstance(lines, bytes) else jsonl(lines), key)
        return (await self.create(file, key)).json()["id"]

    async def ended(self, name):
        async with asyncio.timeout(60):
            batch = {"status": None}
            while batch["status"] not in ENDED:
                await asyncio.sleep(0.005)
                batch = (await self.http.get(f"/batches/{name}")).json()
        names = batch["output_file_id"], batch["error_file_id"]
        texts = [(await self.http.get(f"/files/{n}/content")).content if n else b"" for n in names]
        return batch, *([json.loads(one) for one in text.splitlines()] for text in texts)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def assert_readable(gateway, name):
    _, results, _ = await gateway.ended(name)
    assert [result["custom_id"] for result in results] == [one["custom_id"] for one in LINES]


def kinds(folder):
    with contextlib.closing(sqlite3.connect(folder / "store.sqlite3")) as db:
        return Counter(key.split(":")[1] for (key,) in db.execute("SELECT key FROM records"))


def stored_lease(folder):
    with contextlib.closing(sqlite3.connect(folder / "store.sqlite3")) as db:
        [(value,)] = db.execute("SELECT value FROM records WHERE key GLOB 'pinned:lease:*'")
    return value.decode()


async def assert_whole(gateway, name):
    batch, results, errors = await gateway.ended(name)
    assert (batch["status"], batch["usage"]["output_tokens"], errors) == ("completed", 6, [])
    assert [(r["custom_id"], r["response"]["body"]["text"]) for r in results] == [
        (f"r{k}", k) for k in range(6)
    ]
    assert len((await gateway.http.get("/files")).json()["data"]) == 2


async def test_a_gateway_may_freeze_at_any_call_and_wake_after_its_successor(tmp_path, caplog):
    async def freeze_at(calls):
        folder, frozen, thaw = tmp_path / str(calls), asyncio.Event(), asyncio.Event()
        async with Gateway(folder, lease=0.3) as first, Gateway(folder) as second:
            name, left = await first.start(LINES), calls

            async def before():
                nonlocal left
                if (left := left - 1) < 0:
                    frozen.set()
                    await thaw.wait()

            first.before = before
            await until(lambda: frozen.is_set() or not first.leases._held)
            second.leases.start()
            await until(lambda: not kinds(folder)["lease"])
            assert kinds(folder).keys() == {"batch", "file", "file-chunk"}
            await assert_whole(second, name)
            first.before = lambda: assert_readable(second, name)
            thaw.set()
            await until(lambda: not first.leases._held)
            assert "failed" not in caplog.text
            await assert_whole(second, name)
        return frozen.is_set()

    assert sum(await asyncio.gather(*map(freeze_at, range(0, 60, 3)))) > 10


async def test_a_gateway_that_finds_its_lease_taken_deletes_what_it_wrote(tmp_path, monkeypatch):
    publish, published = files.FileWriter.publish, asyncio.Event()
    async with Gateway(tmp_path, lease=0.3) as first, Gateway(tmp_path) as second:
        file, confirm = await first.upload(jsonl(LINES)), first.leases.confirm

        async def confirm_late(lease):
            await published.wait()
            return await confirm(lease)

        async def publish_late(*arguments):
            monkeypatch.setattr(files.FileWriter, "publish", publish)
            second.leases.start()
            await until(lambda: not kinds(tmp_path)["lease"])
            await publish(*arguments)
            published.set()
            await asyncio.Event().wait()

        first.leases.confirm = confirm_late
        monkeypatch.setattr(files.FileWriter, "publish", publish_late)
        name = (await first.create(file)).json()["id"]
        await until(lambda: not first.leases._held)
        await assert_whole(second, name)


async def test_a_store_that_often_fails_loses_nothing(tmp_path, monkeypatch):
    rng = random.Random(0)

    async def flaky():
        if rng.random() < 0.1:
            raise StoreDownError("away")

    async with Gateway(tmp_path, lease=0.05) as gateway, Gateway(tmp_path) as client:
        name = await gateway.start(LINES)
        gateway.before = flaky
        gateway.leases.start()
        monkeypatch.setattr(leases, "MAX_CRASHES", 1000)
        await assert_whole(client, name)


async def test_a_leaving_gateway_hands_over_at_once_and_only_to_its_model(tmp_path):
    async with Gateway(tmp_path) as one, Gateway(tmp_path, model="another") as foreign:
        one.answering = lambda: asyncio.sleep(0 if len(one.asked) < 3 else 1000)
        name = await one.start(LINES)
        await until(lambda: len(one.asked) == 6 and kinds(tmp_path)["batch-result"] == 2)
        foreign.leases.start()
        await one.leases.drain()
        await asyncio.sleep(0.05)
        async with Gateway(tmp_path) as other:
            other.leases.start()
            await assert_whole(other, name)
    assert ([prompt for _, prompt in other.asked], foreign.asked) == ([2, 3, 4, 5], [])


@pytest.mark.parametrize(
    ("model", "limit", "cause"),
    [("m", "MAX_CRASHES", "gateways in a row"), ("another", "ABANDONED_SECONDS", "for a day")],
)
async def test_hopeless_work_is_ended(tmp_path, monkeypatch, model, limit, cause):
    monkeypatch.setattr(leases, limit, 1 if model == "m" else 0)
    async with Gateway(tmp_path, lease=0.3) as one, Gateway(tmp_path, model=model) as other:
        one.answering = lambda: asyncio.sleep(0 if len(one.asked) < 2 else 1000)
        name = await one.start(LINES)
        await until(lambda: kinds(tmp_path)["batch-result"])
        one.before = lambda: asyncio.sleep(1000)
        other.leases.start()
        batch, results, errors = await other.ended(name)
    assert (batch["status"], len(results), len(errors), other.asked) == ("failed", 1, 5, [])
    assert cause in batch["errors"]["data"][0]["message"]


async def test_crashes_do_not_add_up_while_a_batch_advances(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "MAX_CRASHES", 2)
    async with contextlib.AsyncExitStack() as stack:

        async def answer_one_line_and_hang(first):
            gateway = await stack.enter_async_context(Gateway(tmp_path, lease=0.3))
            gateway.answering = lambda: asyncio.sleep(0 if len(gateway.asked) < 2 else 1000)
            done = 0 if first else kinds(tmp_path)["batch-result"]
            name = await gateway.start(LINES) if first else gateway.leases.start()
            await until(lambda: kinds(tmp_path)["batch-result"] > done)
            await until(lambda: '"crashes":0' in stored_lease(tmp_path))
            gateway.before = lambda: asyncio.sleep(1000)
            return name

        name, *_ = [await answer_one_line_and_hang(not k) for k in range(4)]
        async with Gateway(tmp_path) as last:
            last.leases.start()
            await assert_whole(last, name)


async def test_an_overload_is_waited_out_and_a_fault_is_tried_three_times(tmp_path):
    statuses = {"busy": [429, 503, 429], "broken": [500] * 9}

    async def answering():
        if left := statuses[gateway.asked[-1][1]]:
            raise ApiError("No.", status=left.pop())

    async with Gateway(tmp_path) as gateway:
        gateway.answering = answering
        name = await gateway.start([line(name, prompt=name) for name in statuses])
        _, [result], [error] = await gateway.ended(name)
    assert (result["custom_id"], error["response"]["status_code"]) == ("busy", 500)
    assert len(statuses["broken"]) == 6


async def test_keys_take_turns_however_many_batches_they_have(tmp_path):
    gate = asyncio.Event()
    async with Gateway(tmp_path, batch_concurrency=1) as gateway:
        gateway.answering = lambda: gate.wait() if not gate.is_set() else asyncio.sleep(0.01)
        for key in "aaaaab":
            await gateway.start(LINES, key)
        await until(lambda: kinds(tmp_path)["batch-part"] == 12)
        assert len(gateway.asked) == 1
        gate.set()
        await until(lambda: len(gateway.asked) == 36)
    assert [key for key, _ in gateway.asked[:20]].count("b") == 6


async def test_a_keys_quota_covers_uploads_batches_and_results(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 1 << 18)
    async with Gateway(tmp_path, files_max_mb=1, batch_concurrency=1) as gateway:
        large = await gateway.upload(bytes(600_000))
        for refused in await gateway.upload(bytes(600_000)), await gateway.create(large):
            assert refused.json()["error"]["code"] == "files_quota_exceeded"
        assert kinds(tmp_path) == {"file": 1, "file-chunk": 3}
        assert (await gateway.upload(bytes(600_000), key="another")).is_success
        gateway.answering = lambda: asyncio.sleep(0.01)
        name = await gateway.start([line(f"r{k}", prompt="x" * 2000) for k in range(100)])
        batch, results, errors = await gateway.ended(name)
    assert (batch["status"], len(results + errors)) == ("failed", 100)
    assert batch["errors"]["data"][0]["code"] == "files_quota_exceeded"
    assert results and errors


async def test_a_file_deleted_while_it_is_read_leaves_nothing_outside_the_quota(tmp_path):
    async with Gateway(tmp_path) as gateway, Gateway(tmp_path) as client:
        file = await client.upload(jsonl(LINES * 3))

        async def delete_after_one_part():
            if kinds(tmp_path)["batch-part"]:
                await client.http.delete(f"/files/{file.json()['id']}")

        gateway.before = delete_after_one_part
        batch, _, _ = await client.ended((await gateway.create(file)).json()["id"])
        await until(lambda: not gateway.leases._held)
    assert (batch["status"], batch["errors"]["data"][0]["code"]) == ("failed", "file_not_found")
    assert kinds(tmp_path) == {"batch": 1}


async def test_limits_on_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 1 << 18)
    monkeypatch.setattr(reading, "MAX_LINES", 3)
    monkeypatch.setattr(reading, "MAX_BODY_BYTES", 4 << 20)
    large = [line("long", prompt="x" * (4 << 20)), line("many", prompt=[0] * 1_200_000), LINES[0]]
    async with Gateway(tmp_path) as gateway:
        _, [result], errors = await gateway.ended(await gateway.start(large))
        assert [error["error"]["code"] for error in errors] == ["request_too_large"] * 2
        assert result["custom_id"] == "r0"
        for content, code in (LINES, "too_many_requests"), (b"\r\n", "empty_file"):
            batch, _, _ = await gateway.ended(await gateway.start(content))
            assert [error["code"] for error in batch["errors"]["data"]] == [code]


def form(*parts, end=b"--\r\n"):
    head = b"--b\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n"
    return b"".join(head % part for part in parts) + b"--b" + end


FILE, PURPOSE = (b'"file"; filename="a"', b"x\r\n--" * 200), (b"purpose", b"batch")


async def send_form(gateway, body, kind="multipart/form-data; boundary=b"):
    async def pieces():  # with no length declared
        for start in range(0, len(body), 7 if len(body) < 5000 else 5000):
            yield body[start : start + (7 if len(body) < 5000 else 5000)]

    return await gateway.http.post("/files", content=pieces(), headers={"content-type": kind})


async def test_a_form_may_come_in_any_order_and_pieces(tmp_path):
    async with Gateway(tmp_path) as gateway:
        body = form(FILE, (b"Purpose", b" Batch "), (b'"expires_after[seconds]"', b"500"))
        file = (await send_form(gateway, body)).json()
        assert file["expires_at"] == file["created_at"] + 500
        assert (await gateway.http.get(f"/files/{file['id']}/content")).content == FILE[1]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (form(FILE), "`purpose`"),
        (form(FILE, (b"purpose", b"fine-tune")), "`purpose`"),
        (form(PURPOSE), "`file`"),
        (form(PURPOSE, (b"file", b"in.jsonl")), "file=@"),
        (form(PURPOSE, FILE, FILE), "one `file`"),
        (form(PURPOSE, (FILE[0], b"")), "empty"),
        (form(PURPOSE, (FILE[0], bytes(3000))), "is over"),
        (form(PURPOSE, FILE, (b"note", bytes(70_000))), "64 KiB"),
        (form(PURPOSE, FILE, (b'"expires_after[seconds]"', b"soon")), "expires_after.seconds"),
        (form(PURPOSE, FILE)[:-200], "last boundary"),
        (b'{"purpose": "batch"}', "not a valid multipart"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_upload_names_the_cause_and_leaves_nothing(tmp_path, monkeypatch, body, cause):
    monkeypatch.setattr(upload, "MAX_FILE_BYTES", 2000)
    async with Gateway(tmp_path) as gateway:
        reply = await send_form(gateway, body)
    assert reply.is_client_error
    assert cause in reply.json()["error"]["message"]
    assert not kinds(tmp_path)
