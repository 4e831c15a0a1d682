"""The multiples of a step between two bounds, as a terminal."""

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from trunkline.gateway.structure.grammar.chars import numerals
from trunkline.gateway.structure.grammar.patterns import NotRegular
from trunkline.gateway.structure.grammar.rules import Rules
from trunkline.gateway.structure.schema.model import Bound

# The digits are bounded so that a number always ends.
_WHOLE_DIGITS = 24
_PLACES = 24
_EXPONENT = 308  # a double holds 1e308 and 1e-308
_ANY_INTEGER = "/0|-?[1-9][0-9]{0,23}/"
_ANY_NUMBER = (
    r"/-?(0|[1-9][0-9]{0,23})(\.[0-9]{1,24})?([eE][+-]?([01]?[0-9]{1,2}|2[0-7][0-9]))?"
    r"|-?[1-9](\.[0-9]{1,24})?[eE]([+-]?(2[89][0-9]|30[0-7])|-308)|-?1(\.0)?[eE]\+?308/"
)
_EXACT_DIGITS = 15  # what a double holds
_MAX_REMAINDERS = 32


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


def number_terminal(numbers: Numbers, rules: Rules) -> str | None:
    """None if there is no such number. Raises `NotRegular` for a step that it cannot hold."""
    integral, lower, upper, step = numbers
    if not (lower or upper or step):
        return rules.terminal(_ANY_INTEGER if integral else _ANY_NUMBER)
    if step is not None and integral:
        step = Fraction(step.numerator)
    low = max((_inside(bound, 1, integral) for bound in lower), default=None)
    high = min((_inside(bound, -1, integral) for bound in upper), default=None)
    zero, signed = Fraction(0), []
    if high is None or high >= 0:
        signed.append(("", max(low or zero, zero), high))
    if low is None or low < 0:
        signed.append(('"-" ', max(-(high or zero), Fraction(integral)), low and -low))
    ways = []
    for sign, least, most in signed:
        if step is not None:
            digits = _multiples(least, most, step, integral, rules)
        else:
            plain = _plain(least, most, 0 if integral else _PLACES)
            digits = _either([*plain, *([] if integral else _scientific(least, most))], rules)
        ways += [sign + digits] if digits else []
    return rules.any_of(ways) if ways else None


def _either(patterns: list[str], rules: Rules) -> str | None:
    return rules.terminal(f"/{'|'.join(patterns)}/") if patterns else None


def _inside(bound: Bound, inward: int, integral: bool) -> Fraction:
    """The outermost decimal that obeys the bound, whether read exactly or as a double."""
    value = bound.value
    if integral:
        whole = math.ceil(value) if inward > 0 else math.floor(value)
        return Fraction(whole + inward * (bound.exclusive and whole == value))
    near = float(value)
    if (near == value and bound.exclusive) or (near < value if inward > 0 else near > value):
        near = math.nextafter(near, inward * math.inf)
    if math.isinf(near):  # beyond the largest double
        return Fraction(inward * 10**309)
    return Fraction(near) if abs(near) >= 2**53 else Fraction(repr(near))


