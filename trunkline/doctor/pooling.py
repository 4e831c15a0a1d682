"""Whether a model that embeds, reranks or classifies can be served, and whether it fits."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from trunkline.doctor.finding import GIB, Finding
from trunkline.doctor.fit import Device
from trunkline.doctor.model import META, LastRank, is_bare, list_tensors, quant_kernels
from trunkline.shared.checkpoint import locate
from trunkline.shared.child import StartupError
from trunkline.shared.pooling import read_pooling
from trunkline.shared.settings import Settings
from trunkline.shared.tensor_index import SINGLE_FILE, index_tensors
from trunkline.supervision.overrides import read_config
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.pooling.loader import DeclaredModel, EncoderModel, PoolingModel, Target
from trunkline.workers.sizing import Memory, size_worker
from trunkline.workers.weights.checkpoint import Listing
from trunkline.workers.weights.dummy import RandomTensors


@dataclass(frozen=True)
class ListedPooling:
    """A checkpoint's configs, and the names, types and shapes of its tensors."""

    declared: DeclaredModel
    settings: Settings
    folder: Path
    bare: bool

    @classmethod
    def read(cls, settings: Settings) -> "ListedPooling | None":
        """None if the model generates. Raises StartupError."""
        model, files = settings.model, settings.checkpoint
        folder = locate(model.model_path, model.revision, weights=False, cache=files.download_dir)
        written = read_config(folder, files.json_model_override_args)
        if (pooling := read_pooling(folder, settings, written)) is None:
            return None
        bare = is_bare(model, folder)
        names = None if bare else cache(partial(list_tensors, model.model_path, folder))
        try:
            declared = DeclaredModel.parse(pooling, written, folder, names, model)
        except ValueError as error:
            raise StartupError(f"{model.model_path} cannot be served: {error}") from None
        return cls(declared, settings, folder, bare)

    def allocate(self, capability: tuple[int, int] | None, *, headers: bool = True) -> PoolingModel:
        model, kernels = self.settings.model, PlainKernels()
        if capability:
            kernels.quant = quant_kernels(kernels, capability)
        local = Path(model.model_path).expanduser().is_dir()

        def opener(path: str) -> AbstractContextManager[Listing]:
            unfetched = path and not local and not (self.folder / path / SINGLE_FILE).is_file()
            if self.bare or model.dummy or unfetched or not headers:
                return nullcontext(RandomTensors(META))
            if path:
                return nullcontext(Listing(index_tensors(self.folder / path)))
            return nullcontext(Listing(list_tensors(model.model_path, self.folder)))

        target = Target(META, kernels, LastRank(model.tp_size), capability is not None)
        label_ids = [0] * len(self.declared.pooling.label_tokens)
        return self.declared.build(model, opener, target, label_ids)


def check_pooling(listed: ListedPooling, device: Device | None) -> Iterator[Finding]:
    """Raises StartupError as a worker would."""
    pooling, settings = listed.declared.pooling, listed.settings
    network, _, size, weights = listed.allocate(device.capability if device else None)
    yield Finding("ok", "architecture", pooling.architecture)
    fact = f"{pooling}, {size:,} numbers from up to {network.context_length:,} tokens"
    yield Finding("ok", "task", f"{fact}, at {', '.join(pooling.routes)}")
    if device is None:
        return
    free, gpu = device.free - device.sharers * weights, device.capability is not None
    fact = f"weights take {weights / GIB:,.1f} GiB of the {device.free / GIB:,.1f} GiB free"
    longest = network.context_length if free > 0 else 0
    if longest and not isinstance(network, EncoderModel):
        memory = Memory(gpu, device.total, free, weights, device.sharers)
        sizes = size_worker(settings, network, None, memory, LastRank(settings.model.tp_size))
        longest = sizes.limits.context_length
        fact += f", leaving a KV cache of about {sizes.tokens:,} tokens"
    if longest == network.context_length:
        yield Finding("ok", "memory", fact)
    elif longest and not settings.model.context_length:
        yield Finding("warning", "memory", f"{fact}; texts are limited to {longest:,}")
    else:
        yield Finding("FAILED", "memory", fact, "Free some memory, or lower --context-length.")
