import pytest
import torch

from tests.harness.sampling import FILTERS, assert_follows_formula, make_params
from trunkline.workers.sampling.sample import NO_TOKEN, plain_sample


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_draws_follow_the_formula(filters):
    logits = torch.randn(40, generator=torch.Generator().manual_seed(0)) * 1.5
    assert_follows_formula(plain_sample, logits, filters, 6000)


def test_a_mask_comes_before_the_filters_and_an_empty_one_draws_nothing():
    logits = torch.arange(40.0).expand(2, -1)
    masks = torch.tensor([[0b110, 0], [0, 0]], dtype=torch.int32)
    params, last = make_params(2, top_k=1), torch.ones(2, dtype=torch.int32)
    params["mask"] = [0, 1]
    assert plain_sample(logits, params, masks, last).tolist() == [2, NO_TOKEN]
    assert last.tolist() == [2, 0]
