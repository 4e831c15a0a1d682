"""What surrounds a graph's capture, which needs no GPU."""

import gc
from types import SimpleNamespace

import pytest

from trunkline.workers.runner.graphs import _capturing


@pytest.mark.parametrize("failing", ["begin", "pass", "end"])
def test_the_collector_is_off_for_a_whole_capture_and_then_on_whatever_fails(failing):
    collecting = {}

    def reach(point):
        collecting[point] = gc.isenabled()
        if point == failing:
            raise RuntimeError(point)

    graph = SimpleNamespace(
        capture_begin=lambda *_, **__: reach("begin"), capture_end=lambda: reach("end")
    )
    with pytest.raises(RuntimeError, match=failing), _capturing(graph, None):
        reach("pass")
    points = ["begin"] if failing == "begin" else ["begin", "pass", "end"]
    assert collecting == dict.fromkeys(points, False)
    assert gc.isenabled()
