"""One contract, held by both stores, and what each does when it fails."""

import asyncio
import contextlib
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import redis

from tests.harness.redis_server import RedisServer
from trunkline.gateway.errors import ApiError
from trunkline.gateway.store.interface import FOR_GOOD
from trunkline.gateway.store.records import Kind, open_records
from trunkline.gateway.store.sqlite import SqliteStore
from trunkline.shared.child import StartupError
from trunkline.shared.settings.store import StoreSettings

COUNT = Kind("count", 1, int)
NOTE = Kind("note", 1, str)
LISTED = Kind("listed", 1, bytes, pinned=True, listed=True)

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture(params=["sqlite", "redis"])
def settings(request, tmp_path):
    if request.param == "sqlite":
        return {"data_dir": str(tmp_path / "data")}
    return {"store": request.getfixturevalue("redis_server").url}


@contextlib.asynccontextmanager
async def opened(**settings):
    records = open_records(StoreSettings(**settings))
    await records.start()
    try:
        yield records
    finally:
        await records.close()


async def refusal(call):
    with pytest.raises(ApiError) as caught:
        await call
    return caught.value


async def test_records_are_shared_and_outlive_their_writer(settings):
    text = "\x00 '; DROP TABLE records; -- 😀"
    async with opened(**settings) as writer:
        await writer.put(NOTE, "ann", "a", text)
    async with opened(**settings) as one, opened(**settings) as other:
        assert await one.get(NOTE, "ann", "a") == text
        assert await other.delete(NOTE, "ann", "a")
        assert not await other.delete(NOTE, "ann", "a")
        assert await one.get(NOTE, "ann", "a") is None
        assert await one.update(NOTE, "ann", "a", lambda _: "back") is None


async def test_tenants_and_kinds_are_apart(settings):
    async with opened(**settings) as records:
        await records.put(NOTE, "a:b", "c", "mine")
        for kind, tenant, name in [(NOTE, "a", "b:c"), (NOTE, "", "c"), (COUNT, "a:b", "c")]:
            assert await records.get(kind, tenant, name) is None
            assert not await records.delete(kind, tenant, name)
        assert await records.get(NOTE, "a:b", "c") == "mine"


async def test_racing_updates_lose_nothing(settings):
    async with opened(**settings) as one, opened(**settings) as other:
        await one.put(COUNT, "", "n", 0)
        updates = [r.update(COUNT, "", "n", lambda n: n + 1) for r in [one, other] * 10]
        assert sorted(await asyncio.gather(*updates)) == list(range(1, 21))


async def test_one_of_racing_creations_wins(settings):
    async with opened(**settings) as one, opened(**settings) as other:
        racers = enumerate([one, other] * 4)
        won = await asyncio.gather(*[r.create(COUNT, "", "n", n) for n, r in racers])
        assert won.count(True) == 1
        assert await one.get(COUNT, "", "n") == won.index(True)


async def test_records_expire_however_often_they_change(settings):
    async with opened(**settings, store_retention_days=0.3 / 86400) as records:
        await records.put(COUNT, "", "n", 0)
        async with asyncio.timeout(20):
            while await records.update(COUNT, "", "n", lambda n: n + 1):
                await asyncio.wait([asyncio.Future()], timeout=0.05)
        assert await records.get(COUNT, "", "n") is None


async def test_a_newer_record_is_refused_by_name_and_left_alone(settings):
    newer = Kind("note", 2, list[int])
    async with opened(**settings) as records:
        await records.put(newer, "", "a", [1])
        error = await refusal(records.update(NOTE, "", "a", lambda _: "old"))
        assert error.status == 503
        assert "format version 2" in error.message
        assert await records.get(newer, "", "a") == [1]


