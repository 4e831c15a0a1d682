"""Each API's images, from its SDK through a real gateway to the job that a worker gets."""

import base64
import os
import signal
import socket
from array import array

import anthropic
import httpx
import pytest
from openai.types.responses import ResponseItemList
from starlette.responses import Response

from tests.harness.batches import ended, line, start
from tests.harness.pictures import data_url, picture, saved
from tests.harness.server import wait_until
from tests.harness.tool_server import Served
from trunkline.bench.client import Address
from trunkline.bench.driver import Target, closed_loop
from trunkline.bench.workloads import Workload

FILE = saved(picture(45, 71))
URL, BROKEN = data_url(FILE), data_url(FILE[:-200])
TEXT, IMAGE_TOKEN = {"type": "text", "text": "What is it?"}, 49190
CHAT = "/v1/chat/completions"


def chat(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls]
    return [{"role": "user", "content": [*parts, TEXT]}]


def responses(url):
    parts = [{"type": "input_image", "image_url": url}, TEXT | {"type": "input_text"}]
    return [{"role": "user", "content": parts}]


def block(url):
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    return {"type": "image", "source": source}


@pytest.fixture(scope="module")
def http(seeing):
    with httpx.Client(
        base_url=seeing.url, headers={"x-api-key": seeing.keys[0]}, timeout=60
    ) as one:
        yield one


@pytest.fixture
def sent(seeing, http):
    def last(path=None, **body):
        """The prompt and the images of the last job, after this request if there is one."""
        if path:
            reply = http.post(path, json={"max_tokens": 1} | body)
            assert reply.status_code == 200, reply.text
        job = seeing.worker.jobs()[-1]
        return array("i", job.tokens).tolist(), job.images

    return last


def test_every_api_makes_the_same_job_and_counts_it(seeing, http, sent):
    client = seeing.server.client
    claude = anthropic.Anthropic(
        base_url=seeing.url, api_key=seeing.keys[0], max_retries=0
    ).messages
    usage = client.chat.completions.create(
        model="default", messages=chat(URL), max_tokens=1, n=2
    ).usage
    ids, [image] = job = sent()
    assert ids[image.start : image.end] == [IMAGE_TOKEN] * 64 and image.shape == (1, 512, 512)
    assert usage.prompt_tokens == len(ids)
    assert http.post("/tokenize", json={"messages": chat(URL)}).json()["tokens"] == ids

    asked = {"model": "default", "messages": [{"role": "user", "content": [block(URL), TEXT]}]}
    usage = claude.create(**asked, max_tokens=1).usage
    assert usage.input_tokens + usage.cache_read_input_tokens == len(ids) and sent() == job
    assert claude.count_tokens(**asked).input_tokens == len(ids)

    asked = {"model": "default", "input": responses(URL)}
    assert client.responses.input_tokens.count(**asked).input_tokens == len(ids)
    name = client.responses.create(**asked, max_output_tokens=1, background=True).id
    wait_until(lambda: client.responses.retrieve(name).status != "in_progress")
    assert client.responses.retrieve(name).usage.input_tokens == len(ids) and sent() == job

    batch = start(client, [line("a", CHAT, messages=chat(URL), max_tokens=1)], CHAT)
    [result] = ended(client, batch.id)[1]
    assert result["response"]["body"]["usage"]["prompt_tokens"] == len(ids) and sent() == job

    text = "<|im_start|>User:<image>What is it?<end_of_utterance>\nAssistant:"
    native = {"sampling_params": {"max_new_tokens": 1}}
    assert sent("/generate", text=text, image_data=base64.b64encode(FILE).decode(), **native) == job
    assert sent("/generate", text=[text, text], image_data=[URL, [URL]], **native) == job

    with Served(lambda: Response(FILE)) as host:
        url = f"http://127.0.0.1:{host.port}/a.png"
        assert sent(CHAT, messages=chat(url)) == job
        linked = {"type": "image", "source": {"type": "url", "url": url}}
        assert sent("/v1/messages", messages=[{"role": "user", "content": [linked, TEXT]}]) == job


def test_the_model_says_that_it_sees(http):
    assert http.get("/get_model_info").json()["has_image_understanding"] is True


def test_a_tool_may_return_an_image_in_every_api(sent):
    asked, function = {"role": "user", "content": "Look"}, {"name": "look", "arguments": "{}"}
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}
    job = sent(CHAT, messages=[asked, call, chat(URL)[0] | {"role": "tool", "tool_call_id": "a"}])
    assert len(job[1]) == 1

    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look"}]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(URL), TEXT]}
    assert sent("/v1/messages", messages=[asked, use, {"role": "user", "content": [result]}]) == job

    output = {
        "type": "function_call_output",
        "call_id": "a",
        "output": responses(URL)[0]["content"],
    }
    items = [asked, {"type": "function_call", "call_id": "a", **function}, output]
    assert sent("/v1/responses", input=items) == job


def test_a_stored_response_keeps_its_images(seeing, http, sent):
    create, other = seeing.server.client.responses.create, data_url(picture(9, 9))
    first = create(model="default", input=responses(URL), max_output_tokens=1)
    _, [image] = sent()
    listed = http.get(f"/v1/responses/{first.id}/input_items").json()
    assert ResponseItemList.model_validate(listed).data[0].content[0].image_url == URL
    ids, images = sent("/v1/responses", input=responses(other), previous_response_id=first.id)
    assert images[0] == image and images[1].digest != image.digest
    assert ids.count(IMAGE_TOKEN) == 128
    body = {"input": responses(BROKEN), "previous_response_id": first.id}
    assert http.post("/v1/responses", json=body).json()["error"]["param"] == "input[0].content[0]"


