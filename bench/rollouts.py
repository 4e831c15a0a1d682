"""Times an update of the weights, and sleep and waking, and measures the memory that sleep frees.

On a GPU, this process is a trainer on the same card, which shares its tensors by CUDA IPC. With
`--device cpu` it broadcasts them over gloo. Other flags go to the server.
"""

import argparse
import base64
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch import Tensor

from bench import results
from bench.server import RESULTS, Server, ServerFailed, exit_on_sigterm, serve, trunkline
from examples.policy_gradient import Pool
from trunkline.bench.numbers import count
from trunkline.protocol.rollouts import SharedTensor
from trunkline.shared.checkpoint import resolve, weights_fingerprint
from trunkline.shared.tensor_index import weight_files

START_SECONDS = 600


def ipc_handle(tensor: Tensor) -> dict[str, dict[str, object]]:
    """One entry of `ipc_handles`."""
    names = SharedTensor.__struct_fields__[:-1]
    _, *values = tensor.untyped_storage()._share_cuda_()
    shared = {
        name: base64.b64encode(value).decode() if isinstance(value, bytes) else value
        for name, value in zip(names, values, strict=True)
    }
    uuid = str(torch.cuda.get_device_properties(tensor.device).uuid)
    return {uuid: shared | {"start": tensor.storage_offset()}}


def share(pool: Pool, tensors: Mapping[str, Tensor]) -> None:
    info = {
        "names": [*tensors],
        "dtype_names": [str(tensor.dtype) for tensor in tensors.values()],
        "shapes": [tensor.shape for tensor in tensors.values()],
        "ipc_handles": [*map(ipc_handle, tensors.values())],
    }
    pool.call("/update_weights", update_info=info)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return round(time.perf_counter() - began, 3)


def used_bytes(server: Server, gpu: bool) -> int:
    """Of a GPU, all that any process uses."""
    if gpu:
        free, total = torch.cuda.mem_get_info()
        return total - free
    return sum(rank.memory_info().rss for rank in server.process.descendants("trunkline::worker"))


def measure(server: Server, folder: Path, device: str, repeats: int, before: int) -> object:
    pool, gpu = Pool(f"http://127.0.0.1:{server.address.port}"), device == "cuda"
    sampling = {"max_new_tokens": 8, "temperature": 0}

    def answer() -> object:
        return pool.call("/generate", input_ids=[*range(20)], sampling_params=sampling)[
            "output_ids"
        ]

    def timed(work: Callable[[], object]) -> float:
        taken = seconds(work)
        if answer() != expected:
            raise ServerFailed("the same weights gave another answer")
        return taken

    expected, sleeps, wakes = answer(), [], []
    for _ in range(repeats):
        awake = used_bytes(server, gpu) - before
        sleeps.append(seconds(partial(pool.call, "/sleep")))
        asleep = used_bytes(server, gpu) - before
        wakes.append(timed(partial(pool.call, "/wake_up")))

    tensors: dict[str, Tensor] = {}
    for file in weight_files(folder):
        tensors |= load_file(folder / file, device)
    if not gpu:
        pool.join()
    send = partial(share, pool, tensors) if gpu else partial(pool.send, tensors, "bench")
    load = partial(pool.call, "/update_weights_from_disk", model_path=str(folder))
    return {
        "weights_gb": round(sum(tensor.nbytes for tensor in tensors.values()) / 1e9, 2),
        "update_s": statistics.median(timed(send) for _ in range(repeats)),
        "update_from_disk_s": statistics.median(timed(load) for _ in range(repeats)),
        "sleep_s": statistics.median(sleeps),
        "wake_s": statistics.median(wakes),
        "awake_gb": round(awake / 1e9, 2),
        "freed_share": round(1 - asleep / awake, 3),
    }


def fingerprint_seconds(folder: Path) -> dict[str, float]:
    """With the files in the page cache, as they are after loading."""
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, XDG_CACHE_HOME=cache):
        once = partial(weights_fingerprint, str(folder))
        return {"fingerprint_cold_s": seconds(once), "fingerprint_warm_s": seconds(once)}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.rollouts", description=__doc__)
    add = parser.add_argument
    add("model")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--repeats", type=count, default=3)
    add("--results", type=Path, help="a file to append to")
    args, flags = parser.parse_known_args()
    exit_on_sigterm()
    folder, before = Path(resolve(args.model, None, weights=True)), 0
    if args.device == "cuda":
        free, total = torch.cuda.mem_get_info()
        before, flags = total - free, ["--mem-fraction-static", "0.6", *flags]  # room to train
    recipe = trunkline("serve", str(folder), "--device", args.device, "--enable-sleep-mode", *flags)
    try:
        with serve(recipe, RESULTS / "rollouts.log", START_SECONDS) as server:
            results.append(args.results, measure(server, folder, args.device, args.repeats, before))
    except ServerFailed as error:
        print(error, file=sys.stderr)
        return 1
    results.append(args.results, fingerprint_seconds(folder))
    return 0


if __name__ == "__main__":
    sys.exit(main())
