"""Pages' hashes cover images, no span cuts a block, and others pass a request that is not ready."""

import hashlib
import random

import numpy as np
import pytest

from tests.harness.simulation import STOP, VOCAB, Simulation, expected, limits
from trunkline.protocol.images import Image
from trunkline.workers.scheduler.groups import CacheGroup

IMAGE = 5  # as a token


def picture(number, start, length):
    """Digests differ only in their last byte."""
    return Image(number.to_bytes(32), (1, 1, length), start, start + length)


def hits(simulation, *prompts):
    requests = []
    for tokens, images, boundaries in prompts:
        requests.append(simulation.add(tokens, 2, (STOP,), images=images, boundaries=boundaries))
        simulation.finish()
    assert all(answer == expected(request) for request, answer in simulation.done.items())
    return [request.cached_tokens for request in requests]


@pytest.mark.parametrize("start", [16, 20, 31])
def test_two_pictures_of_one_size_share_only_what_is_before_them(start):
    tokens = [7] * start + [IMAGE] * 40 + [8] * 9
    one, other = (picture(1, start, 40),), (picture(2, start, 40),)
    prompts = [(tokens, images, ()) for images in (one, (), other, one)]
    *others, again = hits(Simulation(limits()), *prompts)
    assert others == [0, start, start] and again >= 64


def test_a_snapshot_covers_a_picture_that_begins_in_its_last_page():
    tokens = [7] * 18 + [IMAGE] * 4 + [8] * 30
    prompts = [(tokens, (picture(number, 18, 4),), (24,)) for number in (1, 2, 1)]
    assert hits(Simulation(limits(state_pages=2)), *prompts) == [0, 0, 24]


def test_the_hashes_of_text_are_those_that_stored_pages_have():
    simulation = Simulation(limits())
    simulation.add(range(1, 34), 1, cache_salt=b"salt")
    simulation.finish()
    text = hashlib.sha256(b"\0salt").digest() + np.arange(1, 33, dtype="<i4").tobytes()
    assert simulation.scheduler.pool.find(hashlib.sha256(text).digest())


def test_others_pass_a_request_until_it_is_ready():
    simulation = Simulation(limits(rows=1))
    first, second, third = (simulation.add([number] * 5, 1) for number in (1, 2, 3))
    simulation.scheduler.waiting.set_ready(first, False)
    simulation.step()
    simulation.scheduler.waiting.set_ready(first, True)
    simulation.finish()
    assert list(simulation.done) == [second, first, third]


@pytest.mark.parametrize("seed", range(12))
def test_no_wrong_read_no_cut_block_and_no_starved_request(seed):
    rng = random.Random(seed)
    windows, state_pages = [((None,), 0), ((None, 20), 0), ((None,), 3)][seed % 3]
    step_tokens = rng.choice([24, 31, 100])
    least = sum(CacheGroup(0, window).peak(8, step_tokens) for window in windows)
    least += state_pages and 2 * state_pages + 1
    sizes = dict(rows=rng.choice([2, 8]), pages=1 + int(least * rng.choice([1.4, 3, 7])))
    kinds = dict(windows=windows, state_pages=state_pages, tile_tokens=rng.choice([1, 8]))
    simulation = Simulation(limits(context_length=128, step_tokens=step_tokens, **sizes, **kinds))
    layouts = [[(rng.choice([0, 3, 16]), rng.choice([1, 5, 24])) for _ in "abc"] for _ in "ab"]

    def arrive():
        prompt, images = [], []
        for text, length in rng.choice(layouts)[: rng.randrange(4)]:
            prompt += [7] * text
            if len(prompt) < 76 and rng.random() < 0.9:
                images.append(picture(rng.randint(1, 2), len(prompt), length))
            prompt += [IMAGE] * length
        prompt = prompt[:100] + [rng.randrange(VOCAB) for _ in range(rng.choice([1, 9]))]
        return simulation.add(
            prompt,
            rng.randint(1, 18),
            (STOP,),
            tuple((image.start, image.end) for image in images if seed % 2),
            images=tuple(images),
            tenant=rng.choice("aabc"),
            boundaries=(rng.randrange(len(prompt)),),
        )

    arrivals = {}
    for now in range(300):
        while len(simulation.open) < 8:
            arrivals[arrive()] = now
        assert all(now - arrivals[request] < 250 for request in simulation.open)
        simulation.step()
    simulation.finish()
    assert len(simulation.done) > 20
    assert all(answer == expected(request) for request, answer in simulation.done.items())
    simulation.scheduler.pool.audit()
