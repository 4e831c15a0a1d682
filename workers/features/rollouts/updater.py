"""Writes new weights into one rank's parameters, and knows which of them it cannot vouch for."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from trunkline.protocol.rollouts import Broadcast, Folder, Join, Origin, Shared, TensorInfo
from trunkline.shared.checkpoint import weights_fingerprint
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.tensor_index import index_tensors
from trunkline.workers.device.sharing import open_shared, own_handle
from trunkline.workers.device.streams import launched
from trunkline.workers.features.rollouts.config_check import ConfigCheck
from trunkline.workers.models.family import Family
from trunkline.workers.models.loader import ModelConfig
from trunkline.workers.parallel.group import Group
from trunkline.workers.parallel.trainer import TrainerGroup
from trunkline.workers.weights.checkpoint import (
    DTYPES,
    FLOATS,
    Listing,
    open_checkpoint,
    text_name,
)
from trunkline.workers.weights.parameters import Parameters
from trunkline.workers.weights.received import Received, byte_size, listed
from trunkline.workers.weights.source import Source

# So much is received before any of it is written. A trainer that dies within it costs nothing.
BATCH_BYTES = 512 << 20


class Updater:
    """Every call may block. A failure is a ValueError, StartupError, RuntimeError or OSError."""

    def __init__(
        self, launch: WorkerLaunch, config: ModelConfig, parameters: Parameters, group: Group
    ) -> None:
        folder, self._settings = Path(launch.model_folder), launch.settings.model
        self.lacking: set[str] = set()  # parts that may differ from the pool's weights
        self.written: set[str] = set()  # by the last `write`, even if it failed
        self._parameters = parameters
        self._group = group
        self._spans = bool(launch.host)
        self._device = torch.device(launch.device)
        self._config = config
        overrides = launch.settings.checkpoint.json_model_override_args
        self._config_check = ConfigCheck(folder, overrides or ())
        self._trainers: dict[str, TrainerGroup] = {}
        self._first = Listing({} if self._settings.dummy else index_tensors(folder))
        self._companions = self._find_companions()
        self._waiting: dict[str, tuple[TensorInfo, Tensor]] = {}  # for their companions

    def join(self, join: Join) -> None:
        self.leave(join.group)
        self._trainers[join.group] = TrainerGroup(
            join, self._group, self._device, spans=self._spans
        )

    def leave(self, name: str) -> None:
        if trainer := self._trainers.pop(name, None):
            trainer.close()

    def distrust(self) -> None:
        """It has missed an update, which may have changed any part."""
        self.lacking = self._parameters.names() - self._parameters.optional
        self._waiting.clear()

    def check(self, origin: Origin) -> str:
        """Returns a folder's fingerprint."""
        if isinstance(origin, Folder):
            return self._check_folder(Path(origin.path))
        if isinstance(origin, Shared):
            for handles in origin.handles:
                own_handle(handles, self._device)
        elif origin.group not in self._trainers:
            raise ValueError(
                f"It is in no group named {origin.group!r}, as after a restart or a failed update; "
                "make the group again"
            )
        sent, alone = Listing(listed(origin.tensors)), []
        for info in origin.tensors:
            if (name := text_name(info.name)) not in self._companions:
                alone.append(info)
                continue
            first = self._first.tensors[name]
            sent.check(name, FLOATS if first.dtype in FLOATS else [first.dtype], first.shape)
        source = self._config.source(Listing(listed(alone)), self._settings)
        self._parameters.check(source, source.stored.tensors)
        return ""

    def unknown(self, origin: Origin) -> tuple[str, ...]:
        """The names that no update could write."""
        if isinstance(origin, Folder):
            return ()
        source = Source(self._first, self._config.stored_as, converts=False)
        parts = self._parameters.names()
        names = {info.name: text_name(info.name) for info in origin.tensors}
        return tuple(
            sent
            for sent, name in names.items()
            if name not in self._first.tensors and not source.part_name(name, parts)
        )

    def write(self, origin: Origin, fingerprint: str) -> None:
        self.written = set()
        try:
            if isinstance(origin, Folder):
                self._write_folder(Path(origin.path), fingerprint)
            else:
                for batch in self._batches(origin):
                    self._write_batch(batch)
        except BaseException:
            self.lacking |= self.written - self._parameters.optional
            if isinstance(origin, Broadcast):  # at once: other ranks may be waiting on this one
                self.leave(origin.group)
            raise
        self.lacking -= self.written

    @property
    def incomplete(self) -> set[str]:
        """The parts that it lacks, and the tensors that others wait for."""
        awaited = {each for name in self._waiting for each in self._companions[name]}
        return self.lacking | (awaited - self._waiting.keys())

    def _check_folder(self, folder: Path) -> str:
        self._config_check.check(folder)
        with open_checkpoint(folder, self._device) as stored:
            self._parameters.check(self._config.source(stored, self._settings))
        return weights_fingerprint(str(folder))

    def _write_folder(self, folder: Path, fingerprint: str) -> None:
        changed = ValueError(f"{folder} no longer holds the weights that it had")
        if weights_fingerprint(str(folder)) != fingerprint:
            raise changed
        with open_checkpoint(folder, self._device) as stored:
            self.written = self._parameters.names()
            self._waiting.clear()
            self._parameters.fill(self._config.source(stored, self._settings))
        launched(self._device).wait()
        if weights_fingerprint(str(folder)) != fingerprint:
            raise changed

    def _batches(self, origin: Broadcast | Shared) -> Iterator[dict[TensorInfo, Tensor]]:
        batch: dict[TensorInfo, Tensor] = {}
        size = 0
        for info, tensor in zip(origin.tensors, self._receive(origin), strict=True):
            batch[info], size = tensor, size + tensor.nbytes
            if size >= BATCH_BYTES:
                yield batch
                batch.clear()
                size = 0
        yield batch

    def _receive(self, origin: Broadcast | Shared) -> Iterator[Tensor]:
        if isinstance(origin, Shared):
            for info, handles in zip(origin.tensors, origin.handles, strict=True):
                shared = own_handle(handles, self._device)
                yield open_shared(shared, DTYPES[info.dtype], info.shape, self._device)
            return
        trainer, sizes = self._trainers[origin.group], [*map(byte_size, origin.tensors)]
        try:
            if origin.flattened:
                pieces = trainer.receive(torch.uint8, (sum(sizes),)).split_with_sizes(sizes)
                for info, piece in zip(origin.tensors, pieces, strict=True):
                    yield piece.clone().view(DTYPES[info.dtype])  # which aligns it
            else:
                for info in origin.tensors:
                    yield trainer.receive(DTYPES[info.dtype], info.shape)
        except RuntimeError as error:
            raise RuntimeError(f"The trainer's broadcast failed: {error}") from error

    def _write_batch(self, batch: Mapping[TensorInfo, Tensor]) -> None:
        ready = {}
        for info, tensor in batch.items():
            if (name := text_name(info.name)) not in self._companions:
                ready[info] = tensor
                continue
            self._waiting[name] = info, tensor
            if all(each in self._waiting for each in self._companions[name]):
                ready.update(map(self._waiting.pop, self._companions[name]))
        for name, (info, tensor) in self._waiting.items():
            if tensor is batch.get(info):  # it may be the trainer's, and only for this call
                self._waiting[name] = info, tensor.clone()
        source = self._config.source(Received(ready, self._device), self._settings)
        self.written |= self._parameters.check(source, source.stored.tensors)
        self._parameters.fill(source, source.stored.tensors)
        launched(self._device).wait()

    def _find_companions(self) -> dict[str, Sequence[str]]:
        """For each tensor that can only be written with others, all of them."""
        sets: dict[str, list[str]] = defaultdict(list)
        if self._config.stored_as:  # a matrix and its scales
            source = self._config.source(self._first, self._settings)
            known = self._parameters.names()
            for name in self._first.tensors:
                matrix = name.removesuffix(".bias") + ".weight"  # for a bias that it cannot have
                part = source.part_name(name, known) or source.part_name(matrix, known)
                sets[part or name].append(name)
        elif not isinstance(self._config.family, Family):  # transformers stacks a layer's experts
            for name in self._first.tensors:
                sets[name.partition(".experts.")[0]].append(name)
        return {name: names for names in sets.values() if len(names) > 1 for name in names}
