from bisect import bisect_left

from hypothesis import given
from hypothesis import strategies as st

from tests.harness.texts import seeded
from trunkline.gateway.output import stops as module
from trunkline.gateway.output.stops import Stops, StopStrings


def by_definition(text, stops, include):
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(matches, key=len)
            return text[: end if include else end - len(stop)], stop
    return text, None


@seeded(500)
@given(
    st.lists(st.text("abc", max_size=4), max_size=8),
    st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
    st.booleans(),
)
def test_any_split_stops_at_the_same_place(pieces, stops, include):
    finder, said = Stops(StopStrings(tuple(stops)), include=include), ""
    for piece in pieces:
        said += finder.feed(piece)
        if finder.matched:
            break
    said += finder.release()
    assert (said, finder.matched) == by_definition("".join(pieces), stops, include)


def test_only_what_may_become_a_stop_is_held_back():
    finder = Stops(StopStrings(("END",)))
    assert [finder.feed(piece) for piece in ("an E", "N", "E", "x")] == ["an ", "", "EN", "Ex"]


def test_work_grows_with_neither_the_stops_nor_the_choices(monkeypatch):
    searches = []
    monkeypatch.setattr(module, "bisect_left", lambda *a: searches.append(1) or bisect_left(*a))
    stops = tuple("-" * (1000 - k) + "x" + "-" * (23 + k) for k in range(64))
    strings = StopStrings(stops)
    for _ in range(32):
        finder = Stops(strings)
        said = "".join(finder.feed("-" * 64) for _ in range(100))
        assert (len(said), finder.release()) == (5400, "-" * 1000)
    assert len(searches) <= 1002


def test_the_automaton_stays_small(monkeypatch):
    monkeypatch.setattr(module, "_MAX_TRANSITIONS", 100)
    strings, text = StopStrings(("ab",)), "".join(f"a{chr(code)}" for code in range(200, 900))
    finder = Stops(strings)
    assert (finder.feed(text + "abc"), finder.matched) == (text, "ab")
    assert len(strings.transitions) <= 100
