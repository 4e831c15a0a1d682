"""What one tenant's load may cost another."""

import pytest

from tests.harness.simulation import Simulation, limits, sample


def test_priority_orders_a_tenants_requests_but_does_not_pass_another_tenants():
    simulation = Simulation(limits(rows=1))
    flood = [simulation.add([1, n], 1, tenant="flood", priority=-n) for n in range(20)]
    light = simulation.add([2], 1, tenant="light", priority=100)
    simulation.finish()
    order = list(simulation.done)
    assert order.index(light) <= 1
    assert [request for request in order if request is not light] == flood[::-1]


def test_a_full_queue_refuses_the_flood_but_not_another_tenant_or_a_resumed_request():
    simulation = Simulation(limits(rows=1, queued_requests=7))
    assert sum(simulation.add([1], 1, tenant="flood") is not None for _ in range(30)) == 8
    assert sum(simulation.add([1], 1, tenant="light") is not None for _ in range(30)) == 4
    assert simulation.add([1], 1, tenant="flood", resumed=True)


def test_a_resumed_request_goes_before_another_tenants_new_one():
    simulation = Simulation(limits(rows=1))
    new = simulation.add([1], 1, tenant="a")
    resumed = [simulation.add([2] * 50, 1, tenant="b", resumed=True) for _ in range(3)]
    simulation.finish()
    assert list(simulation.done) == [*resumed, new]


def steps_to_first_token(simulation, request):
    steps = 0
    while not (simulation.done.get(request) or simulation.open[request]):
        simulation.step()
        steps += 1
    return steps


def assert_right(simulation):
    simulation.finish()
    for request, answer in simulation.done.items():
        tokens = list(memoryview(request.job.tokens).cast("i"))
        for _ in range(request.job.sampling.max_tokens):
            tokens.append(sample(tokens))
        assert answer == tokens[request.job.prompt_length :]
    simulation.scheduler.pool.audit()


@pytest.mark.parametrize(
    "sizes", [dict(rows=8), dict(pages=20), dict(pages=30, windows=(None, 20))], ids=str
)
def test_a_tenant_under_its_share_is_served_at_once(sizes):
    simulation = Simulation(limits(context_length=200, **sizes))
    for number in range(12):
        simulation.add([number] * 30, 150, tenant="flood")
    for number in range(5):
        for _ in range(20):
            simulation.step()
        light = simulation.add([number + 15] * 40, 3, tenant="light")
        assert steps_to_first_token(simulation, light) <= 4  # the last is read a step later
    assert_right(simulation)


def test_two_floods_settle_on_equal_rows_without_preempting_each_other():
    simulation = Simulation(limits(rows=7))
    for tenant in "ab":
        for number in range(10):
            simulation.add([number], 100, tenant=tenant)
        for _ in range(20):
            simulation.step()
    running = [request.job.tenant for request in simulation.scheduler.rows.requests.values()]
    assert (running.count("a"), running.count("b"), simulation.scheduler.preemptions) == (4, 3, 3)
    assert_right(simulation)


def test_when_pages_run_out_the_tenant_that_holds_most_gives_way():
    simulation = Simulation(limits(pages=21, context_length=200))
    for number in range(4):
        simulation.add([number] * 30, 150, tenant="flood")
    simulation.step()
    light = simulation.add([9], 60, tenant="light")
    steps = steps_to_first_token(simulation, light)
    for _ in range(59):
        simulation.step()
    assert steps <= 3 and light in simulation.done and simulation.scheduler.preemptions
    assert_right(simulation)


def test_a_short_prompt_goes_in_the_next_step_and_that_step_is_short():
    simulation = Simulation(limits())
    for number in range(3):
        simulation.add([number] * 600, 1, tenant="long")
    simulation.step()
    short = simulation.add([9] * 10, 1, tenant="short")
    sizes = []
    for _ in range(2):
        simulation.step()
        sizes.append(simulation.inflight[0].plan.counts.tolist())
    assert sizes == [[10, 10], [64]] and short in simulation.done
    assert_right(simulation)


