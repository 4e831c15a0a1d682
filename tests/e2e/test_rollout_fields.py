"""The fields that trainers send, through HTTP."""

import base64
import hashlib
import io
import json
import os
import signal

import httpx
import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine_cases import Reference
from tests.harness.rollout_cases import assert_routes, reference_routes
from tests.harness.server import Server, wait_until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello there"}]
IDS = list(range(100, 140))
SHORT = {"max_tokens": 6, "seed": 1, "ignore_eos": True}


def post(server, path, status=200, **body):
    reply = httpx.post(server.url + path, json=body, timeout=120)
    assert reply.status_code == status, reply.text
    return reply.json()


def frames(server, path, **body):
    with httpx.stream(
        "POST", server.url + path, json=body | {"stream": True}, timeout=120
    ) as reply:
        lines = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
        yield from map(json.loads, iter(lines.__next__, "[DONE]"))


def gathered(stream):
    """A stream's own fields, and each choice's, with the ids of all its frames."""
    top, choices = {}, {}
    for frame in stream:
        top |= frame
        for choice in frame["choices"]:
            known = choices.setdefault(choice["index"], {})
            known |= choice | {
                "token_ids": known.get("token_ids", []) + choice.get("token_ids", [])
            }
    return top | {"choices": [choices[index] for index in sorted(choices)]}


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json"))


@pytest.mark.parametrize(
    ("path", "prompt"), [(CHAT, {"messages": HELLO}), (TEXT, {"prompt": "Hi you"})]
)
def test_a_stream_adds_up_to_the_whole_answer(tiny_server, path, prompt):
    body = prompt | SHORT | {"n": 2, "return_token_ids": True, "prompt_logprobs": 2}
    body |= {"token_ids_logprob": [7, 5]}
    whole, streamed = post(tiny_server, path, **body), gathered(frames(tiny_server, path, **body))
    ids = post(tiny_server, "/tokenize", **prompt)["tokens"]
    for answer in (whole, streamed):
        assert answer.get("prompt_token_ids") == (ids if path == CHAT else None)
        for choice, expected in zip(answer["choices"], whole["choices"], strict=True):
            assert (choice["prompt_token_ids"], choice.get("logprobs")) == (ids, None)
            assert choice["token_ids"] == expected["token_ids"]
            meta = choice["meta_info"]
            assert [id_ for _, id_, _ in meta["output_token_logprobs"]] == choice["token_ids"]
            assert [[e[1] for e in row] for row in meta["output_token_ids_logprobs"]] == [
                [7, 5]
            ] * 6
            first, *scores = (answer if path == CHAT else choice)["prompt_logprobs"]
            assert first is None
            for id_, entry, (value, *_) in zip(
                ids[1:], scores, meta["input_token_logprobs"][1:], strict=True
            ):
                assert entry[str(id_)]["logprob"] == value
                assert {1, 2} <= {each["rank"] for each in entry.values()} and len(entry) <= 3


def test_ids_stand_for_a_prompt_in_every_route(tiny_server):
    ids = post(tiny_server, "/tokenize", messages=HELLO)["tokens"]
    asked = SHORT | {"return_token_ids": True}
    expected = post(tiny_server, CHAT, messages=HELLO, **asked)["choices"][0]["token_ids"]
    other = [{"role": "user", "content": "Not this"}]
    for path, more in ((CHAT, {"messages": other}), (CHAT, {}), (TEXT, {})):
        (choice,) = post(tiny_server, path, input_ids=ids, **asked, **more)["choices"]
        assert (choice["prompt_token_ids"], choice["token_ids"]) == (ids, expected)
    body = {"input_ids": [ids, ids], "sampling_params": SHORT, "return_prompt_token_ids": True}
    body |= {"token_ids_logprob": [[expected[0]], [4, 5]], "logprob_start_len": len(ids) - 2}
    first, second = post(tiny_server, "/generate", **body)
    assert (first["prompt_token_ids"], first["output_ids"]) == (ids, expected)
    meta = first["meta_info"]
    assert meta["output_token_ids_logprobs"][0] == meta["output_token_logprobs"][:1]
    assert [row and len(row) for row in second["meta_info"]["input_token_ids_logprobs"]] == [
        None,
        2,
    ]


