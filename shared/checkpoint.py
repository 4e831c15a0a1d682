"""From a model's name to a local folder, and the fingerprints of what that folder holds."""

import difflib
import hashlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from trunkline.shared.child import StartupError
from trunkline.shared.tensor_hashes import cache_folder, tensor_hashes
from trunkline.shared.tensor_index import GPTQ_FILE, SINGLE_FILE, index_tensors, weight_files

# Told a commit whose configs are here, and whose weights are not. It may raise StartupError.
Judge: TypeAlias = Callable[[str], None]

_TOKENIZER_SOURCES = ("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "*.tiktoken")
_RANKS = ("tiktoken.model", "tekken.json")  # transformers needs their libraries, or remote code
_SAMPLE_BYTES = 4096

# Run in a process of its own, because importing transformers loads torch.
_CONVERT_TOKENIZER = """
import gc, sys
gc.disable()  # it would only walk the modules
import transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=False)
tokenizer.backend_tokenizer.save(sys.argv[2])
gc.freeze()  # and again at exit
"""


def resolve(
    model_path: str,
    revision: str | None,
    *,
    weights: bool,
    cache: str | None = None,
    judge: Judge | None = None,
) -> str:
    """A local folder with the configs, a `tokenizer.json` and, if asked for, the weights."""
    folder = locate(model_path, revision, weights=weights, cache=cache, judge=judge)
    if not (folder / "config.json").is_file():
        raise StartupError(
            f"{model_path} has no config.json; name a checkpoint in Hugging Face's format."
        )
    if weights:
        index_tensors(folder)  # a broken file is reported once, before any worker starts
    return str(with_tokenizer_json(folder))


def locate(
    name: str, revision: str | None, *, weights: bool, cache: str | None, judge: Judge | None = None
) -> Path:
    """The folder of that name, or else the download of that Hub repository."""
    folder = Path(name).expanduser()
    if not name or folder.is_file():
        raise StartupError(f"The model must be a folder or a Hub name, not {name!r}.")
    return (
        folder.absolute() if folder.is_dir() else _download(name, revision, weights, cache, judge)
    )


def with_tokenizer_json(folder: Path) -> Path:
    return folder if (folder / "tokenizer.json").is_file() else _with_converted_tokenizer(folder)


def tokenizer_file(folder: Path) -> Path | None:
    """The one that is read or converted."""
    patterns = ("tokenizer.json", *_TOKENIZER_SOURCES, *_RANKS)
    return next(
        (file for pattern in patterns for file in folder.glob(pattern) if file.is_file()), None
    )


def tokenizer_fingerprint(folder: str) -> str:
    return hashlib.sha256(Path(folder, "tokenizer.json").read_bytes()).hexdigest()[:32]


def image_processor_config(folder: Path) -> dict[str, Any]:
    """Empty if the checkpoint has none. Raises ValueError."""

    def read(name: str) -> dict[str, Any]:
        path = folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (OSError, ValueError, TypeError) as error:
            raise ValueError(f"{name} cannot be read as a JSON object: {error}.") from error

    nested = read("processor_config.json").get("image_processor")  # since transformers 5
    return nested if nested and isinstance(nested, dict) else read("preprocessor_config.json")


def weights_fingerprint(folder: str, *, dummy: bool = False) -> str:
    """A hash of the config and every byte of every tensor, however the files are sharded.

    `dummy` weights follow from the configs alone.
    """
    digest = hashlib.sha256(Path(folder, "config.json").read_bytes())
    if dummy:
        for file in sorted(Path(folder).glob("*quant*_config.json")):
            digest.update(file.read_bytes())
        return f"dummy-{digest.hexdigest()[:26]}"
    hashes = tensor_hashes(tensors := index_tensors(Path(folder)))
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode() + hashes[name])
    return digest.hexdigest()[:32]


