"""The wire messages that change weights, pause and sleep. Fields are only ever added.

Workers hold the pool's state, so it needs no store. A gateway changes it while it has every
worker's lock, and passes the newest that it has seen to any worker that is behind.
"""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

Memory: TypeAlias = Literal["weights", "kv_cache"]
PauseMode: TypeAlias = Literal["abort", "wait", "keep"]
Size: TypeAlias = Annotated[int, Meta(ge=0, le=2**48)]
MEMORIES: tuple[Memory, ...] = ("weights", "kv_cache")


class PoolState(Struct, frozen=True, omit_defaults=True):
    """What every worker is to be like."""

    changes: int = 0  # of this state
    updates: int = 0  # of the weights
    fingerprint: str = ""  # of the last update; until then, each worker's checkpoint stands
    folder: str = ""  # where the weights are, if the last update came from one
    version: str = ""  # the trainer's name for them
    paused: bool = False
    updating: bool = False  # between the start and the finish of an update in several calls
    asleep: tuple[Memory, ...] = ()
    partial: bool = False  # a call has written tensors since the pool last served
    failure: str = ""  # of another call since then, which leaves those weights unfit to serve
    unsent: frozenset[str] = frozenset()  # tensors of failed calls, that no call has written since

    @property
    def age(self) -> tuple[int, int, str]:
        """The greater wins."""
        return self.updates, self.changes, self.fingerprint

    @property
    def halted(self) -> str:
        """Why requests wait, if they do."""
        if self.asleep:
            return "asleep"
        return "updating" if self.updating else "paused" if self.paused else ""


class WorkerState(Struct, frozen=True, omit_defaults=True):
    pool: PoolState  # the newest that it has been told
    fingerprint: str  # of all bytes of its weights, or of the update that last wrote them
    version: str  # what its answers say
    ranks: int
    problem: str = ""  # why it lacks the weights of `pool`
    holding: bool = False  # it starts no request until a change that is under way has ended


class SharedTensor(Struct, frozen=True):
    """A contiguous tensor in another process's GPU memory, as torch describes its storage."""

    handle: bytes
    size: Size
    offset: Size  # of the storage, in the allocation
    counter_handle: bytes
    counter_offset: Size
    event_handle: bytes
    event_sync: bool
    start: Size = 0  # of the tensor in the storage, in elements


class TensorInfo(Struct, frozen=True, array_like=True):
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


class Folder(Struct, frozen=True, tag=True):
    path: str


class Broadcast(Struct, frozen=True, tag=True):
    tensors: tuple[TensorInfo, ...]
    group: str
    flattened: bool = False  # one broadcast has the bytes of all


class Shared(Struct, frozen=True, tag=True):
    tensors: tuple[TensorInfo, ...]
    handles: tuple[dict[str, SharedTensor], ...]  # for each tensor, by the GPU's UUID


Origin: TypeAlias = Folder | Broadcast | Shared


class Lock(Struct, tag=True):
    """Done when no other gateway has the worker's lock. It is then this one's, until `Unlock`."""


class Unlock(Struct, tag=True):
    """Also ends a `Hold`. Done when the worker is like the pool's state, as far as it can be."""


class Hold(Struct, tag=True):
    """Start no request. Done when none runs."""

    mode: PauseMode


class Check(Struct, tag=True):
    """Fails if a `Write` would, as far as names and shapes show."""

    origin: Origin


class Write(Struct, tag=True):
    origin: Origin
    after: str  # the pool's fingerprint so far
    state: PoolState  # with the new one; it holds if the write succeeds


class CheckSleep(Struct, tag=True):
    """Fails unless it could now have just these asleep."""

    asleep: tuple[Memory, ...]


class Join(Struct, tag=True):
    """Join a trainer's torch.distributed group."""

    group: str
    host: str
    port: int
    backend: Literal["nccl", "gloo"]
    first_rank: int  # its rank 0's
    size: int


class Leave(Struct, tag=True):
    group: str


Action: TypeAlias = Lock | Unlock | Hold | Check | Write | CheckSleep | Join | Leave


class Order(Struct, tag=True):
    """Answered by one `Done`. All but `Lock` need the lock."""

    action: Action


class Done(Struct, tag=True, omit_defaults=True):
    error: str = ""
    fingerprint: str = ""  # of a checked folder
    unknown: tuple[str, ...] = ()  # of a failed check's tensors, those that the model lacks


class Follow(Struct, tag=True):
    """Become like this state, unless a newer one is known."""

    state: PoolState
