"""SGLang's native routes."""

import contextlib
import json

import jsonschema
import pytest
from tokenizers import Tokenizer

from tests.harness.dialects import CITY

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK, of completions

TEXT = "The end of it is"
GREEDY = {"temperature": 0, "max_new_tokens": 5}
ENDLESS = {"max_new_tokens": None, "ignore_eos": True}


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json"))


@contextlib.contextmanager
def stream(door, **body):
    def chunks(lines):
        for line in filter(None, lines):
            if line == "data: [DONE]":
                return
            yield json.loads(line.removeprefix("data: "))
        raise AssertionError("no [DONE]")

    with door.http.stream("POST", "/generate", json=body | {"stream": True}) as reply:
        assert reply.status_code == 200
        yield chunks(reply.iter_lines())


def test_text_and_ids_give_the_completion(one, tokenizer):
    completion = one.openai.completions.create(
        model="default", prompt=TEXT, max_tokens=5, temperature=0
    )
    ids = tokenizer.encode(TEXT).ids
    for prompt in {"text": TEXT}, {"input_ids": ids}:
        result = one.post("/generate", **prompt, sampling_params=GREEDY, rid="mine")
        assert (
            result["text"] == completion.choices[0].text == tokenizer.decode(result["output_ids"])
        )
        meta = result["meta_info"]
        assert (meta["id"], meta["prompt_tokens"], meta["completion_tokens"]) == (
            "mine",
            len(ids),
            5,
        )
        assert meta["finish_reason"] == {"type": "length", "length": 5}
    stop = result["output_ids"][2]
    stopped = one.post("/generate", text=TEXT, sampling_params=GREEDY | {"stop_token_ids": [stop]})
    assert stopped["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}
    assert stopped["output_ids"] == result["output_ids"][:3]


def test_a_batch_has_settings_for_each_prompt_and_streams_alike(one):
    sampled = {"n": 2, "sampling_seed": 3, "max_new_tokens": 4}
    shaped = {"temperature": 0, "json_schema": json.dumps(CITY)}
    batch = {
        "text": ["A", "B", "C"],
        "sampling_params": [GREEDY, sampled, shaped],
        "rid": list("abc"),
    }
    results = one.post("/generate", **batch)
    assert [result["meta_info"]["id"] for result in results] == list("abbc")
    alone = one.post("/generate", text="B", sampling_params=sampled)
    assert [r["text"] for r in alone] == [r["text"] for r in results[1:3]]
    assert alone[0]["text"] != alone[1]["text"]
    jsonschema.validate(json.loads(results[3]["text"]), CITY)

    texts = [""] * 4
    with stream(one, **batch) as chunks:
        for chunk in chunks:
            assert chunk["text"].startswith(texts[chunk["index"]])
            texts[chunk["index"]] = chunk["text"]
    assert texts == [result["text"] for result in results]


def test_every_choice_has_its_prompts_logprobs_once(one):
    asked = {"text": TEXT, "return_logprob": True, "logprob_start_len": 0}
    results = one.post("/generate", sampling_params={"n": 3, "max_new_tokens": 2}, **asked)
    scores = [result["meta_info"]["input_token_logprobs"] for result in results]
    assert scores == [scores[0]] * 3 and len(scores[0]) == results[0]["meta_info"]["prompt_tokens"]


def test_logprobs_are_the_completions(one, tokenizer):
    asked = {"return_logprob": True, "top_logprobs_num": 2, "return_text_in_logprobs": True}
    meta = one.post("/generate", text=TEXT, sampling_params=GREEDY, logprob_start_len=1, **asked)[
        "meta_info"
    ]
    fields = {"prompt": TEXT, "max_tokens": 5, "temperature": 0, "echo": True, "logprobs": 2}
    theirs = one.openai.completions.create(model="default", **fields).choices[0].logprobs
    values, ids, texts = zip(
        *meta["input_token_logprobs"], *meta["output_token_logprobs"], strict=True
    )
    assert (values[0], meta["input_top_logprobs"][0]) == (None, None)
    assert values[1:] == pytest.approx(theirs.token_logprobs[2:], abs=1e-3)
    for text, token in zip(texts, theirs.tokens[1:], strict=True):
        assert "\ufffd" in text if token.startswith("bytes:") else text == token
    assert list(ids[:4]) == tokenizer.encode(TEXT).ids[1:]
    assert [top[0] for top in meta["output_top_logprobs"]] == meta["output_token_logprobs"]

    scoring = {
        "sampling_params": {"max_new_tokens": 0},
        "logprob_start_len": 0,
        "return_logprob": True,
    }
    scored = one.post("/generate", text=TEXT, **scoring)
    assert (scored["text"], len(scored["meta_info"]["input_token_logprobs"])) == ("", 5)


def test_an_abort_crosses_gateways_but_not_keys(one, other, stranger):
    def ending(chunks):
        *_, last = chunks
        return last["meta_info"]["finish_reason"]["type"]

    endless = {"text": TEXT, "sampling_params": ENDLESS}
    with stream(one, **endless, rid="a") as named, stream(one, **endless, rid="ab") as spared:
        stranger.post("/abort_request", rid="ab")
        stranger.post("/abort_request", abort_all=True)
        other.post("/abort_request", rid="a")
        *_, last = named
        assert last["meta_info"]["finish_reason"]["type"] == "abort"
        # The stranger's aborts took the same road earlier, so they have arrived too.
        beyond = last["meta_info"]["completion_tokens"] + 5
        assert any(chunk["meta_info"]["completion_tokens"] > beyond for chunk in spared)
        other.post("/abort_request", abort_all=True)
        assert ending(spared) == "abort"


def test_a_refused_batch_leaves_nothing_running(one, admin):
    params = [ENDLESS, {"regex": "("}]
    reply = one.http.post(
        "/generate", json={"text": ["A", "B"], "sampling_params": params, "stream": True}
    )
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "regex")
    one.post("/generate", text=TEXT, sampling_params=GREEDY)
    admin.wait_for_idle_workers()