def test_a_prompt_is_cut_to_its_last_tokens(tiny_server, tokenizer):
    text = "one two three " * 4000  # longer than the context
    ids, asked = tokenizer.encode(text).ids, {"prompt": text, "return_prompt_token_ids": True}
    body = asked | {"truncate_prompt_tokens": 5, "echo": True, "max_tokens": 0}
    (choice,) = post(tiny_server, TEXT, **body)["choices"]
    assert (choice["prompt_token_ids"], choice["text"]) == (ids[-5:], tokenizer.decode(ids[-5:]))
    (choice,) = post(
        tiny_server,
        TEXT,
        **asked,
        truncate_prompt_tokens=-1,
        max_tokens=8180,
        stop_token_ids=[9],
        allowed_token_ids=[9],
    )["choices"]
    assert choice["prompt_token_ids"] == ids[-12:]


def test_only_allowed_tokens_are_written_and_no_bad_word(tiny_server, tokenizer):
    a, b = (tokenizer.token_to_id(letter) for letter in "qz")
    assert tokenizer.encode("qz").ids == [a, b]
    body = {"prompt": "Hi", "n": 4, "max_tokens": 20, "temperature": 50, "seed": 0}
    body |= {"allowed_token_ids": [b, a, a]}
    free, kept = (post(tiny_server, TEXT, **body, bad_words=w)["choices"] for w in ([], ["qz"]))
    assert all("qz" in choice["text"] for choice in free)
    assert all(choice["text"] == "".join(sorted(choice["text"], reverse=True)) for choice in kept)
    assert set("".join(choice["text"] for choice in kept)) == {"q", "z"}
    error = post(tiny_server, TEXT, 422, **body, bad_words=["q", "z"])["error"]
    assert "bad_words" in error["message"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("allowed_token_ids", []),
        ("allowed_token_ids", [10**6, 1]),
        ("allowed_token_ids", [2**40]),
        ("bad_words", [" "]),
        ("bad_words", ["a"] * 1025),
        ("bad_words", ["\x01" * 40]),
        ("input_ids", [-1]),
        ("prompt_logprobs", -1),
        ("prompt_logprobs", 21),
        ("token_ids_logprob", [1] * 1025),
        ("token_ids_logprob", [10**6, 1]),
        ("truncate_prompt_tokens", 0),
        ("logprob_token_ids", [1]),
        ("return_routed_experts", True),
    ],
)
def test_a_bad_value_is_named(tiny_server, field, value):
    assert post(tiny_server, CHAT, 400, messages=HELLO, **{field: value})["error"]["param"] == field


def test_a_field_is_refused_where_it_has_no_answer(tiny_server):
    side = {"truncation_side": "right"}
    for path, body, field in (
        ("/v1/responses", {"input": "Hi", "return_token_ids": True}, "return_token_ids"),
        ("/generate", {"text": "Hi", "bad_words": ["a"]}, "bad_words"),
        (TEXT, {"prompt": "Hi", "truncate_prompt_tokens": 1} | side, "truncation_side"),
    ):
        assert post(tiny_server, path, 400, **body)["error"]["param"] == field


@pytest.mark.parametrize("empty", [None, False, 0, "", [], {}])
def test_what_the_first_release_ignored_is_still_answered(tiny_server, empty):
    flags = ["return_meta_info", "return_prompt_token_ids", "return_routed_experts"]
    others = "input_ids logprob_token_ids routed_experts_prompt_start routed_experts_start_len"
    unused = dict.fromkeys([*flags, *others.split(), "token_ids_logprob"], empty)
    unused |= {"truncation_side": "right", "max_tokens": 1}
    elsewhere = unused | dict.fromkeys(flags, True)
    for path, body in (
        (CHAT, {"messages": HELLO} | unused),
        (TEXT, {"prompt": "Hi"} | unused),
        ("/generate", {"text": ["Hi", "Ho"], "sampling_params": elsewhere} | unused),
        ("/v1/messages", {"messages": HELLO} | elsewhere),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 16} | elsewhere),
    ):
        assert "token_ids" not in json.dumps(post(tiny_server, path, **body))
    plain = post(tiny_server, "/tokenize", messages=HELLO)
    assert post(tiny_server, "/tokenize", messages=HELLO, **unused) == plain


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("sparse"), "deepseek_v3", tokenizer=None)
    return Reference(folder, tolerance=1e-3)


