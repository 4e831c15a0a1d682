"""Adapters through two gateways and a worker of two ranks, against `peft`."""

import json
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from tests.harness.adapters import ODD, WIDE, Tuned
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import Answer
from tests.harness.engine_cases import Reference
from tests.harness.server import Server, wait_until
from tests.harness.tokenizer import write_byte_tokenizer
from trunkline.shared.adapters import CONFIG_FILE, WEIGHTS_FILE

KEY = {"authorization": "Bearer admin"}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("lora")


@pytest.fixture(scope="module")
def models(root):
    folder = tiny_checkpoint(root / "model", tokenizer=write_byte_tokenizer(root))
    base = Reference(folder, 1e-3)
    return {
        None: base,
        "odd": Tuned(base, root / "odd", ODD),
        "wide": Tuned(base, root / "allowed" / "wide", WIDE, seed=1),
    }


@pytest.fixture(scope="module")
def server(root, models):
    flags = ["--device", "cpu", "--tp-size", 2, "--tokenizer-worker-num", 2]
    flags += ["--served-model-name", "base", "--admin-api-key", "admin", "--max-loras", 2]
    flags += ["--lora-paths", f"odd={root}/odd", "--allowed-lora-dirs", root / "allowed"]
    with Server(root / "model", *flags) as server:
        assert load(server.url, "wide", root / "allowed" / "wide").json() == {
            "success": True,
            "error_message": "",
            "loaded_adapters": {"odd": f"{root}/odd", "wide": f"{root}/allowed/wide"},
        }
        yield server


def post(url, body, headers=KEY):
    return httpx.post(url, json=body, headers=headers, timeout=200)


