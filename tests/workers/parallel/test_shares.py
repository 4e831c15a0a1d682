"""Whatever the counts, the ranks' shares cover the model exactly once."""

import pytest

from trunkline.shared.child import StartupError
from trunkline.workers.parallel.shares import feature_share, head_share, vocabulary_share


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (14, 2), (32, 8), (8, 1), (6, 6), (28, 4)])
def test_each_head_lives_once_beside_its_kv_head(heads, kv_heads):
    for ranks in range(1, heads + 1):
        shares = [head_share(heads, kv_heads, rank, ranks) for rank in range(ranks)]
        assert [head for own, _ in shares for head in own] == list(range(heads))
        for own, own_kv in shares:
            assert own and len(own) % len(own_kv) == 0
            grouped = [own_kv[index * len(own_kv) // len(own)] for index in range(len(own))]
            assert grouped == [head * kv_heads // heads for head in own]
        if heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0):
            assert {len(own) for own, _ in shares} == {heads // ranks}
    with pytest.raises(StartupError, match=f"--tp-size {heads + 1} .* {heads} heads"):
        head_share(heads, kv_heads, 0, heads + 1)


@pytest.mark.parametrize("size", [16, 100, 128, 509, 11008])
@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_features_and_tokens_live_once(size, ranks):
    features = [feature_share(size, rank, ranks) for rank in range(ranks)]
    assert all(features)
    assert [feature for share in features for feature in share] == list(range(size))

    tokens = [vocabulary_share(size, rank, ranks) for rank in range(ranks)]
    assert len({len(share) for share in tokens}) == 1
    assert [token for share in tokens for token in share][:size] == list(range(size))