def test_long_prompts_of_two_tenants_share_each_step():
    simulation = Simulation(limits())
    for number in range(4):
        simulation.add([number] * 600, 1, tenant="ab"[number // 2])
    for _ in range(5):
        simulation.step()
    assert simulation.inflight[0].plan.counts.tolist() == [32, 32]
    assert_right(simulation)


def run(simulation, steps):
    """The tokens of each step."""
    sizes = []
    for _ in range(steps):
        simulation.step()
        sizes.append(len(simulation.inflight[0].plan.tokens))
    return sizes


def test_no_row_is_taken_for_a_request_behind_its_tenants_own_long_prompt():
    simulation = Simulation(limits(rows=4))
    for number in range(6):
        simulation.add([number], 100, tenant="short")
    run(simulation, 2)
    for number in range(2):
        simulation.add([number + 10] * 600, 5, tenant="long")
    sizes = run(simulation, 9)
    assert simulation.scheduler.preemptions == 1
    assert sizes == [64] * 9  # nor is the step cut for a rival that has no row to take
    assert_right(simulation)


def test_no_row_is_taken_for_a_request_that_also_lacks_pages():
    simulation = Simulation(limits(rows=4, pages=41, context_length=500))
    simulation.add([9] * 300, 100, tenant="large")
    for number in range(3):
        simulation.add([number], 60, tenant="small")
    run(simulation, 10)
    simulation.add([10] * 400, 1, tenant="large")
    run(simulation, 20)
    assert simulation.scheduler.preemptions == 0
    assert_right(simulation)


def test_a_step_is_not_cut_for_a_rival_that_lacks_pages():
    simulation = Simulation(limits(pages=41, context_length=640))
    simulation.add([9] * 620, 1, tenant="long")
    run(simulation, 1)
    simulation.add([1] * 40, 1, tenant="short")
    assert run(simulation, 8) == [64] * 8
    assert_right(simulation)


def test_a_prefix_that_a_tenants_requests_share_does_not_count_for_each():
    simulation = Simulation(limits(rows=32, pages=91, context_length=600))
    sharing = [simulation.add([7] * 160 + [number], 30, tenant="sharing") for number in range(12)]
    simulation.add([8] * 500, 100, tenant="large")
    run(simulation, 20)
    simulation.add([9] * 500, 1, tenant="large")
    run(simulation, 20)
    assert simulation.scheduler.preemptions == 0
    assert all(request in simulation.done for request in sharing)
    assert_right(simulation)


@pytest.mark.parametrize("sizes", [dict(rows=4), dict(pages=30)], ids=str)
def test_batches_get_only_what_no_other_request_wants(sizes):
    def steps_for_interactive(batches):
        simulation = Simulation(limits(context_length=200, **sizes))
        for number in range(batches):
            simulation.add([number] * 30, 150, tenant="xy"[number % 2], batch=True)
        for _ in range(20):
            simulation.step()
        asked = [simulation.add([20, number] * 20, 40, tenant="a") for number in range(8)]
        steps = 0
        while not all(request in simulation.done for request in asked):
            simulation.step()
            steps += 1
        assert_right(simulation)
        return steps

    assert steps_for_interactive(12) <= steps_for_interactive(0) + 8  # a row is freed in each step


def test_a_waiting_batch_does_not_slow_a_long_prompt():
    simulation = Simulation(limits())
    long = simulation.add([1] * 640, 1, tenant="a")
    for number in range(20):
        simulation.add([number], 1, tenant="x", batch=True)
    assert steps_to_first_token(simulation, long) == 11
    assert_right(simulation)


def test_a_row_that_was_taken_for_a_request_is_kept_while_its_pages_come():
    restoring = []
    simulation = Simulation(limits(rows=4), restoring.__contains__)
    simulation.add([9] * 300, 100, tenant="large")
    for number in range(3):
        simulation.add([number], 100, tenant="small")
    run(simulation, 10)
    restoring.append(late := simulation.add([8] * 100, 2, tenant="large"))
    run(simulation, 20)
    restoring.clear()
    assert steps_to_first_token(simulation, late) <= 3 and simulation.scheduler.preemptions == 1
    assert_right(simulation)
