"""The GPU's deterministic back end: right, and the same bits however the tokens are cut into steps.

The interpreter can run the engines' cases too, in minutes each.
"""

import math
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.nn import functional

from tests.gpu import test_attention, test_recurrent
from tests.gpu.test_quantized import FORMATS, write
from tests.harness.adapters import Merged
from tests.harness.cache import Attention, cache_for
from tests.harness.checkpoints import FAMILIES, tiny_checkpoint
from tests.harness.engine import job, open_engine
from tests.harness.engine_cases import Reference
from tests.harness.invariance import ON, alone, differing, seeded_jobs
from trunkline.workers import build
from trunkline.workers.device.traits import Traits, traits_of
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Plan
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler


@pytest.fixture(autouse=True)
def _as_on_a_gpu(device, gpu_backend, monkeypatch):
    """The interpreter's products sum 16 inputs at a time."""
    if device.type == "cuda":
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    whole = InterpreterBuilder.create_dot

    def dot(builder, a, b, d, *options):
        if a.dtype.primitive_bitwidth == 8:
            return whole(builder, a, b, d, *options)
        left, right, total = a.data.astype(np.float64), b.data.astype(np.float64), d.data
        for k in range(0, len(right), 16):
            total = (total + left[:, k : k + 16] @ right[k : k + 16]).astype(d.data.dtype)
        return TensorHandle(total, d.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


def noise(device, dtype, *shape):
    rng = torch.Generator(device).manual_seed(math.prod(shape))
    return torch.randn(shape, generator=rng, device=device).to(dtype)


def assert_one_product(products, device, dtype, outputs, inputs, gated, biased, sizes):
    x, weight = (noise(device, dtype, rows, inputs) for rows in (max(sizes), outputs << gated))
    weight, bias = weight * inputs**-0.5, noise(device, dtype, len(weight)) if biased else None
    whole = products.linear(x, weight, bias, gated=gated)
    expected = x.float() @ weight.float().T + (0 if bias is None else bias)
    if gated:
        expected = functional.silu(expected[:, :outputs]) * expected[:, outputs:]
    assert (whole - expected).norm() < 0.01 * expected.norm()
    for size in sizes:
        assert products.linear(x[-size:].clone(), weight, bias, gated=gated).equal(whole[-size:])


@pytest.mark.interpretable
@pytest.mark.parametrize("gated", [False, True])
def test_a_way_that_sums_in_another_order_is_not_used(device, dtype, gated, monkeypatch):
    from trunkline.workers.deterministic.products import Products

    def in_halves(bias, x, weight):
        halves = zip(x.float().chunk(2, 1), weight.float().chunk(2), strict=True)
        return sum((left @ right for left, right in halves), bias).to(dtype)

    monkeypatch.setattr(torch, "addmm", in_halves)
    monkeypatch.setattr(f"{Products.__module__}.LIBRARY_ALIGNMENT", 16)
    products = Products(Traits())
    assert_one_product(products, device, dtype, 40, 200, gated, True, (1, 17, 96))
    verdicts = {kind[0]: verdict for kind, verdict in products.verdicts.items()}
    assert verdicts.pop(96) is False
    assert [*verdicts.values()] == [True] or device.type == "cuda"


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("outputs", "inputs", "gated"),
    [(6144, 4096, False), (14336, 4096, True), (4096, 14336, False), (128256, 1024, False)],
)
def test_products_of_every_size(device, dtype, outputs, inputs, gated, biased):
    from trunkline.workers.deterministic.products import Products, Tile

    products, sizes = Products(traits_of(device)), (1, 2, 16, 17, 64, 65, 96, 256, 333, 640, 2048)
    assert_one_product(products, device, dtype, outputs, inputs, gated, biased, sizes)
    rejected = [way for (way, *_), verdict in products.verdicts.items() if not verdict]
    print("Not used:", rejected)
    assert not any(isinstance(way, Tile) for way in rejected), "still exact, but slower"


