"""Checkpoints that draft, and what speculation must do on any device."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import generate, job


def blurred_copy(folder, destination, blur=0.1):
    """A draft model that is often right and often wrong."""
    shutil.copytree(folder, destination)
    weights, rng = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(1)
    for name, weight in weights.items():
        noise = 1 + blur * torch.randn(weight.shape, generator=rng)
        weights[name] = (weight * noise).to(weight.dtype)
    save_file(weights, destination / "model.safetensors", metadata={"format": "pt"})
    return destination


def predicting_checkpoint(folder, family="deepseek_v3", **config):
    """A model with a prediction layer, and beside it the same layers as a plain model."""
    plain = tiny_checkpoint(folder / "plain", family, num_hidden_layers=3, **config)
    served = shutil.copytree(plain, folder / "served")
    config = json.loads((plain / "config.json").read_text())
    config |= dict(num_hidden_layers=2, num_nextn_predict_layers=1)
    (served / "config.json").write_text(json.dumps(config))

    weights, rng = load_file(plain / "model.safetensors"), torch.Generator().manual_seed(2)
    hidden, embedding = config["hidden_size"], weights["model.embed_tokens.weight"]
    extra = {
        name: 1 + 0.3 * torch.randn(hidden, generator=rng)
        for name in ("enorm", "hnorm", "shared_head.norm")
    }
    extra["eh_proj"] = torch.randn(hidden, 2 * hidden, generator=rng) * (2 * hidden) ** -0.5
    extra["embed_tokens"] = embedding
    extra["shared_head.head"] = weights.get("lm_head.weight", embedding)
    for name, weight in extra.items():
        weights[f"model.layers.2.{name}.weight"] = weight.to(embedding.dtype, copy=True)
    save_file(weights, served / "model.safetensors", metadata={"format": "pt"})
    return served, plain


def acceptance(engine, jobs):
    """The answers, and the share of these jobs' drafts that held."""
    before = engine.load()
    answers = generate(engine, jobs)
    after = engine.load()
    drafted = after.drafted_tokens - before.drafted_tokens
    assert drafted > 0
    return answers, (after.accepted_drafts - before.accepted_drafts) / drafted


def looping_jobs(reference):
    """Greedy answers kept to a few tokens, so that they repeat themselves."""
    bias = dict.fromkeys((3, 4, 5), 20.0)
    prompts = [reference.prompt(length, length) for length in (5, 30, 47)]

    def adjust(scores, _):
        scores[[*bias]] += 20
        return scores

    return prompts, [job(prompt, 70, logit_bias=bias, logprobs=2) for prompt in prompts], adjust
