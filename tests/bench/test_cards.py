"""The kernels, for cards that are not here. `python -m bench.cards` compiles them all."""

import pytest

pytest.importorskip("triton")

from bench.cards.__main__ import fit, never_launched
from bench.cards.absent import CARDS, absent, name_of
from bench.cards.cases import cases

# Between them they launch every kernel.
FEW = (
    "heads of 512",
    "latent attention with 16 heads",
    "sparse attention",
    "Mamba with keys of 128",
    "Mamba with keys of 128, deterministic",
    "LoRA",
    "other operators",
    "INT8",
    "INT4 in act-order",
    "INT4 in act-order, experts",
)


def test_rocm_takes_every_launch_and_no_kernel_lacks_a_case():
    card = CARDS["gfx942"]
    with absent(card) as variants:
        cases()["heads of 128"]()
        assert "features.lora.kernels._shrink" in never_launched(card, variants.values())
        for name in FEW:
            cases()[name]()
        assert never_launched(card, variants.values()) == []
        merge = next(each for each in variants.values() if name_of(each.kernel).endswith("._norm"))
        needed, fault = fit(card, merge)
        assert fault is None
        assert "bytes of shared memory" in fit(card._replace(shared_memory=needed - 1), merge)[1]
