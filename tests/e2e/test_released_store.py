"""A store of commit f4253b3 opens whole. Never write `released_store.jsonl` anew.

It has each kind of record as that commit stored it, and what that commit served of each response.
Words in capitals stand for what differs between runs.
"""

import hashlib
import json
import sqlite3
import time
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import pytest
from redis import Redis

from tests.harness.batches import check_growing, growing, start
from tests.harness.dialects import check_life_cycle
from tests.harness.redis_server import RedisServer
from tests.harness.server import Server, free_port

SCHEMA = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE records (key TEXT NOT NULL PRIMARY KEY, expires REAL NOT NULL, value BLOB NOT NULL);
CREATE INDEX records_by_expiry ON records (expires);
PRAGMA application_id = 1416785515;
PRAGMA user_version = 1;
PRAGMA journal_mode = WAL;
"""


def released(model, worker):
    text = Path(__file__).with_name("released_store.jsonl").read_text(encoding="utf-8")
    tokenizer = hashlib.sha256((model / "tokenizer.json").read_bytes()).hexdigest()[:32]
    text = text.replace("TOKENIZER", tokenizer).replace("WORKER", worker)
    return [json.loads(line) for line in text.replace('"NOW"', str(time.time() + 600)).splitlines()]


def fill_sqlite(folder, values, _):
    with closing(sqlite3.connect(folder / "store.sqlite3")) as db, db:
        db.executescript(SCHEMA)
        rows = [(key, time.time() + 3600, value) for key, value in values.items()]
        db.executemany("INSERT INTO records VALUES (?, ?, ?)", rows)
    return "--data-dir", folder


def fill_redis(folder, values, stack):
    url = stack.enter_context(RedisServer(folder)).url
    with Redis.from_url(url) as client:
        for key, value in values.items():
            client.set(f"trunkline:{key}", value, ex=3600)
    return "--store", url


def includes(new, old):
    """Whether `new` differs from `old` only by added fields."""
    if isinstance(old, dict):
        return all(name in new and includes(new[name], old[name]) for name in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(includes, new, old))
    return new == old


@pytest.mark.parametrize("fill", [fill_sqlite, fill_redis])
def test_every_record_is_served_as_before(tiny_model, tmp_path, fill):
    worker = f"tcp://127.0.0.1:{free_port()}"
    records = released(tiny_model, worker)
    values = {one["key"]: json.dumps(one["value"]).encode() for one in records}
    served = [one["served"] for one in records if "served" in one]
    assert len(served) == 5
    flags = ["--device", "cpu", "--tokenizer-worker-num", 1, "--served-model-name", "default"]
    flags += ["--api-key", "ann-key", "--allowed-lora-dirs", tmp_path]
    flags += ["--admin-api-key", "admin-key"]
    with ExitStack() as stack:
        server = stack.enter_context(Server(tiny_model, *flags, *fill(tmp_path, values, stack)))
        client = server.client
        for old in served:
            name = old["response"]["id"]
            events = [event.to_dict() for event in client.responses.retrieve(name, stream=True)]
            assert [event["type"] for event in events] == old["events"]
            assert includes(check_life_cycle(events), old["response"])
            items = client.responses.input_items.list(name, order="asc").to_dict()["data"]
            assert includes(items, old["items"])
            after = client.responses.create(
                model="default", input="More", previous_response_id=name, max_output_tokens=1
            )
            history = client.responses.input_items.list(after.id).data
            assert len(history) == len(items) + len(old["response"]["output"]) + 1

        def as_admin(path):
            return httpx.get(server.url + path, headers={"x-api-key": "admin-key"}).json()

        assert [model.id for model in client.models.list()] == ["default", "tuned"]
        assert as_admin("/admin/workers")["added"] == [worker]
        if fill is fill_redis:
            assert "other" in [host["name"] for host in as_admin("/dashboard/state")["hosts"]]
        check_growing(client, start(client, growing(2)).id, growing(2))
