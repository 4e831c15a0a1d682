"""Holds a request until its grammar is compiled, and gives that grammar the request's row."""

from collections.abc import Sequence

from trunkline.workers.features.interface import Feature, Released
from trunkline.workers.grammar.grammars import Grammars
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Step


class GrammarGate(Feature):
    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._compiling: dict[int, Request] = {}  # by key
        grammars.on_arrival = lambda: self.wake()

    def holds(self, request: Request) -> bool:
        if request.job.constraint is None:
            return False
        self._compiling[request.key] = request
        self._grammars.request(request.key, request.job)
        return True

    def poll(self) -> Sequence[Released]:
        if not self._compiling:
            return ()
        return [(self._compiling.pop(key), error) for key, error in self._grammars.poll()]

    def prepare(self, step: Step) -> None:
        for request in step.admitted:
            if request.job.constraint is not None:
                answered = len(request.tokens) - request.job.prompt_length
                self._grammars.bind(request.key, request.row, answered)

    def drop(self, request: Request) -> None:
        if request.job.constraint is not None:
            self._compiling.pop(request.key, None)
            self._grammars.drop(request.key)

    def close(self) -> None:
        self._grammars.close()
