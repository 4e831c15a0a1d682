"""The step loop's view of grammars."""

import numpy as np
from numpy.typing import NDArray

from protocol.wire import Job
from shared.settings.structure import StructureSettings

Ints = NDArray[np.integer]


class Grammars:
    def __init__(
        self,
        model_folder: str,
        vocab_size: int,
        settings: StructureSettings,
        rows: int,
        threads: int,
    ) -> None:
        self._refused: list[tuple[int, str | None]] = []

    @property
    def pending(self) -> bool:
        return bool(self._refused)

    def request(self, key: int, job: Job) -> None:
        self._refused.append((key, "grammars are not available yet"))

    def poll(self) -> list[tuple[int, str | None]]:
        refused, self._refused = self._refused, []
        return refused

    def drop(self, key: int) -> None: ...

    def bind(self, key: int, row: int) -> None: ...

    def advance(self, rows: Ints, tokens: Ints) -> list[int]:
        return []

    def fill(self, rows: Ints, out: NDArray[np.int32]) -> None: ...

    def close(self) -> None: ...
