"""Flags from a command line, and from the environment."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

from trunkline.flags.given import TRUTHS, Given, Shape, UsageError
from trunkline.flags.names import Flag, find, suggestion
from trunkline.shared.settings import Settings
from trunkline.shared.settings.declare import declared

_PREFIX = "TRUNKLINE_"
# Documents turn `--` into a long dash. A negative number, or text with spaces, is a value.
_FLAG = re.compile(r"([-\u2010-\u2015]+[A-Za-z][^\s=.]*)(?:\.([^\s=]+))?(?:=(.*))?", re.S)
_OPTIMIZATION = re.compile(r"^-O(?=\d$)")  # vLLM's -O3
_KUBERNETES = re.compile(r"_SERVICE_(HOST|PORT)|_PORT(_\d+_\w+)?$")  # for each service's name


def read_words(words: Sequence[str], takes: int = 0) -> tuple[list[str], list[Given]]:
    """The first `takes` words that belong to no flag, and the flags. A further one is the model."""
    if "\r" in words[:-1]:
        raise UsageError("the command has Windows line ends (CRLF); save the script with LF")
    queue = deque(_OPTIMIZATION.sub("-O=", word.rstrip("\r")) for word in words)
    plain: list[str] = []
    flags: list[Given] = []
    unknown: list[str] = []
    model_has_flag = any(_name(word) == "--model-path" for word in queue)
    while queue:
        word = queue.popleft()
        if word == "--":
            plain += queue
            break
        if not (match := _FLAG.fullmatch(word)):
            plain += [word] if word else []
            continue
        name, path, inline = match.groups()
        if not (flag := find(name)):
            unknown.append(name)
            _take(queue, len(queue))
            continue
        has_model = model_has_flag or len(plain) > takes
        if not (texts := _values(flag, queue, has_model) if inline is None else [inline]):
            raise UsageError(f"{name} needs a value")
        flags.append(flag.given(texts, name, path or ""))
    if unknown:
        raise UsageError("there is no " + ", and no ".join(map(_with_suggestion, unknown)))
    if len(plain) > takes + 1:  # name none: it may be a key
        raise UsageError("there are too many arguments; is a flag's name or a quote missing?")
    for model in plain[takes:]:
        if {one.flag: one.value for one in flags}.get("--model-path", model) != model:
            raise UsageError("the model is given twice, as MODEL and as --model-path")
        flags.append(Given("--model-path", model, "MODEL"))
    return plain[:takes], flags


def read_variables(
    environment: Mapping[str, str], flags: Sequence[Given], warnings: list[str]
) -> list[Given]:
    """One that `flags` replace is not read, so it may hold anything. Objects merge instead."""
    replaced = {one.flag for one in flags if not isinstance(one.value, dict)}
    ours = {item.variable for item in declared(Settings)}
    names = sorted(name for name in environment if name.upper().startswith(_PREFIX))
    found: dict[str, Given] = {}
    for name in sorted(names, key=lambda name: name in ours):  # a main name wins over an alias
        text, bare = environment[name].rstrip("\r"), name[len(_PREFIX) :]
        flag = find(bare)
        if _KUBERNETES.search(name) and (not flag or text.startswith("tcp://")):
            continue
        if not flag:
            if meant := suggestion(bare, cutoff=0.8):
                meant = _PREFIX + meant.upper().replace("-", "_")
                warnings.append(f"{name} sets nothing; did you mean {meant}?")
        elif flag.name not in replaced and (text or flag.secret):  # an empty key is refused
            found[flag.name] = flag.given(flag.split(text), name)
    return list(found.values())


def read_common_variables(environment: Mapping[str, str], warnings: list[str]) -> list[Given]:
    """Those that other programs read too, and that any setting of ours therefore beats."""
    found = []
    if key := environment.get("VLLM_API_KEY", "").strip():  # one key, even with commas
        found.append(Given("--api-key", [key], "VLLM_API_KEY"))
    # OpenMP takes a count for each level of nesting.
    threads = environment.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if re.fullmatch("0*[1-9][0-9]{0,3}", threads):
        found.append(Given("--cpu-threads", threads, "OMP_NUM_THREADS"))
    elif threads:
        warnings.append(f"Ignoring OMP_NUM_THREADS: {threads[:20]!r} is not a number of threads")
    return found


def _values(flag: Flag, queue: deque[str], has_model: bool) -> list[str]:
    """Take the words that belong to a flag, but not a model that may follow it."""
    first = queue[0] if queue else ""
    if flag.shape is Shape.SWITCH:
        is_value = first.lower() in TRUTHS and (has_model or not Path(first).is_dir())  # as in 1/
        return [queue.popleft() if is_value else "true"]
    if _FLAG.fullmatch(first) and not _name(first):  # a typo, or text that begins with a dash
        return [queue.popleft()] if " " in first or first[0] != "-" else []
    many = flag.shape is Shape.LIST or (flag.shape is Shape.NAMES and has_model)
    return _take(queue, len(queue) if many else 1)


def _name(word: str) -> str | None:
    """The main name of the flag that a word is, if it is one."""
    flag = find(match[1]) if (match := _FLAG.fullmatch(word)) else None
    return flag.name if flag else None


def _take(queue: deque[str], most: int) -> list[str]:
    texts: list[str] = []
    while queue and len(texts) < most and queue[0] != "--" and not _FLAG.fullmatch(queue[0]):
        texts.append(queue.popleft())
    return texts


def _with_suggestion(name: str) -> str:
    if meant := suggestion(name):
        return f"flag {name} (did you mean --{meant}?)"
    # With one dash, a long word is more likely a key than a flag.
    return f"flag {name}" if name.startswith("--") or len(name) < 5 else "such flag"