async def test_a_scan_pages_through_one_tenants_records(settings):
    async with opened(**settings) as one, opened(**settings) as other:
        for name in "dbface":
            await one.put(LISTED, "ann", name, name.encode() + b"\xff")
        await one.put(LISTED, "ann2", "z", b"")
        await one.delete(LISTED, "ann", "b")
        assert await one.keep(LISTED, "ann", "e", -1)
        assert not await one.keep(LISTED, "ann", "e", 100)
        assert await other.scan(LISTED, "ann", 2) == {"a": b"a\xff", "c": b"c\xff"}
        assert list(await other.scan(LISTED, "ann", 9, "b")) == ["c", "d", "f"]
        assert list(await other.scan(LISTED, "ann", 2, descending=True)) == ["f", "d"]
        assert list(await other.scan(LISTED, "ann", 9, "d", descending=True)) == ["c", "a"]
        assert await other.scan(LISTED, "", 9) == {}


async def test_pinned_records_neither_go_nor_push_others_out(tmp_path):
    store = SqliteStore(tmp_path, max_bytes=1 << 20)
    for n in range(8):
        await store.put(f"pinned:{n}", bytes(1 << 18), 100)
    await store.put("small", b"x", 1000)
    await store.sweep()
    assert await store.get("small")
    await store.put("large", bytes(2 << 20), 1000)
    await store.sweep()
    assert not await store.get("large")
    assert len(await store.scan("pinned:", "", 9, False)) == 8
    await store.close()


