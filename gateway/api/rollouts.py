"""The admin routes that update weights, pause and sleep, under SGLang's paths and vLLM's."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeVar
from urllib.parse import parse_qs

import msgspec
from starlette.routing import Route

from trunkline.gateway.api.base.body import convert
from trunkline.gateway.api.base.errors import openai_error
from trunkline.gateway.api.base.exchange import Exchange, route
from trunkline.gateway.errors import ApiError
from trunkline.gateway.pool.pool import Pool
from trunkline.gateway.pool.rollouts import Rollouts
from trunkline.protocol import trainers
from trunkline.protocol.rollouts import (
    MEMORIES,
    Broadcast,
    Folder,
    Join,
    Memory,
    PauseMode,
    Shared,
    TensorInfo,
)
from trunkline.protocol.trainers import DEFAULT_GROUP

T = TypeVar("T")
Change = Coroutine[None, None, dict[str, str] | None]

_DTYPES = {
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "int8": "I8",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
}
_NO_PICKLE = (
    "is pickled, and this server never reads a pickle. Send CUDA IPC handles as JSON in "
    "`ipc_handles` of /update_weights, broadcast the tensors, or use /update_weights_from_disk; "
    "docs/rollouts.md shows how."
)

log = logging.getLogger(__name__)


class TrainerRoutes:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._rollouts = Rollouts(pool)
        self._changes: set[asyncio.Task[dict[str, str] | None]] = set()

    def routes(self) -> list[Route]:
        changes: dict[str, Callable[[Exchange], Change]] = {
            "/update_weights_from_disk": self._from_disk,
            "/init_weights_update_group": self._init_group,
            "/update_weights_from_distributed": self._from_distributed,
            "/destroy_weights_update_group": self._destroy_group,
            "/update_weights_from_tensor": _pickled,
            "/update_weights_from_ipc": _pickled,
            "/init_weight_transfer_engine": self._init_transfer,
            "/start_weight_update": lambda _: self._rollouts.start_update(),
            "/update_weights": self._update_weights,
            "/finish_weight_update": self._finish_update,
            "/update_weight_version": self._name_version,
            "/pause_generation": self._pause_generation,
            "/continue_generation": lambda _: self._rollouts.resume(),
            "/pause": self._pause,
            "/resume": lambda _: self._rollouts.resume(),
            "/release_memory_occupation": self._release,
            "/resume_memory_occupation": self._restore,
            "/sleep": self._sleep,
            "/wake_up": self._wake_up,
        }
        reads = ("/is_paused", "/is_sleeping", "/weight_info", "/get_weight_version")
        return [
            *(route(path, self._changing(f), shape=_error_body) for path, f in changes.items()),
            *(route(path, self._standing, ["GET"]) for path in reads),
            route("/get_world_size", self._world_size, ["GET"]),
        ]

    def _changing(
        self, change: Callable[[Exchange], Change]
    ) -> Callable[[Exchange], Awaitable[None]]:
        async def handle(exchange: Exchange) -> None:
            self._changes.add(task := asyncio.create_task(change(exchange)))
            task.add_done_callback(partial(self._ended, exchange.scope["path"]))
            left_out = await asyncio.shield(task) or {}  # it goes on if the trainer leaves
            message = f"Done, but for {', '.join(left_out)}." if left_out else "Done."
            changed = trainers.Changed(True, message, self._status, self._pool.version, left_out)
            await exchange.reply(msgspec.to_builtins(changed))

        return handle

    def _ended(self, path: str, task: asyncio.Task[dict[str, str] | None]) -> None:
        """The log may be the only one left to tell."""
        self._changes.discard(task)
        if task.cancelled():
            return
        if error := task.exception():
            cause = error.message if isinstance(error, ApiError) else error
            log.warning("%s failed: %r", path, cause)
        else:
            log.info("%s: %s, with weights %r", path, self._status, self._pool.version)

    @property
    def _status(self) -> str:
        return self._pool.state.halted or "ok"

    async def _standing(self, exchange: Exchange) -> None:
        state = self._pool.state
        standing = trainers.Standing(bool(state.halted), bool(state.asleep), self._pool.version)
        await exchange.reply(msgspec.to_builtins(standing))

    async def _world_size(self, exchange: Exchange) -> None:
        await exchange.reply({"world_size": await self._rollouts.count_ranks()})

    async def _from_disk(self, exchange: Exchange) -> dict[str, str]:
        body = await _read(exchange, trainers.FromDisk)
        origin, pause = Folder(body.model_path), bool(body.keep_pause)
        version = _version(body.weight_version)
        return await self._rollouts.update(origin, version, _mode(body), pause=pause)

    async def _init_group(self, exchange: Exchange) -> None:
        await self._join(await _read(exchange, trainers.InitGroup))

    async def _from_distributed(self, exchange: Exchange) -> dict[str, str]:
        body = await _read(exchange, trainers.FromDistributed)
        tensors = _tensors(body.names, body.dtypes, body.shapes)
        origin = Broadcast(tensors, body.group_name or DEFAULT_GROUP, bool(body.load_format))
        return await self._rollouts.update(origin, _version(body.weight_version), _mode(body))

    async def _destroy_group(self, exchange: Exchange) -> None:
        body = await _read(exchange, trainers.GroupName)
        await self._rollouts.leave(body.group_name or DEFAULT_GROUP)

    async def _init_transfer(self, exchange: Exchange) -> None:
        info = (await _read(exchange, trainers.InitTransfer)).init_info
        _refuse_packed(info)
        if info.get("nccl_unique_id_b64") or (info.get("master_address") and "backend" not in info):
            raise ApiError(
                "vLLM's own NCCL group is not joined, since it is no torch.distributed group and "
                "meets through pickles. Make the group as docs/rollouts.md shows, and name its "
                "`backend` beside `master_address`.",
                param="init_info",
            )
        if info.get("master_address"):
            await self._join(convert(info, trainers.InitGroup, "init_info"))

    async def _update_weights(self, exchange: Exchange) -> dict[str, str]:
        fields = await exchange.json()
        if isinstance(raw := fields.get("update_info"), dict):
            _refuse_packed(raw)
            if raw.get("ipc_handles_pickled"):
                raise ApiError(f"`ipc_handles_pickled` {_NO_PICKLE}", param="update_info")
        info = convert(fields, trainers.UpdateWeights).update_info
        tensors = _tensors(info.names, info.dtype_names, info.shapes)
        origin: Broadcast | Shared = Broadcast(tensors, info.group_name or DEFAULT_GROUP)
        if info.ipc_handles is not None:
            if len(info.ipc_handles) != len(tensors):
                raise ApiError("`ipc_handles` needs an entry for each name.", param="update_info")
            origin = Shared(tensors, tuple(info.ipc_handles))
        return await self._rollouts.update(origin, None, "wait")

    async def _finish_update(self, exchange: Exchange) -> None:
        body = await _read(exchange, trainers.FinishUpdate)
        await self._rollouts.finish_update(_version(body.weight_version))

    async def _name_version(self, exchange: Exchange) -> None:
        body = await _read(exchange, trainers.NewVersion)
        await self._rollouts.name_version(str(body.new_version))

    async def _pause_generation(self, exchange: Exchange) -> None:
        mode = (await _read(exchange, trainers.PauseBody)).mode or "abort"
        await self._rollouts.pause(
            "abort" if mode == "abort" else "wait" if mode == "wait" else "keep"
        )

    async def _pause(self, exchange: Exchange) -> None:
        query = exchange.query(trainers.PauseQuery)
        await self._rollouts.pause("wait" if query.wait_for_inflight_requests else query.mode)

    async def _release(self, exchange: Exchange) -> None:
        await self._rollouts.sleep(_memories(await _read(exchange, trainers.Tags)), "wait")

    async def _restore(self, exchange: Exchange) -> None:
        await self._rollouts.wake(_memories(await _read(exchange, trainers.Tags)))

    async def _sleep(self, exchange: Exchange) -> None:
        query = exchange.query(trainers.SleepQuery)
        if query.level:
            await self._rollouts.sleep(MEMORIES, query.mode)
        else:
            await self._rollouts.pause(query.mode)

    async def _wake_up(self, exchange: Exchange) -> None:
        tags = convert(parse_qs(exchange.scope["query_string"].decode("latin-1")), trainers.Tags)
        await self._rollouts.wake(_memories(tags))
        if not tags.tags or "scheduling" in tags.tags:
            await self._rollouts.resume()

    async def _join(self, body: trainers.InitGroup) -> None:
        address = body.master_address, body.master_port
        name, backend = body.group_name or DEFAULT_GROUP, body.backend or "nccl"
        await self._rollouts.join(Join(name, *address, backend, body.rank_offset, body.world_size))


async def _pickled(_: Exchange) -> None:
    raise ApiError(f"What this route carries in SGLang {_NO_PICKLE}")


async def _read(exchange: Exchange, shape: type[T]) -> T:
    return convert(await exchange.json(), shape)


def _refuse_packed(info: dict[str, Any]) -> None:
    if info.get("packed"):
        raise ApiError('Packed transfers are not read; send "packed": false.', param="packed")


def _tensors(
    names: Sequence[str], dtypes: Sequence[str], shapes: Sequence[tuple[int, ...]]
) -> tuple[TensorInfo, ...]:
    if not 0 < len({*names}) == len(names) == len(dtypes) == len(shapes):
        raise ApiError("Send distinct `names`, and a type and a shape for each.", param="names")
    for dtype in dtypes:
        if dtype.removeprefix("torch.") not in _DTYPES:
            raise ApiError(f"The type {dtype[:100]!r} is none of {', '.join(_DTYPES)}.")
    stored = (_DTYPES[dtype.removeprefix("torch.")] for dtype in dtypes)
    return tuple(map(TensorInfo, names, stored, shapes))


def _version(version: str | int | None) -> str | None:
    return None if version is None else str(version)


def _mode(options: trainers.UpdateOptions) -> PauseMode:
    return "abort" if options.abort_all_requests else "wait"


def _memories(body: trainers.Tags) -> list[Memory]:
    return [memory for memory in MEMORIES if not body.tags or memory in body.tags]


def _error_body(error: ApiError) -> dict[str, Any]:
    return openai_error(error) | {"success": False, "message": error.message}
