"""/v1/files and /v1/batches through OpenAI's client, on two gateways."""

import random

import openai
import pytest
from openai.types import FileObject

from tests.harness.batches import ended, jsonl, line, start
from tests.harness.server import wait_until

TEXT = "Hello. " * 10
HELLO = [{"role": "user", "content": TEXT}]
QUICK = line("quick", prompt="Go", max_tokens=1)
ENDLESS = line("endless", prompt="Go", max_tokens=8000, ignore_eos=True)


def refusal(call, *arguments, **fields):
    with pytest.raises(openai.APIStatusError) as caught:
        call(*arguments, **fields)
    return caught.value


def test_a_file_comes_back_as_it_went_and_is_its_keys_alone(one, other, stranger):
    content = random.Random(0).randbytes(1_000_000) + b"\r\n--"
    expiry = {"anchor": "created_at", "seconds": 3600}
    file = one.openai.files.create(
        file=("café <1>.jsonl", content), purpose="batch", expires_after=expiry
    )
    FileObject.model_validate(file.to_dict())
    assert (file.filename, file.bytes) == ("café <1>.jsonl", len(content))
    assert file.expires_at == file.created_at + 3600
    files, strange = other.openai.files, stranger.openai
    for call in strange.files.retrieve, strange.files.content, strange.files.delete:
        assert refusal(call, file.id).status_code == 404
    fields = {"endpoint": "/v1/completions", "completion_window": "24h"}
    assert refusal(strange.batches.create, input_file_id=file.id, **fields).status_code == 404
    assert not strange.files.list().data
    assert files.wait_for_processing(file.id) == file
    assert files.content(file.id).content == content
    assert files.delete(file.id).deleted
    assert refusal(one.openai.files.content, file.id).code == "file_not_found"


def test_each_line_gets_the_answer_or_the_error_of_a_request(one, other, stranger):
    url, asked = "/v1/chat/completions", {"messages": HELLO, "max_tokens": 6, "temperature": 0}
    lines = [
        line("first", url, **asked, stream=True),
        line("refused", url, **asked, top_p=9),
        line("elsewhere", "/v1/completions", prompt="x"),
        line("first", url, **asked),
        line("last", url, **asked, n=2),
    ]
    content = (jsonl(lines) + b"{torn").decode().replace("\n", "\r\n").encode("utf-16")
    started = start(one.openai, content, url, metadata={"k": "v"})
    assert (started.status, started.metadata) == ("validating", {"k": "v"})
    batch, results, errors = ended(other.openai, started.id)
    assert batch.request_counts.to_dict() == {"total": 6, "completed": 2, "failed": 4}
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    direct = one.chat(HELLO)
    assert [(r["custom_id"], r["error"]) for r in results] == [("first", None), ("last", None)]
    assert results[0]["response"]["status_code"] == 200
    assert results[0]["response"]["body"]["choices"] == direct.to_dict()["choices"]
    assert (batch.usage.input_tokens, batch.usage.output_tokens) == (
        2 * direct.usage.prompt_tokens,
        18,
    )
    assert [(e["custom_id"], e["error"]["line"], e["error"]["code"]) for e in errors] == [
        ("refused", 2, "invalid_request_error"),
        ("elsewhere", 3, "mismatched_endpoint"),
        ("first", 4, "duplicate_custom_id"),
        (None, 6, "invalid_json_line"),
    ]
    assert errors[0]["response"]["body"]["error"]["param"] == "top_p"
    assert refusal(one.openai.batches.cancel, batch.id).status_code == 409
    for call in stranger.openai.batches.retrieve, stranger.openai.batches.cancel:
        assert refusal(call, batch.id).status_code == 404
    assert not stranger.openai.batches.list().data


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/v1/responses", {"input": TEXT, "max_output_tokens": 3}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 3}),
    ],
)
def test_other_dialects_count_their_tokens_alike(one, url, body):
    expected = one.chat(HELLO).usage.prompt_tokens
    name = start(one.openai, [line("a", url, **body, temperature=0)], url).id
    usage = ended(one.openai, name)[0].usage
    assert (usage.input_tokens, usage.output_tokens) == (expected, 3)
    assert usage.input_tokens_details.cached_tokens > 0


@pytest.mark.parametrize("how", ["cancelled", "expired"])
def test_a_batch_that_is_cut_short_keeps_what_it_has(one, other, admin, how):
    started = start(one.openai, [ENDLESS, QUICK], window="5s" if how == "expired" else "24h")
    wait_until(lambda: other.openai.batches.retrieve(started.id).request_counts.completed)
    other.openai.files.delete(started.input_file_id)
    one.post("/abort_request", abort_all=True)  # must not pass half an answer off as a result
    if how == "cancelled":
        assert other.openai.batches.cancel(started.id).status == "cancelling"
    batch, [result], [error] = ended(other.openai, started.id)
    assert (batch.status, result["custom_id"], error["custom_id"]) == (how, "quick", "endless")
    assert (error["response"], error["error"]["code"]) == (None, f"batch_{how}")
    assert batch.to_dict()[f"{how}_at"]
    admin.wait_for_idle_workers()


def test_lists_come_in_pages(admin):
    client = admin.openai
    started = [start(client, b'[\n  {"custom_id": 1}\n]') for _ in range(5)]
    batch, _, _ = ended(client, started[-1].id)
    assert (batch.status, batch.errors.data[0].code) == ("failed", "invalid_json_line")
    assert [one.id for one in client.batches.list(limit=2)] == [one.id for one in started][::-1]
    assert [one.id for one in client.files.list(limit=2, order="asc")] == [
        one.input_file_id for one in started
    ]
    assert not client.files.list(purpose="batch_output").data
    for file in client.files.list(limit=2):  # each page follows a file that is gone
        client.files.delete(file.id)
    assert not client.files.list().data


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"endpoint": "/flush_cache"}, "endpoint"),
        ({"completion_window": "8d"}, "completion_window"),
        ({"metadata": {"k": "v" * 513}}, "metadata"),
        ({"input_file_id": "../file"}, "input_file_id"),
    ],
)
def test_a_refusal_names_its_field(one, fields, param):
    file = one.openai.files.create(file=jsonl([QUICK]), purpose="batch")
    usual = {"input_file_id": file.id, "endpoint": "/v1/completions", "completion_window": "24h"}
    assert refusal(one.openai.batches.create, **usual | fields).param == param