def _plain(least: Fraction, most: Fraction | None, places: int) -> Iterator[str]:
    """Patterns for the magnitudes without an exponent."""
    unit = 10**places
    low = math.ceil(least * unit)
    shortest = len(str(low // unit))
    high = 10 ** max(_WHOLE_DIGITS, shortest + 1) * unit - 1
    high = high if most is None else min(high, math.floor(most * unit))
    fraction = rf"(\.[0-9]{{1,{places}}})?" if places else ""
    longest = len(str(high // unit))
    if longest > shortest + 1:
        yield f"[1-9][0-9]{{{shortest},{longest - 2}}}{fraction}"
    for width in sorted({shortest, longest}):
        first = max(low, 10 ** (width - 1) * unit if width > 1 else 0)
        for start, a, b, free in numerals(first, min(high, 10**width * unit - 1), width + places):
            if len(start) < width:
                yield f"{start}[{a}-{b}][0-9]{{{free - places}}}{fraction}"
                continue
            whole, decimals = start[:width], start[width:]
            yield rf"{whole}\.{decimals}[{a}-{b}][0-9]{{0,{free}}}"
            if a == 0:  # zeros at the end may be left out
                stem = decimals.rstrip("0")
                zeros = len(decimals) - len(stem)
                yield (
                    rf"{whole}\.{stem}0{{0,{zeros}}}"
                    if stem
                    else rf"{whole}(\.0{{1,{zeros + 1}}})?"
                )


def _scientific(least: Fraction, most: Fraction | None) -> Iterator[str]:
    """Patterns for the magnitudes with an exponent, and one digit before the point."""
    ten = Fraction(10)
    least = max(least, ten**-_EXPONENT)
    limit = ten**_EXPONENT
    most = limit if most is None else min(most, limit)
    if least > most:
        return
    low, high = _exponent(least), _exponent(most)
    for first, last in {(low, low): 0, (low + 1, high - 1): 0, (high, high): 0}:
        smallest = max(Fraction(1), least / ten**first)
        mantissas = "|".join(_plain(smallest, min(10 - ten**-_PLACES, most / ten**last), _PLACES))
        ranges = [(r"\+?", max(first, 0), last), ("-", max(-last, 1), -first)]
        exponents = "|".join(
            f"{sign}0?{digits}"
            for sign, a, b in ranges
            if a <= b
            for digits in _plain(Fraction(a), Fraction(b), 0)
        )
        if mantissas and exponents:
            yield f"({mantissas})[eE]({exponents})"


def _exponent(value: Fraction) -> int:
    guess = len(str(value.numerator)) - len(str(value.denominator))
    return guess - (Fraction(10) ** guess > value)


def _multiples(
    least: Fraction, most: Fraction | None, step: Fraction, integral: bool, rules: Rules
) -> str | None:
    scale = next(k for k in range(400) if (step * 10**k).denominator == 1)
    modulus, zeros = int(step * 10**scale), 0
    while modulus % 10 == 0:
        modulus, zeros = modulus // 10, zeros + 1
    width = max(_EXACT_DIGITS - scale - zeros, 1)
    if integral:
        width = max(width, _WHOLE_DIGITS - 4 - zeros)
    least = math.ceil(least / step) * step
    if most is not None and least > most:
        return None
    too_large = least >= 10 ** (width + zeros) or scale > _EXACT_DIGITS
    if too_large or modulus // math.gcd(modulus, 10) > _MAX_REMAINDERS:
        raise NotRegular("`multipleOf`")
    padding = "" if integral else r" /\.0{1,8}/?"

    def digits(options: range, carried: int, count: int, decimal: bool) -> str:
        """One more digit, and the rest. `carried` is the remainder so far, times ten."""
        groups: dict[str, str] = {}
        for digit in options:
            value = (carried + digit) % modulus
            ends = value * 10 ** (scale - count * decimal) % modulus == 0
            if then := rest(value * 10 % modulus, ends, count, decimal):
                groups[then] = groups.get(then, "") + str(digit)
        return " | ".join(f"/[{group}]/ {then}" for then, group in groups.items())

    @cache
    def rest(carried: int, ends: bool, count: int, decimal: bool) -> str:
        rules.work.spend(20)
        if decimal and count == scale:
            return rules.terminal("/0{0,8}/") if ends else ""
        ways = [f'"{"0" * zeros}"{padding * (not scale)}'] * ends
        if decimal or count < width:
            ways.append(digits(range(10), carried, count + 1, decimal))
        if scale and not decimal and (decimals := digits(range(10), carried, 1, True)):
            ways.append(f'"." ({decimals})')
        return rules.any_of(filter(None, ways)) if any(ways) else ""

    zero = f'"0" {rest(0, True, width, False)}' if scale else f'"0"{padding}'
    multiples = rules.any_of(filter(None, [zero, digits(range(1, 10), 0, 1, False)]))
    if least == 0 and most is None:
        return multiples
    within = _either(list(_plain(least, most, 0 if integral else scale + 8)), rules)
    return within and rules.terminal(f"{multiples} & {within}")