def load(url, name, folder, **fields):
    return post(f"{url}/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)} | fields)


def unload(url, name):
    return post(f"{url}/unload_lora_adapter", {"lora_name": name})


def question(prompt, name, tokens=8, **fields):
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    return {"input_ids": prompt, "lora_path": name, "sampling_params": sampling} | fields


def results(stream):
    return (json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: {"))


def test_every_dialect_chooses_by_model(server):
    client, texts = server.client, {}
    messages = anthropic.Anthropic(base_url=server.url, api_key="-", max_retries=0).messages
    greedy = {"extra_body": {"temperature": 0, "logit_bias": dict.fromkeys(range(94, 258), -100)}}
    for model, name in [("base", "base"), ("odd", "odd"), ("base:wide", "wide")]:
        chat = client.chat.completions.create(model=model, messages=HELLO, max_tokens=16, **greedy)
        response = client.responses.create(model=model, input=HELLO, max_output_tokens=16, **greedy)
        message = messages.create(model=model, messages=HELLO, max_tokens=16, **greedy)
        completion = client.completions.create(model=model, prompt="a", max_tokens=1)
        assert chat.model == response.model == message.model == completion.model == name
        texts[name] = chat.choices[0].message.content
        assert response.output_text == message.content[0].text == texts[name]
    assert len(set(texts.values())) == 3

    greedy["extra_body"]["lora_path"] = "odd"
    chat = client.chat.completions.create(model="base", messages=HELLO, max_tokens=16, **greedy)
    assert (chat.model, chat.choices[0].message.content) == ("odd", texts["odd"])
    assert [model.id for model in client.models.list()] == ["base", "odd", "wide"]
    assert client.models.retrieve("wide").parent == "base"
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="base:none", prompt="a")


def test_generate_also_takes_the_adapter_among_its_sampling_params(server, models):
    body = question(prompt := models[None].prompt(9, "inner"), None)
    body["sampling_params"]["lora_path"] = "odd"
    answer = post(f"{server.url}/generate", body).json()
    models["odd"].assert_greedy(prompt, Answer(answer["output_ids"]))


def test_unloading_waits_for_another_gateways_request(server, root, models):
    here, there = server.gateway_urls()
    prompt = models[None].prompt(40, "reloaded")
    assert load(f"{here}/v1", "new", root / "allowed" / "wide").is_success
    endless = question(prompt, "new", 8000, stream=True)
    with ThreadPoolExecutor(1) as threads:
        with httpx.stream("POST", f"{there}/generate", json=endless, timeout=200) as stream:
            running = results(stream)
            next(running)
            unloading = threads.submit(unload, f"{here}/v1", "new")
            wait_until(lambda: post(f"{there}/generate", question([1], "new")).status_code == 404)
            assert [next(running) for _ in range(20)][-1]["meta_info"]["finish_reason"] is None
            assert not unloading.done()
        assert unloading.result().json()["success"]

    # Other weights under the name find none of its pages. Its folder is in --lora-paths.
    assert load(there, "new", root / "odd").is_success
    answer = post(f"{here}/generate", question(prompt, "new")).json()
    assert answer["meta_info"]["cached_tokens"] == 0
    models["odd"].assert_greedy(prompt, Answer(answer["output_ids"]))
    assert load(here, "new", root / "allowed" / "wide").status_code == 400
    assert load(here, "new", root / "allowed" / "wide", load_inplace=True).is_success
    answer = post(f"{there}/generate", question(prompt, "new")).json()
    models["wide"].assert_greedy(prompt, Answer(answer["output_ids"]))
    assert unload(here, "new").is_success and unload(there, "new").status_code == 404


def test_loads_that_are_refused(server, root):
    allowed, outside = root / "allowed", shutil.copytree(root / "odd", root / "allowed-not")
    (allowed / "link").symlink_to(outside)
    shutil.copytree(outside, allowed / "half", ignore=lambda *_: [WEIGHTS_FILE])
    (allowed / "half" / WEIGHTS_FILE).symlink_to(outside / WEIGHTS_FILE)
    for name, config in [("dora", {"use_dora": True}), ("misfit", {"r": 5})]:
        (shutil.copytree(outside, allowed / name) / CONFIG_FILE).write_text(json.dumps(config))
    cases = [
        ("x", path, 403, "--allowed-lora-dirs")
        for path in (
            outside,
            allowed / ".." / outside.name,
            allowed / "link",
            allowed / "half",
            "\0",
        )
    ] + [
        ("x", allowed / "absent", 400, "has no adapter_config.json"),
        ("x", allowed / "dora", 400, "use_dora"),
        ("x", allowed / "misfit", 400, "of the rank 5"),
        ("base", allowed / "wide", 400, "name of the base model"),
        ("a\nb", allowed / "wide", 400, "printable"),
        (None, allowed / "wide", 400, "lora_name"),
    ]
    for name, path, status, cause in cases:
        answer = load(server.url, name, path)
        assert answer.status_code == status and cause in answer.json()["error_message"], path
    for path in (f"{v1}/{verb}_lora_adapter" for v1 in ("", "/v1") for verb in ("load", "unload")):
        assert post(server.url + path, {"lora_name": "odd"}, headers={}).status_code == 401
    assert len(server.client.models.list().data) == 3


def test_a_mixed_batch_matches_peft_and_still_does_after_a_kill(server, models):
    prompt, url = models[None].prompt(50, "mixed"), f"{server.url}/generate"
    batch = post(url, question([prompt] * 3, list(models))).json()
    for reference, answer in zip(models.values(), batch, strict=True):
        reference.assert_greedy(prompt, Answer(answer["output_ids"]))

    body, outputs = question([prompt] * 3, list(models), 200, stream=True), {}
    worker = server.pids("worker")[0]
    with httpx.stream("POST", url, json=body, timeout=200) as stream:
        for result in results(stream):
            if len(outputs) == 2 and result["index"] not in outputs:  # all three have begun
                os.kill(worker, signal.SIGKILL)
            outputs[result["index"]] = result["output_ids"]
    for index, reference in enumerate(models.values()):
        assert len(outputs[index]) == 200
        reference.assert_greedy(prompt, Answer(outputs[index]))

    def failovers():
        text = httpx.get(f"{server.url}/metrics", timeout=60).text
        return float(re.search(r"^\S*failovers_total (\S+)", text, re.M)[1])

    wait_until(lambda: failovers() >= 3)
