"""The bodies and answers of the routes that trainers call, as SGLang and vLLM shape them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from trunkline.protocol.rollouts import PauseMode, SharedTensor

MAX_TENSORS = 200_000  # in one call
Name = Annotated[str, Meta(min_length=1, max_length=1024)]
Names = Annotated[list[Name], Meta(max_length=MAX_TENSORS)]
Shape = Annotated[tuple[Annotated[int, Meta(ge=0, le=2**40)], ...], Meta(max_length=8)]
Version = Annotated[str, Meta(max_length=256)] | Annotated[int, Meta(ge=0)]
DEFAULT_GROUP = "weight_update_group"


class UpdateOptions(Struct, kw_only=True):
    weight_version: Version | None = None
    abort_all_requests: bool | None = None


class FromDisk(UpdateOptions):
    model_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_format: Literal["auto", "safetensors"] | None = None
    keep_pause: bool | None = None


class FromDistributed(UpdateOptions):
    names: Names
    dtypes: list[str]
    shapes: list[Shape]
    group_name: Name | None = None
    load_format: Literal["flattened_bucket"] | None = None


class GroupName(Struct, kw_only=True):
    group_name: Name | None = None


class InitGroup(GroupName):
    master_address: Name
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, Meta(ge=1, le=65535)]
    world_size: Annotated[int, Meta(ge=2, le=65535)]
    backend: Literal["nccl", "gloo"] | None = None


class InitTransfer(Struct):
    init_info: dict[str, Any]  # an `InitGroup`, or nothing for CUDA IPC


class UpdateInfo(GroupName):
    names: Names
    dtype_names: list[str]
    shapes: list[Shape]
    ipc_handles: list[dict[str, SharedTensor]] | None = None


class UpdateWeights(Struct):
    update_info: UpdateInfo


class FinishUpdate(Struct):
    weight_version: Version | None = None


class NewVersion(Struct):
    new_version: Version


class PauseBody(Struct):
    mode: Literal["abort", "wait", "keep", "retract", "in_place"] | None = None


class PauseQuery(Struct):
    mode: PauseMode = "abort"
    wait_for_inflight_requests: bool = False


class SleepQuery(Struct):
    level: Literal[0, 1, 2] = 1
    mode: PauseMode = "abort"


class Tags(Struct):
    tags: list[Literal["weights", "kv_cache", "cuda_graph", "scheduling"]] | None = None


class Changed(Struct):
    success: bool
    message: str
    status: str  # ok, paused, updating or asleep
    weight_version: str
    left_out: dict[str, str]  # why a worker lacks the new weights, by its URL


class Standing(Struct):
    is_paused: bool
    is_sleeping: bool
    weight_version: str


class WorldSize(Struct):
    world_size: int
