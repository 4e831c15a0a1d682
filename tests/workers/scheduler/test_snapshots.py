"""Which tokens a model with recurrent state gets from the cache."""

import pytest

from tests.harness.simulation import VOCAB, Simulation, expected, limits


def served(simulation, prompt, max_tokens=1, **fields):
    request = simulation.add(prompt, max_tokens, (VOCAB,), **fields)
    simulation.finish()
    simulation.scheduler.pool.audit()
    return request


@pytest.mark.parametrize("length", [1, 15, 16, 17, 333])
def test_the_second_request_on_a_system_prompt_gets_all_of_it(length):
    simulation = Simulation(limits(state_pages=5))
    for question, cached in (([2] * 50, 0), ([3] * 9, length)):
        prompt = [1] * length + question
        request = served(simulation, prompt, boundaries=(length, len(prompt) - 3))
        assert request.cached_tokens == cached
    assert simulation.scheduler.snapshots.recomputed_tokens == 0


@pytest.mark.parametrize("answer_is_kept", [True, False])
def test_each_turn_gets_all_that_it_shares_with_the_last(answer_is_kept):
    simulation, history, shared = Simulation(limits(state_pages=5)), [1] * 7, 0
    for turn in range(18):
        history += [2] * (3 + turn)
        opening = [] if answer_is_kept else [VOCAB + 1]
        request = served(simulation, [*history, 3, *opening], 20, boundaries=(7, len(history)))
        assert request.cached_tokens >= shared
        shared = len(history) + 20 * answer_is_kept
        history += [3, *simulation.done[request]]


def test_plain_prompts_get_a_snapshot_where_two_were_seen_to_part():
    simulation = Simulation(limits(state_pages=5))
    requests = [served(simulation, [1] * 200 + [last] * 40) for last in (2, 3, 4)]
    assert [request.cached_tokens for request in requests] == [0, 0, 192]
    assert simulation.scheduler.snapshots.recomputed_tokens == 192


def test_a_long_prompt_has_snapshots_along_it():
    simulation = Simulation(limits(state_pages=5, context_length=1500, step_tokens=600))
    requests = [served(simulation, [1] * 1100 + [last] * 40) for last in (2, 3)]
    assert requests[1].cached_tokens == 1024


def test_choices_that_arrive_together_compute_their_prompt_once():
    simulation = Simulation(limits(state_pages=5))
    requests = [simulation.add([7] * 150, 3, (VOCAB,)) for _ in range(6)]
    simulation.finish()
    assert [request.cached_tokens for request in requests] == [0] + [149] * 5
    assert all(simulation.done[request][0] == expected(request)[0] for request in requests)


def test_a_preempted_request_goes_on_from_its_state():
    simulation = Simulation(limits(state_pages=5, rows=2))
    for first in (1, 2):
        simulation.add([first] * 10, 50, (VOCAB,))
    for _ in range(30):
        simulation.step()
    simulation.add([3], 2, (VOCAB,), tenant="other")
    simulation.finish()
    assert simulation.scheduler.preemptions == 1
    assert simulation.device.computed <= 2 * 59 + 2 + 1


def test_a_shared_prompt_keeps_its_snapshot_while_a_queue_takes_every_other_page():
    simulation = Simulation(limits(state_pages=5, pages=80))
    requests = [
        simulation.add([7] * 320 + [n + 1] * 70, 60 + 9 * n, boundaries=(320, 388))
        for n in range(20)
    ]
    simulation.finish()
    assert sum(request.cached_tokens < 320 for request in requests) <= 2


def test_the_snapshot_before_a_long_tool_loop_lasts_until_the_next_question():
    simulation, asked = Simulation(limits(state_pages=5, pages=70)), [1] * 20 + [2] * 150
    for calls in range(20):
        prompt = asked + [3] * (2 + 9 * calls)
        served(simulation, prompt, boundaries=(20, *[170][:calls], len(prompt) - 2))
    assert served(simulation, asked + [4] * 30, boundaries=(20, 198)).cached_tokens == 170


@pytest.mark.parametrize("length", [5, 300, 304, 319])
@pytest.mark.parametrize("boundaries", [True, False])
def test_a_turn_that_rewrites_the_end_of_an_answer_gets_the_prompt_before_it(length, boundaries):
    simulation, prompt = Simulation(limits(state_pages=5)), [1] * (length + 17 * (not boundaries))

    def ask(tokens, max_tokens):
        return served(simulation, tokens, max_tokens, boundaries=(2, len(tokens) - 1) * boundaries)

    answer = simulation.done[ask(prompt, 80)]
    assert ask(prompt + answer[:50] + [VOCAB + 1] * 30, 1).cached_tokens == len(prompt) - 1


def test_no_more_places_of_snapshots_are_remembered_than_there_are_pages():
    simulation = Simulation(limits(state_pages=1, pages=9))
    for first in range(20):
        served(simulation, [first] * 20)
    assert len(simulation.scheduler.snapshots.taken) == 9


@pytest.mark.parametrize("boundaries", [(90, 3, 40, 40), (-5, 0, 100, 101, 2**40), (99,) * 50])
def test_boundaries_may_be_unsorted_or_out_of_range(boundaries):
    simulation = Simulation(limits(state_pages=5))
    for last in (2, 3):
        request = served(simulation, [1] * 99 + [last], boundaries=boundaries)
        assert simulation.done[request] == expected(request)
    assert request.cached_tokens == max((at for at in boundaries if 0 < at < 100), default=0)


def test_a_request_does_not_wait_for_a_snapshot_that_the_cache_has():
    simulation, system = Simulation(limits(state_pages=5, pages=2000, rows=16)), [1] * 300
    served(simulation, [*system, 2], boundaries=(300,))
    for step in range(6):
        while len(simulation.open) < 6:  # these score their prompts, so each computes all of it
            simulation.add([*system, 3], 1, boundaries=(300,), tenant="a").reuses_cache = False
        if step == 1:
            request = simulation.add([*system, 4], 1, boundaries=(300,), tenant="b")
        simulation.step()
    assert request in simulation.done and request.cached_tokens == 300


def test_nobody_is_preempted_for_a_request_that_waits_for_a_snapshot():
    simulation = Simulation(limits(state_pages=5, pages=2000, rows=4, step_tokens=16))
    simulation.add([1] * 600 + [2], 50, (VOCAB,), boundaries=(600,), tenant="a")
    for first in (4, 5, 6):
        simulation.add([first], 200, (VOCAB,), tenant="b")
    for _ in range(3):
        simulation.step()
    request = simulation.add([1] * 600 + [3], 5, (VOCAB,), boundaries=(600,), tenant="c")
    simulation.finish()
    assert (request.cached_tokens, simulation.scheduler.preemptions) == (600, 1)


def test_a_step_keeps_no_share_for_a_request_that_waits_for_a_snapshot():
    simulation = Simulation(limits(state_pages=5, pages=2000))
    for last, tenant in enumerate("ab"):
        simulation.add([1] * 640 + [last], 1, boundaries=(640,), tenant=tenant)
    for _ in range(5):
        simulation.step()
    assert simulation.device.computed == 5 * 64
    other = simulation.add([2] * 9, 1, tenant="c")
    simulation.step()
    assert other.cached_tokens == 0  # it was admitted
