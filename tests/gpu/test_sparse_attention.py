"""The GPU's sparse attention against the plain one, on steps from the real scheduler."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from tests.gpu.test_attention import make_layer, mixed_arrivals, padded, text
from tests.harness.cache import Attention, cache_for
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import generate, job, open_engine
from tests.harness.engine_cases import Reference
from trunkline.shared.child import StartupError
from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.attention.sparse.plain import PlainSparseAttention
from trunkline.workers.kv_cache.spec import CacheSpec
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler

SHAPES = {
    "deepseek": dict(heads=128, index_heads=64),
    "deepseek, 8 ranks": dict(heads=16, index_heads=64),
    "glm, 8 ranks": dict(heads=8, index_heads=32),
    "glm, 3 ranks": dict(heads=22, index_heads=32),
}
CONTEXT = 163_840


def make_layers(device, dtype, heads, index_heads, latent=512, rotated=64, top=2048):
    """One with an indexer, one without, and the indexer, whose RoPE makes only quarter turns."""
    turns = torch.randint(4, (8192, rotated // 2), generator=torch.Generator().manual_seed(0))
    angles = turns * (torch.pi / 2)
    rope = torch.cat([angles.cos(), angles.sin()], 1).round().to(device)
    spec = CacheSpec(1, 2 * rotated, latent=rotated)
    indexer = AttentionLayer(~0, index_heads, spec, 1.0, rope, top=top)
    layer = make_layer(device, heads, 1, latent + rotated, dtype, latent=latent, top=top)
    return replace(layer, indexer=indexer), replace(layer, index=1), indexer


def compare(layers, device, dtype, arrivals, step_tokens, cache_dtype=None, context=CONTEXT):
    """The indexer gets small integers, so its scores are exact, and many are equal."""
    from trunkline.workers.attention.sparse.cuda import CudaSparseAttention
    from trunkline.workers.kv_cache.kernels import CudaPageOperators

    def attention(kind, cache):
        backend = kind(dict(zip([each.index for each in layers], cache.of_network(0), strict=True)))
        return backend, Attention(layers, cache, lambda *_: backend)

    def draw(heads, size):
        return torch.randint(-2, 3, (len(batch.rows), heads * size), generator=rng, device=device)

    specs, indexer = [layer.cache for layer in layers], layers[-1]
    sizes = Limits(64, min(context, 4096), context, step_tokens, 999, 10**7)
    cache, limits = cache_for(specs, cache_dtype or dtype, sizes, device, CudaPageOperators())
    for run in cache.runs:
        run.fill_(0xFF)
    kernels, ours = attention(partial(CudaSparseAttention, layers, limits=limits), cache)
    cache = cache_for(specs, cache_dtype or torch.float32, sizes, device)[0]
    reference, plain = attention(PlainSparseAttention, cache)
    scheduler, rng, keys = Scheduler(limits), torch.Generator(device).manual_seed(0), 0
    while True:
        if arrivals and not scheduler.waiting.requests:
            for prompt in arrivals.pop(0):
                keys += 1
                scheduler.add(Request(keys, "", keys, job(prompt, 3), np.array(prompt, np.int32)))
        if not (step := scheduler.schedule()):
            return
        count = len(step.plan.tokens)
        wide, batch = plain.begin(step), padded(ours.begin(step), min(step_tokens - count, 1))
        qk, weights = draw(indexer.heads + 1, indexer.cache.head_dim), draw(indexer.heads, 1)
        wide.choose(indexer, qk[:count].float(), weights[:count].float())
        batch.choose(indexer, qk.to(dtype), weights.float())
        unused = torch.arange(indexer.top, device=device) > wide.positions[:, None]
        best = reference.chosen.masked_fill(unused, context - 1).sort().values
        pages = cache.of_network(0)[0].table[wide.rows[:, None], best // PAGE_SIZE]
        assert (unused | (kernels.chosen[:count] == pages * PAGE_SIZE + best % PAGE_SIZE)).all()
        for layer in layers[:-1]:
            shape = len(batch.rows), (layer.heads + 1) * layer.cache.head_dim
            qkv = torch.randn(shape, generator=rng, device=device).to(dtype)
            expected = wide.attend(layer, qkv[:count].float())
            got = batch.attend(layer, qkv)[:count].float()
            errors = (got - expected).norm(dim=1) / expected.norm(dim=1)
            assert errors.max() < (0.03 if dtype == torch.bfloat16 else 0.004)
        rows = step.plan.sample_rows
        for row in rows[scheduler.confirm(rows, np.zeros_like(rows))[1]].tolist():
            scheduler.remove(scheduler.rows.requests[row])


@pytest.mark.parametrize("cache_dtype", [None, torch.float8_e4m3fn])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_published_sizes(device, dtype, shape, cache_dtype):
    compare(make_layers(device, dtype, **shape), device, dtype, mixed_arrivals(), 2048, cache_dtype)


@pytest.mark.interpretable
def test_small_steps_in_several_passes(device, dtype, monkeypatch):
    from trunkline.workers.attention import latent
    from trunkline.workers.attention.sparse import cuda

    monkeypatch.setattr(latent, "NARROW", replace(latent.NARROW, shortest=6))
    monkeypatch.setattr(cuda, "SCORE_BYTES", 11 * 4 * 128)
    monkeypatch.setattr(cuda, "SCORE_BLOCK", 16)
    monkeypatch.setattr(cuda, "CHOICE_BLOCK", 32)
    layer, _, indexer = make_layers(device, dtype, 3, 2, latent=32, rotated=16, top=18)
    compare([layer, indexer], device, dtype, [[text(21, 0)]], 32, context=128)


@pytest.mark.parametrize(
    ("length", "top", "block"),
    [pytest.param(150, 20, 32, marks=pytest.mark.interpretable), (CONTEXT - 3, 2048, 8192)],
)
def test_the_choice_is_exact(device, length, top, block):
    from trunkline.workers.attention.sparse.kernels import INFINITY, choose_best

    rng, most, width = torch.Generator().manual_seed(0), INFINITY.value, -(-length // 16) * 16
    spread = torch.randint(-most, most, (width,), generator=rng)
    rows = [spread, spread.sort().values, spread % 3, spread * 0, spread.sign() * most]
    scores = torch.stack([*rows, spread]).to(device, torch.int32)
    last = torch.tensor([length - 1] * len(rows) + [top], dtype=torch.int32, device=device)
    chosen = scores.new_empty((len(scores), top))
    table = torch.arange(width // PAGE_SIZE, dtype=torch.int32, device=device)
    choose_best[(len(scores),)](
        scores, chosen, table, last * 0, last, 0, width, len(table), top, block, num_warps=16
    )
    for row, end, got in zip(scores, last.tolist(), chosen, strict=True):
        best = row[: end + 1].argsort(descending=True, stable=True)[:top]
        assert got.long().equal(best.sort().values)


@pytest.mark.parametrize("sizes", [dict(index_head_dim=256), dict(index_topk=10_000)])
def test_sizes_that_no_kernel_takes_are_refused(device, tmp_path, sizes):
    config = dict(dtype="bfloat16", qk_rope_head_dim=64)
    folder = tiny_checkpoint(tmp_path, "glm5", tokenizer=None, **config, **sizes)
    with (
        pytest.raises(StartupError, match="index_head_dim must be twice"),
        open_engine(folder, str(device), max_total_tokens=8192),
    ):
        pass


@pytest.mark.parametrize("family", ["deepseek_v32", "glm5"])
def test_graphs_choose_as_transformers_does(device, tmp_path, family):
    """Rounding turns a few choices, which moves the worst token and not the median."""
    sizes = dict(kv_lora_rank=512, qk_rope_head_dim=64, index_topk=64, head_dim=128)
    folder = tiny_checkpoint(tmp_path, family, tokenizer=None, dtype="float16", **sizes)
    reference = Reference(folder, 0)
    prompts = [reference.prompt(n, n) for n in (150, 400)]
    settings = dict(max_total_tokens=8192, max_running_requests=4, chunked_prefill_size=100)
    with open_engine(folder, str(device), dtype="float16", **settings) as engine:
        answers = generate(engine, [job(prompt, 40, logprobs=0) for prompt in prompts])
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = reference.logits(prompt + answer.tokens)[len(prompt) - 1 : -1]
        expected = logits.log_softmax(1)[range(40), answer.tokens]
        gaps = expected - torch.tensor([each.value for each in answer.logprobs])
        assert gaps.abs().median() < 0.03