@pytest.fixture(scope="module")
def sparse(reference):
    """A trainer's server, of a folder that has no tokenizer."""
    flags = ["--skip-tokenizer-init", "--enable-return-routed-experts", "--seed", 7]
    flags += ["--logprobs-mode", "processed_logprobs", "--tokenizer-worker-num", 1]
    flags += ["--load-balance-method", "round_robin"]
    with Server(reference.model.name_or_path, "--device", "cpu", "--dp-size", 2, *flags) as server:
        yield server


def flat(text):
    return np.frombuffer(base64.b64decode(text), np.int32)


def test_the_servers_seed_and_mode_apply_and_text_is_refused(sparse):
    body = {"prompt": IDS, "max_tokens": 6, "top_k": 2, "logprobs": 2, "return_token_ids": True}
    (first,) = post(sparse, TEXT, **body)["choices"]
    seed = int.from_bytes(hashlib.sha256(b"7 1").digest()[:8]) % 2**63
    (again,) = post(sparse, TEXT, **body, seed=seed)["choices"]
    assert (first["token_ids"], first["text"]) == (again["token_ids"], "")
    for top in first["logprobs"]["top_logprobs"]:
        assert np.exp([*top.values()]).sum() == pytest.approx(1, abs=1e-5)
    for path, body in (
        (TEXT, {"prompt": "Hi"}),
        (TEXT, {"prompt": IDS, "stop": "."}),
        (TEXT, {"prompt": IDS, "regex": "a"}),
        (CHAT, {"messages": HELLO}),
    ):
        assert "--skip-tokenizer-init" in post(sparse, path, 400, **body)["error"]["message"]


def test_routed_experts_come_in_both_peers_forms(sparse, reference):
    body = SHORT | {"input_ids": IDS, "n": 3, "return_token_ids": True}
    for path in (CHAT, TEXT):
        for answer in (post(sparse, path, **body), gathered(frames(sparse, path, **body))):
            for choice in answer["choices"]:
                routes = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
                assert routes.shape == reference_routes(reference, [1] * 45).shape
                assert_routes(reference, IDS + choice["token_ids"], routes)
    body |= {"return_routed_experts": True, "routed_experts_start_len": 9}
    for answer in (post(sparse, CHAT, **body), gathered(frames(sparse, CHAT, **body))):
        routes = [choice["meta_info"]["routed_experts"] for choice in answer["choices"]]
        assert answer["sglext"] == {"routed_experts": routes[0]}
        for choice, each in zip(answer["choices"], routes, strict=True):
            assert_routes(reference, IDS + choice["token_ids"], flat(each), 9)
    error = post(sparse, CHAT, 400, **body | {"routed_experts_start_len": 41})["error"]
    assert error["param"] == "routed_experts_start_len"


def test_routed_experts_and_bans_survive_a_workers_death(sparse, reference):
    prompts, params = [reference.prompt(30, n) for n in range(4)], SHORT | {"max_tokens": 300}
    params |= {"allowed_token_ids": list(range(20))}
    body = {"input_ids": prompts, "sampling_params": params, "return_routed_experts": True}
    last, victim = {}, sparse.pids("worker")[0]
    for chunk in frames(sparse, "/generate", **body):
        last[chunk["index"]] = chunk
        if victim and len(last) == 4:
            os.kill(victim, signal.SIGKILL)
            victim = None
    metrics = f"{sparse.url}/metrics"
    wait_until(lambda: "failovers_total 0" not in httpx.get(metrics).text, "a failover")
    for index, chunk in last.items():
        assert len(chunk["output_ids"]) == 300 and max(chunk["output_ids"]) < 20
        routes = flat(chunk["meta_info"]["routed_experts"])
        assert_routes(reference, prompts[index] + chunk["output_ids"], routes)