def test_a_full_disk_still_serves_reads_and_deletes(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=16m none "$0" && exec "$@"']
    if not shutil.which("unshare") or subprocess.run([*mount, tmp_path, "true"]).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    scenario = [sys.executable, Path(__file__).with_name("full_disk.py"), tmp_path]
    subprocess.run([*mount, tmp_path, *scenario], check=True)


async def test_a_full_redis_still_serves_reads_and_deletes(redis_server):
    async with opened(store=redis_server.url) as records:
        for name in "ab":
            await records.put(LISTED, "", name, b"x")
        with redis.Redis.from_url(redis_server.url) as client:
            client.config_set("maxmemory", 1)
        for write in records.put(LISTED, "", "c", b""), records.check():
            assert (await refusal(write)).code == "store_full"
        assert await records.delete(LISTED, "", "a")
        assert await records.scan(LISTED, "", 9) == {"b": b"x"}


async def test_sweeping_gives_the_disk_back(tmp_path):
    store = SqliteStore(tmp_path, max_bytes=2 << 20)
    await store.put("lasting", b"x", FOR_GOOD)
    for n in range(100):
        await store.put(f"expired {n}", b"x", -1)
    for n in range(300):
        await store.put(f"live {n}", bytes(10_000), 1000)
    await store.sweep()
    await store.close()
    with contextlib.closing(sqlite3.connect(tmp_path / "store.sqlite3")) as db:
        keys = {key for (key,) in db.execute("SELECT key FROM records")}
    keys.remove("lasting")
    assert len(keys) > 100
    assert keys == {f"live {n}" for n in range(300 - len(keys), 300)}
    assert (tmp_path / "store.sqlite3").stat().st_size <= 2 << 20


def test_processes_may_create_the_file_at_once(tmp_path):
    script = """
import asyncio, pathlib, sys
from trunkline.gateway.store.sqlite import SqliteStore
async def main():
    for line in sys.stdin:
        store = SqliteStore(pathlib.Path(line.strip()), 1 << 30)
        await store.put(sys.argv[1], b"", 100)
        await store.close()
        print(flush=True)
asyncio.run(main())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        children = [
            stack.enter_context(subprocess.Popen([sys.executable, "-c", script, key], **pipes))
            for key in "abcd"
        ]
        for folder in (tmp_path / str(n) for n in range(8)):
            for child in children:
                print(folder, file=child.stdin, flush=True)
            assert [child.stdout.readline() for child in children] == ["\n"] * 4
            with contextlib.closing(sqlite3.connect(folder / "store.sqlite3")) as db:
                assert db.execute("SELECT count(*) FROM records").fetchone() == (4,)


async def test_the_default_file_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    async with opened() as records:
        await records.put(NOTE, "", "a", "secret")
        paths = [tmp_path / "trunkline", *(tmp_path / "trunkline").iterdir()]
        assert len(paths) > 1
        assert [path.stat().st_mode & 0o077 for path in paths] == [0] * len(paths)


@pytest.mark.parametrize(
    ("pragma", "cause"), [("user_version = 2", "version 2"), ("application_id = 7", "another")]
)
async def test_a_newer_or_foreign_file_stops_the_start(tmp_path, pragma, cause):
    async with opened(data_dir=str(tmp_path)):
        pass
    with contextlib.closing(sqlite3.connect(tmp_path / "store.sqlite3")) as db:
        db.execute(f"PRAGMA {pragma}")
    before = (tmp_path / "store.sqlite3").read_bytes()
    with pytest.raises(StartupError, match=f"{cause}.*--data-dir"):
        await open_records(StoreSettings(data_dir=str(tmp_path))).start()
    assert (tmp_path / "store.sqlite3").read_bytes() == before


async def test_an_unusable_folder_is_a_503_until_it_is_mended(tmp_path, caplog):
    (tmp_path / "data").write_text("a file in the folder's place")
    async with opened(data_dir=str(tmp_path / "data")) as records:
        assert (await refusal(records.put(NOTE, "", "a", "x"))).status == 503
        assert str(tmp_path / "data") in caplog.text
        (tmp_path / "data").unlink()
        await records.put(NOTE, "", "a", "x")
        assert await records.get(NOTE, "", "a") == "x"


async def test_a_locked_file_leaves_the_loop_free(tmp_path):
    async with opened(data_dir=str(tmp_path)) as records:
        with contextlib.closing(sqlite3.connect(tmp_path / "store.sqlite3")) as db:
            db.execute("BEGIN IMMEDIATE")
            writing = asyncio.create_task(records.put(NOTE, "", "a", "x"))
            assert not (await asyncio.wait([writing], timeout=0.1))[0]
        await writing
        assert await records.get(NOTE, "", "a") == "x"


async def test_redis_may_die_hang_and_return(redis_server, monkeypatch, caplog):
    async with opened(store=redis_server.url) as records:
        redis_server.kill()
        redis_server.start()
        await records.put(NOTE, "", "a", "x")  # on a connection that the restart closed

        redis_server.process.send_signal(signal.SIGSTOP)
        with monkeypatch.context() as patch:
            patch.setattr("trunkline.gateway.store.redis.PATIENCE", 0.1)
            assert (await refusal(records.get(NOTE, "", "a"))).status == 503
        redis_server.process.send_signal(signal.SIGCONT)
        assert await records.get(NOTE, "", "b") is None  # and not the late answer about "a"

        redis_server.kill()
        error = await refusal(records.get(NOTE, "", "a"))
        assert (error.status, error.code) == (503, "store_unavailable")
    assert "Redis" in caplog.text
    assert redis_server.password not in caplog.text + error.message


async def test_the_layout_in_redis_is_the_promised_one(redis_server):
    with redis.Redis.from_url(redis_server.url) as client:
        client.set("trunkline:note:ann:old", '{"version":1,"record":"kept"}')
        async with opened(store=redis_server.url) as records:
            assert await records.get(NOTE, "ann", "old") == "kept"
            await records.put(NOTE, "ann", "new", "x")
        value = msgspec.json.decode(client.get("trunkline:note:ann:new"))
        assert value == {"version": 1, "record": "x"}
        assert 29 * 86400 < client.ttl("trunkline:note:ann:new") <= 30 * 86400


@pytest.mark.parametrize(
    "url",
    [
        "http://:hunter2@127.0.0.1",
        "redis://:hunter2/x@127.0.0.1",
        "redis://hunter2:12#3@127.0.0.1",
        "redis://:hunter2@127.0.0.1?nonsense=1",
    ],
)
async def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(StartupError, match="--store") as caught:
        open_records(StoreSettings(store=url))
    assert "hunter2" not in str(caught.value)
    assert caught.value.__suppress_context__
