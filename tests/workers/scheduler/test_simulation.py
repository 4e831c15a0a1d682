"""Seeded traffic through the scheduler, against a stand-in device that checks every KV read."""

import random

import pytest

from tests.harness.simulation import STOP, VOCAB, Simulation, expected, limits, sample
from trunkline.workers.scheduler.groups import CacheGroup

WINDOWS = [(None, 20), (17,), (None, None, 40, 2), (50, 16)]


@pytest.mark.parametrize("seed", range(72))
def test_no_wrong_read_no_leaked_page_and_no_starved_request(seed):
    run_traffic(seed)


@pytest.mark.parametrize("case", [1, 11, 22, 29, 37, 43, 50, 61])
def test_the_same_holds_with_a_step_in_each_of_several_stages(seeds, case):
    for seed in seeds(1, case):
        run_traffic(seed % 72, stages=2 + seed % 5 % 3)


@pytest.mark.parametrize(("stages", "requests"), [(2, 8), (3, 7), (4, 4), (4, 13)])
def test_decoding_rows_are_spread_so_that_every_stage_has_a_step(stages, requests):
    simulation = Simulation(limits(rows=16, stages=stages))
    for first in range(requests):
        simulation.add([first + 1], 100, (VOCAB,))  # which all begin in one step
    for turn in range(60):
        simulation.step()
        if turn > 2 * stages:
            assert len(simulation.launched) == stages - 1
            assert len(simulation.launched[-1][0].plan.rows) <= -(-requests // stages)
    lengths = [len(answer) for answer in simulation.open.values()]
    assert min(lengths) >= 60 // stages - 3


def test_a_prompts_chunks_do_not_wait_for_one_another():
    simulation = Simulation(limits(stages=4))
    simulation.add([7] * 300, 1)
    for _ in range(3):
        simulation.step()
    assert [step.plan.starts.item() for step, *_ in simulation.launched] == [0, 64, 128]


def run_traffic(seed, stages=1):
    rng = random.Random(seed)
    windows = WINDOWS[seed // 7 % 4] if 20 <= seed < 48 else (None,)
    state_pages = rng.choice([1, 3, 11]) if seed >= 48 else 0
    step_tokens = rng.choice([3, 17, 200])
    least = sum(CacheGroup(0, window).peak(8, step_tokens) for window in windows)
    least += state_pages and 2 * state_pages + 1
    pages = 1 + int(least * rng.choice([1, 1.4, 2.4, 7]))
    simulation = Simulation(
        limits(
            rows=rng.choice([1, 3, 8]),
            pages=pages,
            context_length=128,
            step_tokens=step_tokens,
            windows=windows,
            state_pages=state_pages,
            prefix_cache=seed % 6 != 0,
            tile_tokens=rng.choice([1, 8]),
            draft_depth=(0, 4, 0, 15)[seed % 4] * (stages == 1),
            cheap_tokens=32,
            stages=stages,
        )
    )
    scheduler = simulation.scheduler
    texts = [[rng.randrange(VOCAB) for _ in range(rng.choice([16, 40, 64]))] for _ in range(3)]
    deadlines = {}
    for now in range(400):
        # Arrivals never pause, so a request that can be passed over for ever would be.
        while len(simulation.open) < 10:
            own = [rng.randrange(VOCAB) for _ in range(rng.choice([0, 0, 1, 9, 30]))]
            prompt = (rng.choice(texts) + own)[:100]
            request = simulation.add(
                prompt,
                rng.randint(1, 128 - len(prompt)),
                (STOP,),
                cache_salt=rng.choice([b"", b"", b"other"]),
                tenant=(tenant := rng.choice("aabc" if seed % 3 else "aabcxy")),
                batch=tenant in "xy",
                boundaries=(len(prompt) - len(own) - 3, len(prompt) - 1) if len(own) % 2 else (),
            )
            deadlines[request] = now + 12 * stages * (128 + 128 // scheduler.limits.step_tokens)
        if rng.random() < 0.03:
            victim = rng.choice(list(simulation.open))
            scheduler.remove(victim)
            del simulation.open[victim]
        if rng.random() < 0.01:
            scheduler.pool.evict(scheduler.pool.idle)
        simulation.step()
    watched = {request for request in simulation.open if not request.job.batch}  # those may wait
    while watched & set(simulation.open):
        now += 1
        assert all(now < deadlines[request] for request in watched & set(simulation.open))
        if len(simulation.open) < 10:
            simulation.add([rng.randrange(VOCAB)], 2, (STOP,), tenant=rng.choice("aabc"))
        simulation.step()
    simulation.finish()

    assert len(simulation.done) > 5
    assert all(answer == expected(request) for request, answer in simulation.done.items())
    scheduler.pool.audit()
    assert len(scheduler.rows.free) == scheduler.limits.rows


def test_requests_that_outgrow_the_cache_are_preempted_and_still_right():
    simulation = Simulation(limits(pages=13, context_length=160))
    for first in range(4):
        simulation.add([first + 1], 150, (VOCAB,))
    simulation.finish()
    assert simulation.scheduler.preemptions > 0
    for request, answer in simulation.done.items():
        tokens = [request.key]
        for token in answer:
            assert token == sample(tokens)
            tokens.append(token)
        assert len(answer) == 150


def test_requests_that_arrive_together_compute_their_prefix_once():
    simulation = Simulation(limits())
    requests = [simulation.add([7] * 320 + [last], 1) for last in range(6)]
    simulation.finish()
    assert simulation.device.computed == 320 + 6
    assert [request.cached_tokens for request in requests] == [0] + [320] * 5


def test_a_prompt_that_overhangs_a_tile_ends_in_the_next_step():
    simulation = Simulation(limits(tile_tokens=16))
    simulation.add([7] * 50, 1)
    sizes = [len(simulation.scheduler.schedule().plan.tokens) for _ in range(2)]
    assert sizes == [48, 2]


def test_a_hit_runs_past_the_last_whole_page_but_not_past_a_salt():
    simulation = Simulation(limits())
    simulation.add([7] * 45 + [1] * 10, 1)
    simulation.finish()
    same = simulation.add([7] * 45 + [2] * 10, 1)
    salted = simulation.add([7] * 45 + [2] * 10, 1, cache_salt=b"x")
    simulation.finish()
    assert (same.cached_tokens, salted.cached_tokens) == (45, 0)


def test_the_least_recently_used_prefix_is_evicted():
    simulation = Simulation(limits(pages=12, context_length=128))
    hits = []
    for text in (1, 2, 1, 3, 1, 2):
        request = simulation.add([text] * 65, 1)
        simulation.finish()
        hits.append(request.cached_tokens)
    assert hits[:5] == [0, 0, 64, 0, 64]
    assert hits[5] < 64


def test_the_queue_is_bounded_in_tokens():
    simulation = Simulation(limits(queued_tokens=250))
    assert [simulation.add([1] * 100, 1) is not None for _ in range(3)] == [True, True, False]


def test_a_hit_needs_the_window_before_it_and_falls_back_to_one_that_is_there():
    simulation = Simulation(limits(windows=(None, 32)))
    text = list(range(1, 23)) * 10
    simulation.add(text, 1)
    simulation.finish()
    pool, hits = simulation.scheduler.pool, []
    for length, evicted in ((205, 0), (100, 0), (201, 6), (100, 0)):
        pool.evict(evicted)  # the window's first pages, which were let go first
        request = simulation.add([*text[:length], 0], 1)
        simulation.finish()
        hits.append(request.cached_tokens)
    assert hits[:3] == [205, 100, 201] and hits[3] in (96, 100)
    pool.evict(pool.idle - 13)
    request = simulation.add([*text[:50], 0], 1)
    simulation.finish()
    assert request.cached_tokens == 0
    assert all(answer[0] == expected(each)[0] for each, answer in simulation.done.items())


def test_a_shared_prompt_keeps_its_window_while_a_queue_takes_every_other_page():
    simulation = Simulation(limits(windows=(None, 32), pages=60))
    requests = [simulation.add([7] * 320 + [n + 1] * 70, 60 + 9 * n) for n in range(20)]
    simulation.finish()
    assert sum(request.cached_tokens < 320 for request in requests) <= 2
