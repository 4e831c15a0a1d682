"""Which weights may carry an answer on, and what it then says of them."""

from trunkline.gateway.pool.request_state import RequestState
from trunkline.gateway.pool.routing import Route
from trunkline.protocol.rollouts import PoolState, WorkerState
from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Job, WorkerInfo


def worker(fingerprint, updates=0, sample="sample"):
    state = WorkerState(PoolState(updates=updates), fingerprint, f"v{updates}", 1)
    return WorkerInfo("words", sample, 100, 64, 16, 8, 4, rollout=state)


def begun_on(info):
    request = RequestState(Job(bytes(4), 1, Sampling(9, seed=0)), None, Route())
    request.runs_on(info)
    request.generated.append(1)
    return request


def test_an_answer_moves_only_to_its_own_weights_or_a_later_update():
    workers = [worker("a"), worker("b"), worker("a", sample="fp8"), worker("c", 1), worker("d", 2)]
    fitting = [[at for at, to in enumerate(workers) if begun_on(on).fits(to)] for on in workers]
    assert fitting == [[0, 3, 4], [1, 3, 4], [2, 3, 4], [3, 4], [4]]


def test_a_response_that_the_first_release_stored_goes_on_by_its_fingerprint():
    request = begun_on(WorkerInfo("words", "sample", 100, 64, 16, 8, 4))
    assert request.fits(worker("a")) and not request.fits(worker("a", sample="other"))


def test_a_version_that_wrote_nothing_is_not_named():
    request = begun_on(worker("a"))
    for updates in (1, 2, 2):
        request.runs_on(worker("b", updates))
    assert request.versions == [(0, "v0"), (1, "v2")]
