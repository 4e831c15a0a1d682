"""Pooling models on a GPU, eager and in graphs, against the CPU in float32."""

import random

import pytest
import torch

from tests.harness.pooling import served, tiny_decoder, tiny_encoder, write_modules

MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
# The lengths of a request's texts: small graphs, many short texts, a text too long for a graph,
# and steps too large for one.
REQUESTS = [[1], [30], [2] * 100, [7, 200, 64, 500], [700, 3], [120] * 150, [30]]


def compare(folder, device, flags, tolerance, ask):
    rng = random.Random(0)
    requests = [["".join(rng.choices("abcdefg ", k=n)) for n in each] for each in REQUESTS]
    with served(folder) as reference, served(folder, flags, str(device)) as server:
        for texts in requests:
            for ours, theirs in zip(ask(server, texts), ask(reference, texts), strict=True):
                assert (ours - theirs).norm() < tolerance * max(theirs.norm(), 1)


def vectors(server, texts):
    return server.vectors(texts)


def scores(server, texts):
    data = server.post("/score", queries="why", documents=texts)["data"]
    return torch.tensor([each["score"] for each in data])


@pytest.mark.parametrize("flags", ["", "--disable-cuda-graph"])
@pytest.mark.parametrize("family", ["Bert", "ModernBert", "XLMRoberta"])
def test_an_encoder_embeds(device, tmp_path, family, flags):
    tiny_encoder(tmp_path, family, max_position_embeddings=1024)
    write_modules(tmp_path, ("Pooling", {"pooling_mode": MODES}))
    compare(tmp_path, device, flags, 0.01, vectors)


def test_a_cross_encoder_scores_in_bfloat16(device, tmp_path):
    head = "ForSequenceClassification"
    tiny_encoder(tmp_path, head=head, num_labels=1, max_position_embeddings=1024)
    compare(tmp_path, device, "--dtype bfloat16", 0.02, scores)


@pytest.mark.parametrize("modes", [["lasttoken"], MODES])
def test_a_decoder_embeds_from_chunks(device, tmp_path, modes):
    tiny_decoder(tmp_path, "qwen3", "Qwen3Model", head_dim=128, max_position_embeddings=1024)
    write_modules(tmp_path, ("Pooling", {"pooling_mode": modes}))
    compare(tmp_path, device, "--chunked-prefill-size 256 --max-total-tokens 8192", 0.05, vectors)