@pytest.mark.interpretable
def test_products_by_head_and_in_float32(device, dtype):
    from trunkline.workers.deterministic.operators import InvariantOperators
    from trunkline.workers.deterministic.products import Products

    x, weight = noise(device, dtype, 5, 2, 40).transpose(0, 1), noise(device, dtype, 2, 24, 20)
    out, router = x.new_empty(5, 2, 20).transpose(0, 1), noise(device, torch.float32, 3, 40)
    with InvariantOperators(Products(traits_of(device)).matmul):
        torch.bmm(x[..., :24], weight, out=out)
        logits = functional.linear(x[0].float(), router)
    torch.testing.assert_close(out, x[..., :24] @ weight, atol=0.05, rtol=0.01)
    torch.testing.assert_close(logits, x[0].float() @ router.T, atol=1e-4, rtol=0)


def whole_attention(layers, caches, limits, dtype):
    from trunkline.workers.deterministic.cuda import InvariantCudaBackend

    return InvariantCudaBackend._attention(None, limits, dtype, layers, caches)


def attended(layer, qkv, step_tokens):
    """A prompt in steps of this size, on a cache full of NaN."""
    from trunkline.workers.kv_cache.kernels import CudaPageOperators

    sizes, tokens = Limits(2, 600, 8192, step_tokens, 9, 10**7), np.zeros(len(qkv), np.int32)
    cache, limits = cache_for([layer.cache], qkv.dtype, sizes, qkv.device, CudaPageOperators())
    cache.runs[0].fill_(0xFF)
    attention = Attention([layer], cache, partial(whole_attention, limits=limits, dtype=qkv.dtype))
    scheduler = Scheduler(limits)
    scheduler.add(Request(0, "", 0, job(tokens, 1), tokens))
    chunks = qkv.clone().split(step_tokens)
    return torch.cat([attention.begin(scheduler.schedule()).attend(layer, x) for x in chunks])


def assert_one_attention(shape, device, dtype, tokens, steps):
    layer = test_attention.make_layer(device, dtype=dtype, **shape)
    qkv = noise(device, dtype, tokens, layer.heads * layer.cache.head_dim + layer.cache.values)
    first, *others = (attended(layer, qkv, step) for step in steps)
    assert all(map(first.equal, others))
    return layer


@pytest.mark.interpretable
def test_a_window_in_two_cuts(device, dtype):
    shape = dict(heads=4, kv_heads=1, dim=16, window=40, sinks=True)
    assert_one_attention(shape, device, dtype, 90, (90, 29))


@pytest.mark.parametrize("shape", test_attention.SHAPES.values(), ids=test_attention.SHAPES)
def test_attention_of_each_shape(device, dtype, shape):
    layer = assert_one_attention(shape, device, dtype, 1300, (2048, 1, 7, 100))
    arrivals = test_attention.mixed_arrivals()
    test_attention.compare(layer, device, dtype, arrivals, 2048, whole_attention)


def scanned(layer, x, counts):
    """Each step but the last also has a wrong draft, if its page has room."""
    from trunkline.workers.deterministic.recurrence import PageRecurrence

    cache = test_recurrent.scattered_cache(layer.state, x.dtype, 1, x.device)
    recurrence, outputs = PageRecurrence([layer], [cache], Limits(1, 0, 0, 4096, 0, 0)), []
    for end, own in zip(np.cumsum(counts), x.split(counts), strict=True):
        drafted = torch.cat([own, -own[: int(end % 16 > 0)]])
        span = np.array([[0], [end - len(own)], [len(drafted)]], np.int32)
        recurrence.prepare(Plan(*span, *[np.empty(0, np.int32)] * 4))
        outputs.append(recurrence(layer, drafted)[: len(own)])
    return torch.cat(outputs)


