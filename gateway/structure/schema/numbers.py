"""The multiples of a step between two bounds, as an automaton over their digits."""

import math
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from gateway.structure.grammar.automata import MAX_STATES, Automaton, Move, TooManyStates, explore
from gateway.structure.grammar.work import Work
from gateway.structure.schema.model import Bound

# The digits are bounded so that a number always ends.
ANY_INTEGER = r"0|-?[1-9]\d{0,19}"
ANY_NUMBER = r"-?(0|[1-9]\d{0,19})(\.\d{1,17})?([eE][+-]?\d{1,2})?"
_WHOLE_DIGITS = 20
_FRACTION_DIGITS = 17
_EXACT_DIGITS = 15  # what a double holds
_MAX_PLACES = 4096  # most of which turn out to be alike


class Numbers(NamedTuple):
    integral: bool
    lower: tuple[Bound, ...]
    upper: tuple[Bound, ...]
    step: Fraction | None


def common_step(steps: list[int | float]) -> Fraction | None:
    exact = [Fraction(repr(step)) for step in steps]
    if not exact:
        return None
    numerator = math.lcm(*(step.numerator for step in exact))
    return Fraction(numerator, math.gcd(*(step.denominator for step in exact)))


def number_automata(numbers: Numbers, work: Work) -> Iterator[tuple[str, Automaton]]:
    """For each sign, the magnitudes that may follow it."""
    integral, step = numbers.integral, numbers.step
    if step is not None and integral:
        step = Fraction(step.numerator)
    integral = integral or (step is not None and step.denominator == 1)
    low = max((_inside(bound, 1, integral) for bound in numbers.lower), default=None)
    high = min((_inside(bound, -1, integral) for bound in numbers.upper), default=None)
    zero = Decimal(0)
    if high is None or high >= 0:
        yield "", _Digits(max(low or zero, zero), high, integral, step, False).automaton(work)
    if low is None or low < 0:
        least, most = min(high or zero, zero).copy_abs(), low and low.copy_abs()
        yield "-", _Digits(least, most, integral, step, True).automaton(work)


def _inside(bound: Bound, inward: int, integral: bool) -> Decimal:
    """The outermost decimal that obeys the bound, whether read exactly or as a double."""
    value = bound.value
    if integral:
        whole = math.ceil(value) if inward > 0 else math.floor(value)
        return Decimal(whole + inward * (bound.exclusive and whole == value))
    near = float(value)
    if (near == value and bound.exclusive) or (near < value if inward > 0 else near > value):
        # Seventeen decimals do not reach the doubles next to zero.
        near = math.nextafter(near, inward * math.inf) if near else inward * 1e-17
    if math.isinf(near):  # beyond the largest double
        return Decimal(inward * 10**309)
    return Decimal(near if abs(near) >= 2**53 else repr(near))


class _Place(NamedTuple):
    digits: int  # before the point, or after it
    in_fraction: bool
    versus_low: int  # how the digits so far compare with the bound's first digits
    versus_high: int
    remainder: int
    zero: bool


class _Digits:
    def __init__(
        self,
        low: Decimal,
        high: Decimal | None,
        integral: bool,
        step: Fraction | None,
        signed: bool,
    ) -> None:
        self._signed = signed
        self._low, self._low_fraction = _split(low)
        longest = max(_WHOLE_DIGITS, len(self._low) + 1)
        self._modulus, self._scale = 1, 0
        if step is not None:
            while (step * 10**self._scale).denominator > 1:
                self._scale += 1
            self._modulus = int(step * 10**self._scale)
            longest = max(_EXACT_DIGITS - self._scale, len(self._low))
        largest = Decimal(10**longest - 1)
        self._high, self._high_fraction = _split(largest if high is None else min(high, largest))
        places = max(_FRACTION_DIGITS, len(self._low_fraction), len(self._high_fraction))
        self._places = 0 if integral else places if step is None else self._scale

    def automaton(self, work: Work) -> Automaton:
        start = _Place(0, False, 0, 0, 0, True)
        automaton = explore(start, self._moves, self._is_final, work, _MAX_PLACES)
        if len(automaton.moves) > MAX_STATES:
            raise TooManyStates
        return automaton

    def _moves(self, place: _Place) -> Iterator[Move[_Place]]:
        count = place.digits
        if place.in_fraction:
            low, high, more = self._low_fraction, self._high_fraction, count < self._places
        else:
            low, high = self._low, self._high
            more = count < len(high) and not (count and place.zero)
            if count and self._places:
                yield ord("."), ord("."), self._at_point(place)
        if not more:
            return
        low_digit, high_digit = int(low[count : count + 1] or 0), int(high[count : count + 1] or 0)
        for digit in range(10):
            versus_low = place.versus_low or _sign(digit - low_digit)
            versus_high = place.versus_high or _sign(digit - high_digit)
            if not place.in_fraction and count >= len(low):
                versus_low = 1
            if place.in_fraction and (versus_low < 0 or versus_high > 0):
                continue
            remainder = (place.remainder * 10 + digit) % self._modulus
            zero = place.zero and not digit
            after = _Place(count + 1, place.in_fraction, versus_low, versus_high, remainder, zero)
            yield 0x30 + digit, 0x30 + digit, after

    def _at_point(self, place: _Place) -> _Place:
        versus_low = _sign(place.digits - len(self._low)) or place.versus_low
        versus_high = _sign(place.digits - len(self._high)) or place.versus_high
        return _Place(0, True, versus_low, versus_high, place.remainder, place.zero)

    def _is_final(self, place: _Place) -> bool:
        if not place.digits or (place.zero and self._signed):
            return False
        end = place if place.in_fraction else self._at_point(place)
        reaches_low = end.versus_low > 0 or (
            end.versus_low == 0 and end.digits >= len(self._low_fraction)
        )
        scaled: int = end.remainder * 10 ** max(self._scale - end.digits, 0)
        return reaches_low and end.versus_high <= 0 and scaled % self._modulus == 0


def _split(value: Decimal) -> tuple[str, str]:
    whole, _, fraction = format(value.copy_abs(), "f").partition(".")
    return whole, fraction.rstrip("0")


def _sign(difference: int) -> int:
    return (difference > 0) - (difference < 0)
