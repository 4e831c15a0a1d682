"""An amount that API keys share: none may hold more than it leaves free.

So one key alone gets half, `k` keys that want all they can get come to `1 / (k + 1)` each, and a
newcomer always finds room, without anything being taken from another.
"""

from collections import Counter
from typing import NamedTuple


class Budget:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.total = 0
        self._held: Counter[str] = Counter()

    def has_room(self, tenant: str, amount: int) -> bool:
        return self._held[tenant] + amount <= self.capacity - self.total - amount

    def add(self, tenant: str, amount: int) -> None:
        """Whether or not there is room. A negative amount gives back."""
        self.total += amount
        self._held[tenant] += amount


class Holding:
    """One request's part of a budget."""

    __slots__ = ("_budget", "_tenant", "amount")

    def __init__(self, budget: Budget, tenant: str) -> None:
        self._budget = budget
        self._tenant = tenant
        self.amount = 0

    def fits(self, amount: int) -> bool:
        return self._budget.has_room(self._tenant, amount - self.amount)

    def resize(self, amount: int) -> None:
        self._budget.add(self._tenant, amount - self.amount)
        self.amount = amount


class Memory(NamedTuple):
    """A gateway's budgets, in bytes."""

    bodies: Budget
    answers: Budget