def sampled_fingerprint(folder: str, *, dummy: bool = False) -> str:
    """The first release's, which misses most changes. No cache may rely on it.

    It only lets an answer move between the releases during an upgrade.
    """
    if dummy:
        return weights_fingerprint(folder, dummy=True)
    digest = hashlib.sha256(Path(folder, "config.json").read_bytes())
    for name, tensor in sorted(index_tensors(Path(folder)).items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        size = min(tensor.size, _SAMPLE_BYTES)
        with tensor.file.open("rb", buffering=0) as stream:
            stream.seek(tensor.offset + tensor.size - size)
            digest.update(stream.read(size))
    return digest.hexdigest()[:32]


def _download(
    name: str, revision: str | None, weights: bool, cache: str | None, judge: Judge | None
) -> Path:
    folder = fetch(name, revision, cache, ["*.json", "*.jinja"], show_progress=False)
    # Named one by one: many repositories hold a second copy of the weights in another layout.
    wanted = weight_files(folder) if weights else []
    commit = folder.name  # in case the branch has moved meanwhile
    if judge and not all((folder / file).is_file() for file in wanted):
        judge(commit)
    if weights:  # sentence-transformers keeps each dense layer in a folder
        dense = (config.parent.name for config in folder.glob("*_Dense/config.json"))
        wanted += (f"{layer}/{SINGLE_FILE}" for layer in dense)
    if not (folder / "tokenizer.json").is_file():
        wanted += (*_TOKENIZER_SOURCES, *_RANKS)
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
        raise _not_found(name, cache, "is neither a folder nor a Hub name") from error
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{name} is gated. Accept its licence on the Hub, and set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{name} has no revision {revision!r}; check --revision.") from error
    except Exception as error:  # the Hub client lets its HTTP library's own errors through
        raise _not_found(name, cache, f"is not a folder, and {_hub_trouble(error)}") from error


def _hub_trouble(error: BaseException) -> str:
    """The client wraps what went wrong in several paragraphs about its cache."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "could not be downloaded (HF_HUB_OFFLINE is set)"
    if not isinstance(error, errors.HfHubHTTPError):
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        return f"could not be downloaded ({reason})"
    if (status := error.response.status_code) in (401, 403, 404):  # a mirror's may be any of them
        return f"the Hub shows no such model (status {status}; a private one needs HF_TOKEN)"
    return f"could not be downloaded (the Hub answered with status {status})"


def _not_found(name: str, cache: str | None, trouble: str) -> StartupError:
    """Suggests a folder beside the one named, or a model that has been downloaded before."""
    from huggingface_hub.constants import HF_HUB_CACHE

    known: list[str] = []
    with suppress(OSError):
        downloads = Path(cache or HF_HUB_CACHE).glob("models--*/snapshots")
        known += (one.parent.name.removeprefix("models--").replace("--", "/") for one in downloads)
        known += (str(one.parent) for one in Path(name).expanduser().parent.glob("*/config.json"))
    meant = difflib.get_close_matches(name, set(known) - {name}, 1, 0.9)
    hint = f"; did you mean {meant[0]!r}?" if meant else "."
    return StartupError(f"{name!r} {trouble}{hint}")


def _with_converted_tokenizer(folder: Path) -> Path:
    """A cached folder of links to the checkpoint's files, which may be read-only."""
    if (source := tokenizer_file(folder)) is None:
        raise StartupError(f"{folder} has no tokenizer; copy the model's tokenizer.json into it.")
    # sentence-transformers' modules are in numbered folders.
    files = sorted(file for file in folder.iterdir() if file.is_file() or file.name[0].isdigit())
    state = repr([(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    converted = cache_folder() / "converted-v1" / hashlib.sha256(state.encode()).hexdigest()
    if converted.is_dir():
        return converted

    try:
        converted.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=converted.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            print(f"Converting the tokenizer of {folder}", file=sys.stderr)
            if source.name in _RANKS:
                _convert_ranks(source, draft)
            else:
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


def _convert_ranks(file: Path, target: Path) -> None:
    from trunkline.shared.tokenizer_ranks import convert_ranks  # most starts need no `tokenizers`

    try:
        convert_ranks(file, target)
    except (ValueError, FileNotFoundError, PermissionError) as error:
        raise StartupError(
            f"{file} cannot be converted: {error}. Copy a tokenizer.json beside it."
        ) from error


def _convert_tokenizer(folder: Path, target: Path) -> None:
    command = [sys.executable, "-P", "-c", _CONVERT_TOKENIZER, str(folder), str(target)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise StartupError(
            f"{folder} has no tokenizer.json, and transformers could not make one. A "
            f"SentencePiece tokenizer needs `pip install sentencepiece protobuf`. It said: {cause}"
        )
