"""A mixture of experts with real weights, served on the CPU, against transformers in float32."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.harness.server import Server
from trunkline.shared.checkpoint import resolve

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYERS, LENGTH = 3, 16
CHAT = [
    {"role": "system", "content": "Be brief."},  # the template's own would hold today's date
    {"role": "user", "content": "Why is the sky blue?"},
]


@pytest.fixture
def folder(pytestconfig, tmp_path):
    """Its first layers as published. All 24 take 5 GiB, and come with `--sweep`."""
    whole = Path(resolve(GRANITE, None, weights=True))
    if pytestconfig.getoption("sweep") > 1:
        return whole
    for file in whole.glob("*token*.json"):
        shutil.copyfile(file, tmp_path / file.name)
    config = json.loads((whole / "config.json").read_text()) | {"num_hidden_layers": LAYERS}
    (tmp_path / "config.json").write_text(json.dumps(config))
    kept = {
        name: tensor
        for file in whole.glob("*.safetensors")
        for name, tensor in load_file(file).items()  # mapped, and not yet read
        if ".layers." not in name or int(name.split(".")[2]) < LAYERS
    }
    save_file(kept, tmp_path / "model.safetensors", metadata={"format": "pt"})
    return tmp_path


def reference_logprobs(folder, ids):
    """[positions, vocabulary]"""
    torch.set_num_threads(1)  # on busy cores, threads spend their time waiting for each other
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)


def test_granite_moe_gives_the_greedy_text_of_transformers(folder):
    fields = {"temperature": 0, "max_tokens": LENGTH, "logprobs": True}
    by_id = {"return_tokens_as_token_ids": True}
    with Server(folder, "--device", "cpu", "--context-length", 256) as server:
        [choice] = server.client.chat.completions.create(
            model="default", messages=CHAT, **fields, extra_body=by_id
        ).choices
    entries = choice.logprobs.content
    ids = [int(entry.token.removeprefix("token_id:")) for entry in entries]

    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    best = reference_logprobs(folder, prompt + ids[:-1])[-LENGTH:].max(-1)
    assert ids == best.indices.tolist()
    assert [entry.logprob for entry in entries] == pytest.approx(best.values.tolist(), abs=1e-3)
    assert choice.message.content == tokenizer.decode(ids, skip_special_tokens=True)
