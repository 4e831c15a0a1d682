"""Quantized experts against their dequantized twins in float32: one layer, then whole models."""

import httpx
import pytest
import torch

from tests.harness import quantized
from tests.harness.engine import Answer, generate, job, open_engine
from tests.harness.engine_cases import Reference
from tests.harness.quantized_experts import WRITERS, Layer
from tests.harness.server import Server
from tests.harness.tokenizer import write_byte_tokenizer
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.kernels.tiles import UNTUNED

IN_FP8 = ("fp8 tensor", "fp8 channel", "fp8 blocks", "w4afp8", "nvfp4 and fp8", "converted")


def in_triton(x, ids, weights, experts):
    from trunkline.workers.kernels.experts import Pairs

    pairs, tiles = Pairs(ids, experts), UNTUNED.choices[0]
    return pairs.combine(pairs.down(pairs.up(x, tiles.up), tiles.down), weights)


def compare(scheme, quantized, plain, tokens, dtype, run=in_triton):
    (count, hidden, _), device = plain.down.shape, plain.down.device
    rng = torch.Generator(device).manual_seed(0)
    x = torch.randn((tokens, hidden), generator=rng, device=device)
    x = (x * torch.logspace(0, -1, tokens, device=device)[:, None]).to(dtype)
    weights = 0.5 + torch.rand((tokens, 3), generator=rng, device=device)
    scores = torch.rand((tokens, count + 2), generator=rng, device=device)
    ids = scores.topk(3).indices.int() - 1  # some lie outside the stack
    expected = PlainKernels().experts(x.float(), ids, weights, plain)
    got = run(x, ids, weights, quantized).float()
    errors = (got - expected).norm(dim=1) / expected.norm(dim=1)
    # E4M3 moves a value by 2.7% on average, and the gate, up and down each see that once.
    assert errors.max() < (0.09 if scheme in IN_FP8 else 0.035)


@pytest.mark.parametrize("tokens", [5, 70, 700])
@pytest.mark.parametrize(
    "scheme",
    [
        "fp8 channel",
        "fp8 blocks",
        "int8",
        "int8 blocks",
        "int8 weights",
        "4 bits",
        "mxfp4",
        "nvfp4",
    ],
)
def test_each_kernel_with_each_tile(device, dtype, tmp_path, monkeypatch, scheme, tokens):
    hidden, size = (352, 288) if scheme == "mxfp4" else (384, 256)  # gpt-oss's fill no tile either
    layer = Layer(tmp_path, monkeypatch, scheme, hidden, size)
    compare(scheme, *layer.read(dtype, device), tokens, dtype)


@pytest.mark.parametrize(("hidden", "size", "tokens"), [(384, 256, 701), (256, 128, 2)])
def test_large_steps_in_fp8_blocks(device, dtype, tmp_path, monkeypatch, hidden, size, tokens):
    """In a graph that was captured with other routes. Two tokens leave some experts idle."""
    from trunkline.workers.kernels.cuda import CudaKernels
    from trunkline.workers.kernels.quantized import block_experts

    if torch.cuda.get_device_capability(device)[0] != 9:
        pytest.skip("sgl-kernel's grouped product is used on Hopper")
    monkeypatch.setattr(block_experts, "LEAST_LOAD", 0)
    quantized, plain = Layer(tmp_path, monkeypatch, "fp8 blocks", hidden, size).read(dtype, device)
    assert block_experts.suited(quantized)

    def in_a_graph(x, ids, weights, experts):
        kernels, graph, routes = CudaKernels(device), torch.cuda.CUDAGraph(), ids - 2
        kernels.experts(x, routes, weights, experts)
        with torch.cuda.graph(graph):
            out = kernels.experts(x, routes, weights, experts)
        routes.copy_(ids)
        graph.replay()
        return out

    compare("fp8 blocks", quantized, plain, tokens, dtype, in_a_graph)


CASES = {
    "a scale for the tensor": ("fp8 tensor", 256, {}, {}),
    "a cut inside a block": ("fp8 blocks", 384, {}, dict(rank=1, ranks=2)),
    "a cut inside a group": ("w4afp8", 384, {}, dict(rank=3, ranks=4, ep_groups=2)),
    "a cut inside a unit": ("mxfp4", 96, {}, dict(rank=1, ranks=4)),
    "nvfp4 in half a unit": pytest.param(*("nvfp4", 48, {}, {}), marks=pytest.mark.interpretable),
    "nvfp4 beside shared experts in FP8": ("nvfp4 and fp8", 256, {}, dict(rank=1, ranks=2)),
    "act-order on a rank": ("act-order", 128, {}, dict(rank=1, ranks=2)),
    "plain shared experts": pytest.param(
        *("4 bits", 128, dict(ignored=".*shared_experts"), {}), marks=pytest.mark.interpretable
    ),
    "a plain gate": ("int8", 256, dict(ignored=r".*experts\.1\.gate_proj"), {}),
    "stacked in the checkpoint": ("fp8 channel", 256, dict(family="granite_moe"), {}),
    "no gate in FP8": ("fp8 tensor", 192, dict(family="nemotron_h"), {}),
    "no gate in 4 bits": pytest.param(
        *("4 bits", 128, dict(family="nemotron_h"), {}), marks=pytest.mark.interpretable
    ),
    "converted": ("converted", 256, {}, {}),
    "converted from gpt-oss's order": ("converted", 256, dict(family="gpt_oss"), {}),
}


@pytest.mark.parametrize(("scheme", "size", "options", "share"), CASES.values(), ids=CASES)
def test_shares_and_mixtures(device, dtype, tmp_path, monkeypatch, scheme, size, options, share):
    layer = Layer(tmp_path, monkeypatch, scheme, 384, size, **options)
    compare(scheme, *layer.read(dtype, device, **share), 9, dtype)