@pytest.mark.parametrize(
    ("shape", "counts"),
    [
        pytest.param(
            dict(heads=1, key_heads=1, k=16, v=16, delta=True),
            [15, 1, 1, 17],
            marks=pytest.mark.interpretable,
        ),
        *((shape, [1] * 40 + [3, 5, 16, 100, 33, 1]) for shape in test_recurrent.SHAPES.values()),
    ],
)
def test_recurrent_layers(device, dtype, shape, counts):
    from trunkline.workers.attention.recurrent.plain import PlainRecurrence

    layer = test_recurrent.make_layer(device, dtype, **shape)
    x = noise(device, dtype, sum(counts), layer.state.channels + 2 * layer.state.heads)
    whole = scanned(layer, x, [len(x)])
    assert scanned(layer, x, counts).equal(whole)

    cache = test_recurrent.scattered_cache(layer.state, torch.float32, 1, device)
    plain, span = PlainRecurrence([layer], [cache]), np.array([[0], [0], [len(x)]], np.int32)
    plain.prepare(Plan(*span, *[np.empty(0, np.int32)] * 4))
    expected = plain(layer, x.float())
    error = (whole - expected).norm() / expected.norm()
    assert error < (0.02 if dtype == torch.bfloat16 else 0.003)


def assert_one_answer(folder, device, dtype, adapter=None, **settings):
    """In graphs and eagerly. The first answer is the CPU's, but for rounding."""
    gpu = device.type == "cuda"
    jobs = seeded_jobs(0, 700, 40) if gpu else seeded_jobs(0, 20, 4)[:3]
    jobs = [replace(each, adapter=None if n % 2 else adapter) for n, each in enumerate(jobs)]
    settings |= ON | dict(dtype=str(dtype).removeprefix("torch."))
    cuts = dict(chunks=(9, 400) if gpu else (9, 16), drafts=dict(speculative_algorithm="NGRAM"))
    count, answers, _ = differing(folder, str(device), range(1 + gpu), jobs, **cuts, **settings)
    cuts["drafts"]["disable_cuda_graph"] = True
    assert count == 0
    assert not gpu or differing(folder, str(device), [2], jobs, **cuts, **settings)[0] == 0

    settings |= dict(enable_deterministic_inference=False, dtype="float32", max_total_tokens=8192)
    on_cpu = mock.patch.object(build, "build_backend", lambda at, _: build.PlainBackend(at))
    with on_cpu, open_engine(folder, **settings) as engine:
        answers[1:] = alone(engine, jobs[:1])
    ours, expected = ([score.value for score in each.prompt_logprobs] for each in answers)
    assert np.abs(np.subtract(ours, expected)).mean() < 0.2


def sizes(device, family="llama"):
    config = dict(dtype="bfloat16", max_position_embeddings=1024)
    config |= dict(head_dim=128 if device.type == "cuda" else 32)
    if family == "phi3":
        config["original_max_position_embeddings"] = 768  # its context, unless a flag says more
    if "q_lora_rank" in FAMILIES[family]:
        config |= dict(kv_lora_rank=512 if device.type == "cuda" else 32, qk_rope_head_dim=64)
    return config


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"deepseek_v32", "glm5"}))
def test_engine_of_each_family(device, dtype, tmp_path, family):
    folder = tiny_checkpoint(tmp_path, family, tokenizer=None, **sizes(device, family))
    assert_one_answer(folder, device, dtype)


@pytest.mark.parametrize("name", FORMATS)
def test_engine_with_quantized_weights(device, dtype, tmp_path, name):
    assert_one_answer(tmp_path, device, dtype, **write(tmp_path, name))


@pytest.mark.parametrize("quantization", [None, "fp8"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_engine_with_an_adapter(device, dtype, tmp_path, family, quantization):
    folder = tiny_checkpoint(tmp_path / "model", family, tokenizer=None, **sizes(device))
    adapter = Merged(Reference(folder, 0), tmp_path / "adapter", r".*\.\w+_proj").adapter
    assert_one_answer(folder, device, dtype, adapter, enable_lora=True, quantization=quantization)
