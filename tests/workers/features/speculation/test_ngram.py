import random

import numpy as np

from trunkline.workers.features.speculation.ngram import MATCH_LENGTHS, continuation


def by_hand(text):
    for length in reversed(MATCH_LENGTHS):
        for end in range(len(text) - 1, length - 1, -1):
            if text[end - length : end] == text[-length:]:
                return end
    return 0


def test_finds_the_latest_of_the_longest_matches_on_token_borders():
    rng = random.Random(0)
    for _ in range(2000):
        # These ids' bytes also match across the borders of tokens.
        alphabet = rng.choice([(0, 1, 256, 65536), (0, 257), (1, 2, 3)])
        text = rng.choices(alphabet, k=rng.randint(1, 40))
        assert continuation(np.array(text, np.int32)) == by_hand(text), text
