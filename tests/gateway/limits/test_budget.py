import random

from trunkline.gateway.limits.budget import Budget


def test_a_newcomer_finds_room_after_keys_that_took_all_they_could():
    budget, held = Budget(1024), []
    for tenant in "abcd":
        held.append(0)
        while budget.has_room(tenant, 1):
            budget.add(tenant, 1)
            held[-1] += 1
    assert held == [512, 256, 128, 64]


def test_keys_whose_requests_come_and_go_reach_equal_shares():
    budget, rng = Budget(4000), random.Random(0)
    held = {"a": 2000, "b": 0, "c": 0}
    budget.add("a", 2000)
    for _ in range(10_000):
        if budget.total > 2900:
            [ended] = rng.choices(list(held), held.values())
            budget.add(ended, -1)
            held[ended] -= 1
        for tenant in rng.sample(list(held), 3):
            if budget.has_room(tenant, 1):
                budget.add(tenant, 1)
                held[tenant] += 1
    assert all(950 < amount < 1050 for amount in held.values())
