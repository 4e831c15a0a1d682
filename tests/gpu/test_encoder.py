"""The GPU's operators for encoders against the plain ones in float32."""

import pytest
import torch

from tests.gpu.test_operators import assert_close, kernels, random  # noqa: F401
from trunkline.workers.kernels.interface import Sequences
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.layers.encoder import packed

PLAIN = PlainKernels()


@pytest.mark.interpretable
@pytest.mark.parametrize(("size", "whole"), [(48, False), (1152, True), (4608, True)])
def test_layer_norms(device, dtype, size, whole):
    from trunkline.workers.kernels.encoder import layer_norm

    x, residual, weight, bias = random(device, dtype, (3, size), (3, size), (size,), (size,))
    ours = [x + 3, residual if whole else None, weight, bias if whole else None]
    plain = [None if each is None else each.float() for each in ours]
    assert_close(layer_norm(*ours, 0.1), PLAIN.layer_norm(*plain, 0.1))
    if whole:
        assert_close(ours[1], plain[1])


@pytest.mark.interpretable
@pytest.mark.parametrize(("heads", "size"), [(3, 16), (16, 72)])
def test_rope_turns_queries_and_keys_and_leaves_values(device, dtype, heads, size):
    from trunkline.workers.kernels.encoder import rotate

    [qkv] = random(device, dtype, (5, 3 * heads, size))
    [turns], expected = random(device, torch.float32, (5, size)), qkv.float()
    PLAIN.rotate(expected[:, : 2 * heads], turns)
    rotate(qkv[:, : 2 * heads], turns)
    assert_close(qkv.flatten(1), expected.flatten(1))


@pytest.mark.parametrize("tokens", [1, 300, 4096])
def test_a_product_with_gelu(kernels, device, dtype, tokens):  # noqa: F811
    x, weight, bias = random(device, dtype, (tokens, 1152), (4304, 1152), (4304,))
    weight *= 1152**-0.5
    expected = PLAIN.gelu_linear(x.float(), weight.float(), bias.float())
    assert_close(kernels.gelu_linear(x, weight, bias), expected)


@pytest.mark.interpretable
@pytest.mark.parametrize("size", [72, 80])
def test_heads_in_two_parts(device, dtype, size):
    from trunkline.workers.kernels.packed_attention import attend

    qkv = random(device, dtype, (270, 6, size))[0].chunk(3, dim=1)
    sequences = packed([1, 64, 0, 205], device)
    expected = PLAIN.attend_packed(*(each.float() for each in qkv), sequences, 0.1)
    assert_close(attend(*qkv, sequences, 0.1), expected)


@pytest.mark.parametrize("window", [None, 64])
@pytest.mark.parametrize("size", [32, 64, 72, 80])
def test_packed_attention_also_in_a_graph(kernels, device, dtype, size, window):  # noqa: F811
    qkv = random(device, dtype, (1024, 12, size))[0].chunk(3, dim=1)
    sequences = Sequences(packed([256] * 4, device).bounds, 1024)
    kernels.attend_packed(*qkv, sequences, 0.1, window)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = kernels.attend_packed(*qkv, sequences, 0.1, window)
    for lengths in ([1, 700, 65, 258], [900, 3, 0, 0]):
        sequences.bounds.copy_(packed(lengths, device).bounds)
        graph.replay()
        expected = PLAIN.attend_packed(*(each.float() for each in qkv), sequences, 0.1, window)
        assert_close(out[: sum(lengths)], expected[: sum(lengths)])
