"""What a GPU needs of the sparse families: 16-bit accuracy, and a forward pass fit for graphs."""

from dataclasses import astuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.harness.checkpoints import FAMILIES, tiny_checkpoint
from tests.harness.reference import CPU, assert_matches_reference, load
from tests.harness.sparse_checkpoints import SPARSE
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.models.loader import load_model
from trunkline.workers.parallel.group import Group

WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NeverWaits(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not WAITS.intersection(operator.tags), operator
        return operator(*args, **kwargs or {})


class StrictKernels(PlainKernels):
    """Takes contiguous tensors only, as the CUDA kernels do. Its own operators may wait."""

    def pack(self, weight):
        return weight

    def __getattribute__(self, name):
        def checked(*args):
            tensors = [*args, *(astuple(args[3]) if name == "experts" else ())]
            assert all(each.is_contiguous() for each in tensors if torch.is_tensor(each)), name
            with _disable_current_modes():
                return getattr(StrictKernels, name)(self, *args)

        return checked


def attend_to_itself(layer, qkv, batch):
    assert qkv.is_contiguous()
    assert qkv.shape[1] == layer.heads * layer.cache.head_dim + layer.cache.values
    return qkv[:, : layer.heads * (layer.cache.latent or layer.cache.head_dim)].clone()


@pytest.mark.parametrize("family", [*SPARSE, "gemma4_moe"])
def test_forward_never_waits_and_keeps_padding_apart(tmp_path, family):
    tiny_checkpoint(tmp_path, family, tokenizer=None)
    model = load_model(tmp_path, ModelSettings(), CPU, StrictKernels(), Group.single()).model

    def forward(count, attend):
        attend.choose = lambda *arguments: None
        return model.forward(ForwardBatch(*[torch.arange(count)] * 4, attend))

    def spoil_padding(*arguments):
        out = attend_to_itself(*arguments)
        out[5:] = torch.nan
        return out

    with NeverWaits():
        padded = forward(8, spoil_padding)
    assert padded[5:].isnan().all()
    torch.testing.assert_close(padded[:5], forward(5, attend_to_itself))


@pytest.mark.parametrize("family", [*SPARSE, "gemma4_moe"])
def test_bfloat16_stays_within_rounding(tmp_path, family):
    latent = "q_lora_rank" in FAMILIES[family]
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64} if latent else {}
    tiny_checkpoint(tmp_path, family, tokenizer=None, dtype="bfloat16", head_dim=128, **sizes)
    assert_matches_reference(tmp_path, load(tmp_path, dtype="bfloat16"), atol=0.2)


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3", "longcat_flash"])
def test_a_token_caches_only_its_latent_and_rotated_key(tmp_path, family):
    model = load(tiny_checkpoint(tmp_path, family, tokenizer=None))
    assert {layer.cache.values for layer in model.attention_layers} == {32 + 8}
