"""What a batch may give in place of tokens, and ask for beside the last hidden state."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from tests.harness.cache import Attention, cache_for
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import job
from tests.harness.reference import load
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler


@pytest.mark.parametrize("family", ["granite", "gpt_oss", "deepseek_v3", "gemma3"])
@torch.inference_mode()
def test_embeddings_positions_and_hidden_layers_are_as_in_transformers(tmp_path, family):
    model = load(tiny_checkpoint(tmp_path, family, tokenizer=None))
    specs, prompt = [layer.cache for layer in model.attention_layers], np.zeros(40, np.int32)
    cache, limits = cache_for(specs, model.dtype, Limits(1, 9, 64, 64, 1, 64))
    scheduler = Scheduler(limits)
    scheduler.add(Request(0, "gateway", 0, job(prompt), prompt))
    batch = Attention(model.attention_layers, cache).begin(scheduler.schedule())

    tokens = torch.randint(model.vocab_size, (40,), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(40, dtype=torch.int32) // 3 * 5  # as an image's tokens repeat theirs
    given = dict(embeddings=model.embed(tokens), positions=positions, hidden_layers=(0, 1))
    ours = model.forward(replace(batch, **given))

    *inputs, last = transformers.AutoModel.from_pretrained(tmp_path)(
        tokens[None],
        position_ids=positions[None].long(),
        attention_mask=torch.ones(1, 40),
        output_hidden_states=True,
    ).hidden_states
    torch.testing.assert_close(ours, torch.cat([last, *inputs[:2]], -1)[0], atol=1e-4, rtol=0)
