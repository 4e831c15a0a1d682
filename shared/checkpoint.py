"""From a model's name to a local folder, and the fingerprints of what that folder holds."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from shared.child import StartupError
from shared.tensor_index import GPTQ_FILE, SINGLE_FILE, index_tensors, weight_files

_TOKENIZER_SOURCES = ("tokenizer.model", "vocab.json", "merges.txt", "*.tiktoken")
_SAMPLE_BYTES = 4096

# Run in a process of its own, because importing transformers loads torch.
_CONVERT_TOKENIZER = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=False)
tokenizer.backend_tokenizer.save(sys.argv[2])
"""


def resolve(
    model_path: str, revision: str | None, *, weights: bool, cache: str | None = None
) -> str:
    """A local folder with the configs, a `tokenizer.json` and, if asked for, the weights."""
    folder = locate(model_path, revision, weights=weights, cache=cache)
    if not (folder / "config.json").is_file():
        raise StartupError(
            f"{model_path} has no config.json; name a checkpoint in Hugging Face's format."
        )
    if weights:
        index_tensors(folder)  # a broken file is reported once, before any worker starts
    return str(with_tokenizer_json(folder))


def locate(name: str, revision: str | None, *, weights: bool, cache: str | None) -> Path:
    """The folder of that name, or else the download of that Hub repository."""
    folder = Path(name).expanduser()
    if not name or folder.is_file():
        raise StartupError(f"The model must be a folder or a Hub name, not {name!r}.")
    return folder.absolute() if folder.is_dir() else _download(name, revision, weights, cache)


def with_tokenizer_json(folder: Path) -> Path:
    return folder if (folder / "tokenizer.json").is_file() else _with_converted_tokenizer(folder)


def tokenizer_fingerprint(folder: str) -> str:
    return hashlib.sha256(Path(folder, "tokenizer.json").read_bytes()).hexdigest()[:32]


def weights_fingerprint(folder: str) -> str:
    """A hash of the config and a sample of every tensor, however the files are sharded.

    Training or merging an adapter changes a tensor throughout, so a sample tells checkpoints
    apart without reading gigabytes.
    """
    digest = hashlib.sha256(Path(folder, "config.json").read_bytes())
    for name, tensor in sorted(index_tensors(Path(folder)).items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        size = min(tensor.size, _SAMPLE_BYTES)
        with tensor.file.open("rb", buffering=0) as stream:
            # The end, since that is where an embedding keeps its added tokens.
            stream.seek(tensor.offset + tensor.size - size)
            digest.update(stream.read(size))
    return digest.hexdigest()[:32]


def _download(name: str, revision: str | None, weights: bool, cache: str | None) -> Path:
    folder = fetch(name, revision, cache, ["*.json", "*.jinja"], show_progress=False)
    # Named one by one: many repositories hold a second copy of the weights in another layout.
    wanted = weight_files(folder) if weights else []
    if not (folder / "tokenizer.json").is_file():
        wanted += _TOKENIZER_SOURCES
    commit = folder.name  # in case the branch has moved meanwhile
    if any(not (folder / file).is_file() for file in wanted):
        fetch(name, commit, cache, wanted, show_progress=True)
    if SINGLE_FILE in wanted and not (folder / SINGLE_FILE).is_file():
        fetch(name, commit, cache, [GPTQ_FILE], show_progress=True)
    return folder


def fetch(
    name: str, revision: str | None, cache: str | None, patterns: list[str], *, show_progress: bool
) -> Path:
    # Imported here to spare gateways and workers, which only take fingerprints.
    from huggingface_hub import errors, snapshot_download
    from tqdm import tqdm

    class Hidden(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*args, **options)

    progress: Any = None if show_progress else Hidden
    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                cache_dir=cache,
                allow_patterns=patterns,
                tqdm_class=progress,
            )
        )
    except errors.HFValidationError as error:
        raise StartupError(f"{name!r} is neither a folder nor a Hub name.") from error
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{name} is gated. Accept its licence on the Hub, and set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{name} has no revision {revision!r}; check --revision.") from error
    except errors.RepositoryNotFoundError as error:
        raise StartupError(
            f"{name!r} is not a folder, and the Hub shows no such model. Check the name; a "
            "private model needs HF_TOKEN."
        ) from error
    except Exception as error:  # the Hub client lets its HTTP library's own errors through
        raise StartupError(
            f"{name!r} is not a folder, and could not be downloaded: {error}"
        ) from error


def _with_converted_tokenizer(folder: Path) -> Path:
    """A cached folder of links to the checkpoint's files, which may be read-only."""
    if not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_SOURCES):
        raise StartupError(f"{folder} has no tokenizer; copy the model's tokenizer.json into it.")
    files = sorted(file for file in folder.iterdir() if file.is_file())
    state = repr([(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    converted = cache / "trunkline" / "converted-v1" / hashlib.sha256(state.encode()).hexdigest()
    if converted.is_dir():
        return converted

    try:
        converted.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=converted.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            _convert_tokenizer(folder, draft / "tokenizer.json")
            for file in files:
                (draft / file.name).symlink_to(file)
            draft.rename(converted)
    except OSError as error:
        if not converted.is_dir():  # else another launch got there first
            raise StartupError(
                f"The converted tokenizer cannot be stored ({error}); set XDG_CACHE_HOME to a "
                "writable folder."
            ) from error
    return converted


def _convert_tokenizer(folder: Path, target: Path) -> None:
    print(f"Converting the tokenizer of {folder}", file=sys.stderr)
    command = [sys.executable, "-P", "-c", _CONVERT_TOKENIZER, str(folder), str(target)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise StartupError(
            f"{folder} has no tokenizer.json, and transformers could not make one. A "
            f"SentencePiece tokenizer needs `pip install sentencepiece protobuf`. It said: {cause}"
        )