def test_the_cache_is_flushed_through_another_gateway(one, admin):
    def cached():
        return one.post("/generate", text="many words " * 40, sampling_params=GREEDY)["meta_info"][
            "cached_tokens"
        ]

    assert (cached(), cached() > 0) == (0, True)
    assert one.http.post("/flush_cache").status_code in (401, 403)
    admin.post("/flush_cache")
    assert cached() == 0


def test_tokens_go_there_and_back(one, tokenizer):
    text = "Grüße 😀<|end_of_text|>"
    encoding = tokenizer.encode(text)
    assert one.post("/tokenize", prompt=text, return_token_strs=True) == {
        "tokens": encoding.ids,
        "token_strs": encoding.tokens,
        "count": len(encoding.ids),
        "max_model_len": 8192,
    }
    assert one.post("/detokenize", tokens=encoding.ids) == {"text": "Grüße 😀", "prompt": text}
    batch = one.post("/tokenize", prompt=[text, ""])
    assert batch["count"] == [len(encoding.ids), 0]
    back = one.post("/detokenize", tokens=batch["tokens"], skip_special_tokens=False)
    assert back["text"] == [text, ""]
    messages = [{"role": "user", "content": "Hello"}]
    assert (
        one.post("/tokenize", messages=messages)["count"] == one.chat(messages).usage.prompt_tokens
    )


def test_info_has_both_names_and_no_secret(one, other, tiny_model):
    model = one.http.get("/get_model_info").json()
    assert model == other.http.get("/model_info").json()
    assert (model["model_path"], model["model_type"]) == (str(tiny_model), "llama")
    info = one.http.get("/get_server_info")
    assert info.json() == other.http.get("/server_info").json()
    assert (info.json()["tokenizer_worker_num"], info.json()["context_length"]) == (2, 8192)
    assert not any(key in info.text for key in ("ann-key", "bob-key", "admin-key"))


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/generate", {}, "text"),
        ("/generate", {"text": []}, "text"),
        ("/generate", {"text": ""}, "text"),
        ("/generate", {"input_ids": [10**9]}, "input_ids"),
        ("/generate", {"text": ["a", "b"], "rid": ["a"]}, "rid"),
        ("/generate", {"text": ["a"] * 9, "sampling_params": {"n": 128}}, "text"),
        ("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 9000}}, "max_new_tokens"),
        ("/generate", {"text": "a", "image_data": "cat.png"}, "image_data"),
        ("/tokenize", {}, "prompt"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/abort_request", {"rid": ""}, "rid"),
    ],
)
def test_refusals_name_their_field(one, path, body, param):
    reply = one.http.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
