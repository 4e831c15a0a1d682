"""Tensor parallelism: rank 0 alone schedules, and the other ranks repeat its calls."""

import msgspec
import numpy as np
from torch import Tensor

from workers.parallel.group import Group
from workers.runner.interface import Runner
from workers.scheduler.plan import Ints, Plan

_Packed = tuple[tuple[int, ...], bytes]  # an array's shape and contents


def _pack(array: Ints) -> _Packed:
    return array.shape, array.tobytes()


def _unpack(packed: _Packed) -> Ints:
    return np.frombuffer(bytearray(packed[1]), np.int32).reshape(packed[0])


class LeadingRunner:
    def __init__(self, runner: Runner, group: Group) -> None:
        self._runner = runner
        self._group = group
        self.last_tokens = runner.last_tokens

    def forward(self, plan: Plan) -> None:
        self._group.send(msgspec.msgpack.encode(plan, enc_hook=_pack))
        self._group.broadcast(self.last_tokens)
        self._runner.forward(plan)

    def logits(self, tokens: Ints) -> Tensor:
        self._group.send(msgspec.msgpack.encode(_pack(tokens)))
        return self._runner.logits(tokens)

    def dismiss(self) -> None:
        self._group.send(msgspec.msgpack.encode(None))


def follow(runner: Runner, group: Group) -> None:
    """Run what rank 0 runs, until dismissed."""
    decoder = msgspec.msgpack.Decoder(dict[str, _Packed] | _Packed | None)
    while (call := decoder.decode(group.receive())) is not None:
        if isinstance(call, dict):
            group.broadcast(runner.last_tokens)
            runner.forward(Plan(**{name: _unpack(packed) for name, packed in call.items()}))
        else:
            runner.logits(_unpack(call))
