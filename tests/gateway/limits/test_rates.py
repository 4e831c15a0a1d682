import time

import pytest

from trunkline.gateway.errors import ApiError
from trunkline.gateway.limits.rates import KeyRates
from trunkline.shared.settings.limits import LimitSettings


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def wait(rates, tenant="a"):
    """The seconds that its refusal names, or 0."""
    try:
        rates.begin(tenant)
    except ApiError as error:
        assert (error.status, error.code) == (429, "rate_limit_exceeded")
        return error.retry_after
    return 0


def test_a_minutes_requests_may_come_at_once_and_then_at_the_rate(clock, tmp_path):
    rates = KeyRates(LimitSettings(key_requests_per_minute=6), tmp_path, "ab")
    assert [wait(rates) for _ in range(8)] == [0] * 6 + [10, 10]
    assert wait(rates, "b") == 0
    clock[0] += 10
    assert [wait(rates), wait(rates)] == [0, 10]
    clock[0] += 3600
    assert [wait(rates) for _ in range(7)] == [0] * 6 + [10]


def test_a_key_waits_out_its_debt_of_tokens(clock, tmp_path):
    rates = KeyRates(LimitSettings(key_tokens_per_minute=600), tmp_path, "ab")
    rates.spend("a", 599)
    assert wait(rates) == 0
    rates.spend("a", 1000)
    assert (wait(rates), wait(rates, "b")) == (100, 0)
    clock[0] += 100
    assert wait(rates) == 0


def test_a_refusal_for_one_limit_uses_up_no_other(clock, tmp_path):
    rates = KeyRates(LimitSettings(2, None, 1), tmp_path, "a")
    assert [wait(rates) for _ in range(5)] == [0, 1, 1, 1, 1]
    rates.end("a")
    assert wait(rates) == 0
