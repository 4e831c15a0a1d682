"""The GPU's routing and grouped products against the plain ones in float32."""

import pytest
import torch

from trunkline.workers.kernels.interface import Experts, Routing
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.kernels.tiles import UNTUNED, read_tuning

ROUTINGS = {
    "softmax": (128, Routing(8, renormalize=True)),
    "groups by their best": (20, Routing(3, groups=5, top_groups=2, scale=16.0, shared=2)),
    "sigmoid": (256, Routing(8, "sigmoid", 8, 4, 2, renormalize=True, scale=2.5, shared=1)),
}


@pytest.mark.interpretable
@pytest.mark.parametrize(("count", "routing"), ROUTINGS.values(), ids=ROUTINGS)
def test_routing(device, count, routing):
    from trunkline.workers.kernels.routing import route

    rng = torch.Generator().manual_seed(0)
    logits = torch.randn(200 if device.type == "cuda" else 6, count, generator=rng).to(device)
    bias = (
        0.1 * torch.randn(count, generator=rng).to(device) if routing.score == "sigmoid" else None
    )
    dense = []
    for each in (route, PlainKernels().route):
        ids, weights = each(logits.clone(), routing, bias)
        zeros = torch.zeros(len(ids), count + routing.shared, device=device)
        dense.append(zeros.scatter_add(1, ids.long(), weights))
    torch.testing.assert_close(*dense, atol=1e-5, rtol=1e-4)

    logits[0], logits[1] = float("nan"), float("inf")  # as a graph's padding may be
    for row in route(logits[:2], routing, bias)[0].tolist():
        assert len(set(row) & set(range(count + routing.shared))) == len(row)


def compare(device, dtype, tokens, count, hidden, size, tiles, *, clamped, gated=True, gelu=False):
    from trunkline.workers.kernels.experts import Pairs

    rng = torch.Generator(device).manual_seed(0)

    def random(*shape, scale=1.0):
        return (torch.randn(shape, generator=rng, device=device) * scale).to(dtype)

    tensors = [random(count, size << gated, hidden, scale=hidden**-0.5)]
    tensors.append(random(count, hidden, size, scale=size**-0.5))
    tensors += [random(count, 2 * size), random(count, hidden)] * clamped
    options = dict(alpha=1.702, up_offset=1.0, limit=1.5) if clamped else dict(gated=gated)
    options["gelu"] = gelu
    x, weights = random(tokens, hidden), random(tokens, 4).float()
    ids = random(tokens, count + 2).float().topk(4).indices.int() - 1  # some lie outside the stack
    wide = Experts(*(tensor.float() for tensor in tensors), **options)
    expected = PlainKernels().experts(x.float(), ids, weights, wide)
    for up, down in tiles:
        pairs = Pairs(ids, Experts(*tensors, **options))
        got = pairs.combine(pairs.down(pairs.up(x, up), down), weights).float()
        assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.02, (up, down)


@pytest.mark.interpretable
@pytest.mark.parametrize("clamped", [False, True])
def test_sizes_that_fill_no_tile(device, dtype, clamped):
    tiles = [(choice.up, choice.down) for choice in UNTUNED.choices]
    compare(device, dtype, 37, 5, 80, 48, tiles, clamped=clamped)


@pytest.mark.interpretable
@pytest.mark.parametrize("kind", [{"gated": False}, {"gelu": True}], ids=str)
def test_experts_without_a_gate_or_with_gelu(device, dtype, kind):
    tiles = [(UNTUNED.choices[0].up, UNTUNED.choices[0].down)]
    compare(device, dtype, 9, 5, 80, 48, tiles, clamped=False, **kind)


@pytest.mark.parametrize("tokens", [1, 700])
def test_every_tuned_tile(device, dtype, tokens):
    tuning = read_tuning(torch.cuda.get_device_name(device)) or UNTUNED
    tiles = sorted({(choice.up, choice.down) for choice in tuning.choices})
    compare(device, dtype, tokens, 12, 1024, 704, tiles, clamped=False)
