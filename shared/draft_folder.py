"""The local folder of the model or the head that drafts."""

from collections.abc import Iterator
from contextlib import contextmanager

from trunkline.shared.checkpoint import Judge, locate, resolve
from trunkline.shared.child import StartupError
from trunkline.shared.settings import Settings
from trunkline.shared.tensor_index import index_tensors

_CONVERT = (
    'python -c "import torch, safetensors.torch as s; '
    "s.save_file(torch.load('pytorch_model.bin', 'cpu'), 'model.safetensors')\""
)


def draft_folder(settings: Settings, *, weights: bool, judge: Judge | None = None) -> str | None:
    """None if no other checkpoint drafts. A head needs no tokenizer."""
    if not (name := settings.speculation.speculative_draft_model_path):
        return None
    cache, weights = settings.checkpoint.download_dir, weights and not settings.model.dummy
    if not settings.speculation.has_head:
        return resolve(name, None, weights=weights, cache=cache, judge=judge)
    folder = locate(name, None, weights=weights, cache=cache, judge=judge)
    if weights and not any(folder.glob("*.safetensors")):
        raise StartupError(
            f"{name} has no safetensors file, and a pickled one is never read. Choose a head that "
            f"is published as safetensors, or if you trust this one, run in a copy: {_CONVERT}"
        )
    if weights:
        index_tensors(folder)
    return str(folder)


@contextmanager
def of_draft() -> Iterator[None]:
    """Says of any StartupError which checkpoint it is about."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"--speculative-draft-model-path: {error}") from error