def user(part):
    return [{"role": "user", "content": [TEXT, part]}]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (
            CHAT,
            {"messages": chat(URL, BROKEN), "stream": True},
            "`messages[0].content[1]` is a damaged",
        ),
        (CHAT, {"messages": chat(*[URL] * 5)}, "5 images, and --limit-mm-per-prompt allows 4"),
        (CHAT, {"messages": chat(BROKEN), "max_tokens": 4090}, "maximum context length"),
        (CHAT, {"messages": chat(URL), "mm_processor_kwargs": {"a": 1}}, "mm_processor_kwargs"),
        (CHAT, {"messages": user({"type": "video_url"})}, "no video, audio or files"),
        (CHAT, {"messages": user({"type": "input_audio"})}, "no video, audio or files"),
        (
            "/v1/messages",
            {"messages": user(block(BROKEN))},
            "`messages[0].content[1]` is a damaged",
        ),
        ("/v1/responses", {"input": user({"type": "input_image", "file_id": "f"})}, "file ids"),
        ("/v1/responses", {"input": user({"type": "input_video"})}, "no video, audio or files"),
        ("/v1/responses", {"input": chat(URL)}, "write 'input_image'"),
        ("/v1/responses", {"input": responses(URL), "mm_processor_kwargs": {"a": 1}}, "kwargs"),
        ("/generate", {"text": "<image><image>", "image_data": URL}, "`text` must hold <image>"),
        ("/generate", {"input_ids": [1], "image_data": URL}, "needs `text`"),
        ("/generate", {"text": "a", "video_data": "a.mp4"}, "video_data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_place(http, path, body, words):
    reply = http.post(path, json={"max_tokens": 1} | body)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_a_deadline_ends_the_wait_for_a_host(http):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        messages = chat(f"http://127.0.0.1:{deaf.getsockname()[1]}/")
        assert http.post(CHAT, json={"messages": messages, "timeout": 0.1}).status_code == 408


def test_an_ended_request_gives_its_memory_back(http):
    """However it ends. Each takes 3 MiB of the key's 40."""
    urls = [data_url(picture(4, 4, seed)) for seed in range(4)]
    short, endless = {"max_tokens": 1}, {"messages": chat(*urls), "ignore_eos": True}
    for _ in range(14):
        assert http.post(CHAT, json=endless | short).status_code == 200
        assert http.post(CHAT, json={"messages": chat(*urls[1:], BROKEN)}).status_code == 400
        assert http.post(CHAT, json=endless | {"timeout": 0.01}).status_code == 408
        with http.stream("POST", CHAT, json=endless | {"stream": True}) as left_unread:
            assert left_unread.status_code == 200


def test_a_body_may_be_larger_than_for_text(sent):
    assert sent(CHAT, messages=chat(data_url(FILE + bytes(13 << 20)))) == sent(
        CHAT, messages=chat(URL)
    )


def test_the_benchmark_asks_twice_about_each_new_picture_and_measures_the_second(seeing):
    address = Address("127.0.0.1", int(seeing.url.rpartition(":")[2]), key=seeing.keys[0])
    load, before = Workload(1, 2, 8, 20, picture_side=64, again=True), len(seeing.worker.jobs())
    summary = closed_loop(Target(address, processes=1), load, "seed", 0, 1)
    assert (summary.ok, summary.errors, summary.mean_out) == (2, 0, 20)
    jobs = seeing.worker.jobs()[before:]  # after one pair that warms up
    digests = [job.images[0].digest for job in jobs]
    assert digests[::2] == digests[1::2] and len(set(digests)) == 3
    assert len({job.tokens for job in jobs}) == 6


def test_another_gateway_carries_on_with_the_same_images(seeing, sent):
    """Each process has marks of its own, so the store must hold none."""
    client, jobs = seeing.server.client, seeing.worker.jobs
    first = client.responses.create(model="default", input=responses(URL), max_output_tokens=1)
    asked = {"input": responses(data_url(picture(9, 9))), "previous_response_id": first.id}
    endless = {"model": "default", "background": True, "extra_body": {"ignore_eos": True}}
    name = client.responses.create(**asked, **endless).id
    (ids, images), count = sent(), len(jobs())
    batch = start(client, [line("a", CHAT, messages=chat(URL), ignore_eos=True)], CHAT)
    [of_batch] = wait_until(lambda: jobs()[count:], "the batch's line")
    wait_until(lambda: client.responses.retrieve(name).output_text, "some text")

    os.kill(*seeing.server.pids("gateway"), signal.SIGKILL)
    wait_until(lambda: len(jobs()) == count + 3, "both to be taken over")
    resumed, again = sorted(jobs()[-2:], key=lambda job: job.batch)
    assert (again.tokens, again.images) == (of_batch.tokens, of_batch.images)
    assert array("i", resumed.tokens)[: len(ids)].tolist() == ids and resumed.images == images
    assert len(resumed.tokens) > 4 * len(ids) and len(images) == 2
    client.batches.cancel(batch.id)
    assert client.responses.cancel(name).status == "cancelled"
    assert sent("/v1/responses", **asked) == (ids, images)