@pytest.mark.parametrize(
    ("scheme", "bits"),
    [
        ("fp8 blocks", 8),
        ("int8", 8.1),
        ("4 bits", 4.19),
        ("w4afp8", 4.9),
        ("mxfp4", 4.25),
        ("nvfp4", 4.56),
    ],
)
def test_memory_is_what_the_format_implies(
    device, allocated, dtype, tmp_path, monkeypatch, scheme, bits
):
    """With scales and zero points. A fifth of W4AFP8's experts here is the shared one, in FP8."""
    layer = Layer(tmp_path, monkeypatch, scheme, 512, 512)
    before = allocated()
    quantized, plain = layer.read(dtype, device)
    weights = plain.gate_up.numel() + plain.down.numel()
    del plain
    assert 8 * (allocated() - before) / weights == pytest.approx(bits, 0.02)
    del quantized


def whole_model(path, monkeypatch, family, scheme):
    monkeypatch.setattr(quantized, "IGNORED", "$^")
    config = dict(head_dim=128, dtype="bfloat16", max_position_embeddings=1024)
    config |= dict(num_hidden_layers=1, intermediate_size=128)
    if family == "deepseek_v3":  # whose first layer is dense
        config |= dict(num_hidden_layers=2, kv_lora_rank=512, qk_rope_head_dim=64)
    config |= dict(swiglu_limit=7.0) if family == "gpt_oss" else dict(moe_intermediate_size=128)
    writer = WRITERS[scheme] if scheme else lambda tensors, _: (tensors, tensors)
    quantized.quantized_checkpoint(path / "model", path / "twin", family, writer, **config)
    return path / "model", path / "twin"


@pytest.mark.parametrize(
    ("family", "scheme", "settings"),
    [
        ("qwen3_moe", "w4afp8", {}),
        ("qwen3_moe", None, dict(quantization="fp8", kv_cache_dtype="fp8_e4m3")),
        ("deepseek_v3", None, dict(kv_cache_dtype="fp8_e4m3")),
        ("gpt_oss", "mxfp4", {}),
    ],
)
def test_a_whole_model_in_graphs(device, tmp_path, monkeypatch, family, scheme, settings):
    folder, twin = whole_model(tmp_path, monkeypatch, family, scheme)
    reference = Reference(twin, 0)
    prompts = [reference.prompt(length, length) for length in (2, 13, 60)]
    sizes = dict(max_total_tokens=1024, max_running_requests=8, chunked_prefill_size=16)
    with open_engine(folder, str(device), **sizes | settings) as engine:
        answers = generate(engine, [job(prompt, 20, logprobs=0) for prompt in prompts])
    errors = []
    for prompt, answer in zip(prompts, answers, strict=True):
        rows = reference.logits(prompt + answer.tokens)[len(prompt) - 1 : -1].log_softmax(-1)
        for row, token, logprob in zip(rows, answer.tokens, answer.logprobs, strict=True):
            errors.append(abs(row[token] - logprob.value))
    assert torch.stack(errors).mean() < (0.03 if scheme == "mxfp4" else 0.1)


@pytest.mark.parametrize(
    ("scheme", "tokens"), [("fp8 channel", 1), ("int8", 9), ("fp8 blocks", 9), ("fp8 blocks", 700)]
)
def test_the_norm_quantizes_for_the_experts(device, tmp_path, monkeypatch, scheme, tokens):
    from trunkline.shared.settings.model import ModelSettings
    from trunkline.workers.kernels.cuda import CudaKernels
    from trunkline.workers.kernels.quantized import block_experts, experts
    from trunkline.workers.kernels.quantized.activations import quantize_rows
    from trunkline.workers.models.loader import load_model
    from trunkline.workers.parallel.group import Group

    folder, _ = whole_model(tmp_path, monkeypatch, "qwen3_moe", scheme)
    model = load_model(folder, ModelSettings(), device, CudaKernels(device), Group.single()).model
    [layer], quantized_apart = model._layers, []

    def spy(x, *arguments, **options):
        quantized_apart.append(len(x))
        return quantize_rows(x, *arguments, **options)

    for module in (experts, block_experts):
        monkeypatch.setattr(module, "quantize_rows", spy)
    shape, rng = (2, tokens, len(layer.mlp_norm.weight)), torch.Generator(device).manual_seed(0)
    x, _ = layer.mlp_norm(*torch.randn(shape, generator=rng, device=device).bfloat16())
    fused = layer.mlp(x).float()
    assert len(quantized_apart) == 1 and tokens not in quantized_apart  # only the pairs' features
    apart = layer.mlp(x).float()
    assert tokens in quantized_apart
    assert (fused - apart).norm() / apart.norm() < 0.04


def test_two_real_ranks_divide_the_experts(device, tmp_path, monkeypatch):
    folder, twin = whole_model(tmp_path, monkeypatch, "gpt_oss", "mxfp4")
    reference = Reference(twin, tolerance=0.2)
    prompts = [reference.prompt(length, length) for length in (3, 40)]
    sampling = {"temperature": 0, "max_new_tokens": 16, "ignore_eos": True}
    flags = "--device", device.type, "--tp-size", 2, "--ep-size", 2, "--max-total-tokens", 1024
    flags += "--chunked-prefill-size", 16, "--tokenizer-worker-num", 1
    with Server(write_byte_tokenizer(folder), *flags) as server:
        body = {"input_ids": prompts, "sampling_params": sampling}
        replies = httpx.post(f"{server.url}/generate", json=body, timeout=120).json()
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply["output_ids"]) == 16
        reference.assert_greedy(prompt, Answer(reply["output_ids"]))
