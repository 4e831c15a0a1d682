from hypothesis import given
from hypothesis import strategies as st

from gateway.output.stops import Stops
from tests.harness.texts import seeded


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
    finder, said = Stops(tuple(stops), include=include), ""
    for piece in pieces:
        said += finder.feed(piece)
        if finder.matched:
            break
    said += finder.release()
    assert (said, finder.matched) == by_definition("".join(pieces), stops, include)


def test_only_what_may_become_a_stop_is_held_back():
    finder = Stops(("END",))
    assert [finder.feed(piece) for piece in ("an E", "N", "E", "x")] == ["an ", "", "EN", "Ex"]
