"""Whether one rank's pages mean the same to another, be they in a file or on a socket."""

import hashlib
from itertools import groupby
from pathlib import Path

import msgspec
import torch

from trunkline.shared.checkpoint import image_processor_config, weights_fingerprint
from trunkline.shared.draft_folder import draft_folder
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.version import release
from trunkline.workers.device.traits import traits_of
from trunkline.workers.kv_cache.cache import KVCache

# What a tower reads of its processor's config. The rest shapes the pixels, which the salt covers.
_NORMALIZATION = "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"


class CacheIdentity(msgspec.Struct, frozen=True):
    """All that a page's bytes depend on, beside its tokens and its salt."""

    # The checkpoint's fingerprint, then any setting that rounds its weights or its cache. Later
    # updates of the weights are in the salt.
    model: str
    ranks: int
    rank: int
    layout: str
    context_length: int | None = None  # as the flag gives it; some kinds of RoPE depend on it
    # A peer of the first release names neither.
    dtype: str | None = None  # of the computation, which an 8-bit cache's layout does not show
    draft: str | None = None  # the fingerprint of a draft model or a head; empty without one
    stages: int = 1  # which divide the `ranks`

    def difference(self, other: "CacheIdentity") -> tuple[str, object, object] | None:
        """What makes the two incompatible, with this one's value and the other's."""
        for what, own, theirs in (
            ("model's fingerprint", self.model, other.model),
            ("--pp-size", self.stages, other.stages),
            ("--tp-size", self.ranks // self.stages, other.ranks // other.stages),
            ("rank", self.rank, other.rank),
            ("layout of a page", self.layout, other.layout),
            ("--context-length", self.context_length or "unset", other.context_length or "unset"),
            ("--dtype", self.dtype, other.dtype),
            ("draft model's fingerprint", self.draft, other.draft),
        ):
            if own != theirs:
                return what, own, theirs
        return None

    @property
    def arithmetic(self) -> str:
        """Equal for workers that give the same bits, once they have the same weights."""
        roundings = self.model.partition("+")[2]
        context = self.context_length or "unset"
        return f"{roundings}, {self.dtype}, {self.ranks} ranks, --context-length {context}"

    def digest(self) -> bytes:
        """Equal for two ranks of this release just when they have no `difference`."""
        fields = self.model, self.layout, self.dtype, self.context_length or 0
        stages = f" in {self.stages} stages" if self.stages > 1 else ""
        lines = *fields, f"{self.rank}/{self.ranks}{stages}", self.draft
        return hashlib.sha256("\n".join(map(str, lines)).encode()).digest()


def identify(
    launch: WorkerLaunch, cache: KVCache, dtype: torch.dtype, *, native: bool = True
) -> CacheIdentity:
    settings = launch.settings
    dummy, method = settings.model.dummy, settings.model.quantization
    model = [weights_fingerprint(launch.model_folder, dummy=dummy) + _describe_pixels(launch)]
    if method and (method == "fp8" or dummy):  # other values only name a real checkpoint's own
        model.append(method)
    if settings.engine.cache_type != "auto":
        model.append(f"kv-{settings.engine.cache_type}")
    if not native:  # a family of ours may keep a head's values in another order
        model.append("transformers")
    if settings.model.enable_deterministic_inference:
        model.append(f"deterministic on {_describe_arithmetic(launch)}")
    folder = draft_folder(settings, weights=True)
    draft = weights_fingerprint(folder, dummy=dummy) if folder else ""
    return CacheIdentity(
        model="+".join(model),
        ranks=settings.model.ranks,
        rank=launch.rank,
        layout=_describe_layers(cache) + _describe_groups(cache) + _describe_states(cache),
        context_length=settings.model.context_length,
        dtype=str(dtype).removeprefix("torch."),
        draft=draft,
        stages=settings.model.pp_size,
    )


def _describe_arithmetic(launch: WorkerLaunch) -> str:
    """What else decides the last bits."""
    device = traits_of(torch.device(launch.device))
    name = device.name
    if not device.asynchronous:
        name += f" ({torch.backends.cpu.get_cpu_capability()}, --cpu-threads {launch.threads})"
    return f"{name} with torch {torch.__version__} and Trunkline {release()}"


def _describe_pixels(launch: WorkerLaunch) -> str:
    """Also with the tower off, so that such a worker shares its text with one that sees."""
    try:
        config = image_processor_config(Path(launch.model_folder))
    except ValueError:  # then it has no tower
        return ""
    given = [(name, config[name]) for name in _NORMALIZATION if config.get(name) is not None]
    return f"+pixels-{hashlib.sha256(repr(given).encode()).hexdigest()[:16]}" if given else ""


def _describe_layers(cache: KVCache) -> str:
    """As in `cuda torch.bfloat16[36, 2, 8, 16, 128]`: runs of layers, and their pages' shapes."""
    shapes = (
        (layer.network, layer.dtype, cache.operators.page_shape(layer.spec))
        for layer in cache.layout.layers
    )
    runs = (f"{dtype}{[len([*run]), *shape]}" for (_, dtype, shape), run in groupby(shapes))
    return " ".join([cache.operators.kind, *runs])


def _describe_groups(cache: KVCache) -> str:
    layout = cache.layout
    if len(layout.windows) == 1:
        return ""
    places = repr([(place.group, layout.page_offset(place)) for place in layout.places])
    return f" in {len(layout.windows)} groups ({hashlib.sha256(places.encode()).hexdigest()[:16]})"


def _describe_states(cache: KVCache) -> str:
    fields = [(*field,) for _, layout in cache.layout.states for field in vars(layout).values()]
    digest = hashlib.sha256(repr(fields).encode()).hexdigest()[:16]
    return f" and {len(cache.layout.states)} states ({digest})" if fields else ""
