"""The folder that gateways and workers read: the checkpoint, or links to it with changes."""

import json
import logging
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from trunkline.shared.checkpoint import locate, resolve, with_tokenizer_json
from trunkline.shared.child import StartupError
from trunkline.shared.draft_folder import draft_folder
from trunkline.shared.settings import Settings
from trunkline.shared.tensor_index import index_tensors
from trunkline.supervision.overrides import read_config

_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates",
)
REFUSED = 3  # the exit status of `doctor.architecture`, after it has printed why

log = logging.getLogger(__name__)


def model_folder(settings: Settings, scratch: Path, *, weights: bool) -> str:
    """A changed folder lies in `scratch`. Its fingerprints follow its files, like any other's."""
    model, changes = settings.model, settings.checkpoint
    cache, weights = changes.download_dir, weights and not model.dummy
    judge = partial(_judge, settings)
    if weights:  # first, since it is the smaller; its judge looks at both
        draft_folder(settings, weights=True, judge=lambda _: judge(model.revision))
    skipped = changes.skip_tokenizer_init
    if changes.tokenizer_path in (None, "", model.model_path) and not skipped:
        source = text = Path(
            resolve(model.model_path, model.revision, weights=weights, cache=cache, judge=judge)
        )
        if not changes.json_model_override_args:
            return str(source)
    else:
        named = str(changes.tokenizer_path)
        text = _empty_tokenizer(scratch) if skipped else _tokenizer_folder(named, cache)
        source = locate(model.model_path, model.revision, weights=weights, cache=cache, judge=judge)
        if weights:
            index_tensors(source)

    config = read_config(source, changes.json_model_override_args)
    links = {file.name: file for file in source.iterdir() if file.name not in _TEXT_FILES}
    links |= {name: text / name for name in _TEXT_FILES if (text / name).exists()}
    folder = Path(tempfile.mkdtemp(prefix="model-", dir=scratch))
    if changes.json_model_override_args:
        del links["config.json"]
        (folder / "config.json").write_text(json.dumps(config, sort_keys=True))
    for name, target in links.items():
        (folder / name).symlink_to(target)
    return str(folder)


def _judge(settings: Settings, commit: str | None) -> None:
    """Builds the models without numbers, in a process of its own because that needs torch."""
    pinned = replace(settings, model=replace(settings.model, revision=commit))
    command = [sys.executable, "-P", "-m", "trunkline.doctor.architecture"]
    result = subprocess.run(command, input=msgspec.msgpack.encode(pinned), capture_output=True)
    if result.returncode == REFUSED:
        raise StartupError(result.stdout.decode(errors="replace").strip())
    if result.returncode:  # a worker will meet the same trouble, and say more
        cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        log.warning("The model could not be checked before its download: %s", cause)


def _empty_tokenizer(scratch: Path) -> Path:
    """A folder with a tokenizer that has no token, so that every id's text is empty."""
    folder = Path(tempfile.mkdtemp(prefix="tokenizer-", dir=scratch))
    empty = {"model": {"type": "BPE", "vocab": {}, "merges": []}}
    (folder / "tokenizer.json").write_text(json.dumps(empty))
    return folder


def _tokenizer_folder(name: str, cache: str | None) -> Path:
    try:
        return with_tokenizer_json(locate(name, None, weights=False, cache=cache))
    except StartupError as error:
        raise StartupError(f"--tokenizer-path: {error}") from error
