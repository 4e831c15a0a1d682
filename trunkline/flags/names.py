"""Every name that a flag goes by, and what a value under that name amounts to."""

import difflib
import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from trunkline.flags import foreign
from trunkline.flags.given import Given, Shape, UsageError
from trunkline.flags.translate import TRANSLATIONS
from trunkline.flags.values import shape
from trunkline.shared.settings import Settings
from trunkline.shared.settings.declare import declared

CONFIG = "--config"
MAX_NESTING = 32
_PAIR = re.compile(r"(\w+)\s*=\s*(\d{1,9})")
_PAIRS = re.compile(rf"(\s*{_PAIR.pattern}\s*(,|$))+")


@dataclass(frozen=True)
class Flag:
    name: str
    shape: Shape
    secret: bool = False
    negated: bool = False

    def split(self, text: str) -> list[str]:
        """A variable, or a line of a file, may hold a list with commas."""
        if self.shape is Shape.LIST and not re.match(r'\[|\{\s*"', text):
            return [part.strip() for part in text.split(",")]
        return [text]

    def given(self, texts: list[str], source: str, path: str = "") -> Given:
        """`path` is what follows the dot in vLLM's `--flag.field value`."""
        if path and self.shape is not Shape.OBJECT and self.name not in foreign.IGNORED_OPTIONS:
            raise UsageError(f"{source} has no fields")
        if self.shape in (Shape.LIST, Shape.NAMES):
            items = _items(texts, source)
            # An empty list of keys must not turn the guard off, so it is refused as an empty key.
            return Given(self.name, items or [""] * self.secret, source)
        if len(texts) != 1:
            raise UsageError(f"{source} takes one value, not {len(texts)}")
        if self.shape is Shape.OBJECT:
            text = _nested(path, texts[0]) if path else texts[0]
            if self.name in foreign.PAIRS:
                return Given(self.name, _counts(text, source), source)
            return Given(self.name, _json(text, dict, source), source)
        given = Given(self.name, texts[0], source)
        if self.shape is Shape.SWITCH:
            return replace(given, value=str(given.on != self.negated).lower())
        return given


def find(spelling: str) -> Flag | None:
    """Letter case, underscores and the dashes in front, or their absence, make no difference."""
    return _flags().get(_key(spelling))


def suggestion(spelling: str, cutoff: float = 0.75) -> str | None:
    """The name, without its dashes, that was probably meant."""
    names = [name for name, flag in _flags().items() if not flag.negated and len(name) > 2]
    return closest(_key(spelling), names, cutoff)


def closest(word: str, names: Collection[str], cutoff: float = 0.75) -> str | None:
    close = difflib.get_close_matches(word[:100], names, 1, cutoff)
    longer = [name for name in names if name.startswith(word)]
    return next(iter(longer if len(longer) == 1 else close), None)


def _counts(text: str, source: str) -> dict[str, Any]:
    """Text that is neither pairs nor JSON stands for the images' count, which is judged later."""
    if _PAIRS.fullmatch(text):
        return {name: int(count) for name, count in _PAIR.findall(text)}
    try:
        return dict(_json(text, dict, source))
    except UsageError:
        return {"image": text}


def _key(spelling: str) -> str:
    return re.sub(r"[\s_\-\u2010-\u2015]+", "-", spelling.lower()).strip("-")


@cache
def _flags() -> Mapping[str, Flag]:
    kinds: list[tuple[Iterable[str], Shape]] = [
        (foreign.IGNORED_SWITCHES, Shape.SWITCH),
        ([*foreign.IGNORED_OPTIONS, *foreign.LIMITED, CONFIG], Shape.ONE),
        (foreign.IGNORED_LISTS, Shape.LIST),
    ]
    flags = {name: Flag(name, kind) for names, kind in kinds for name in names}
    for item in declared(Settings):
        flag = Flag(item.flag, shape(item), item.declaration.secret)
        flags |= dict.fromkeys((item.flag, *item.declaration.aliases), flag)
    flags |= {name: Flag(name, rule.shape) for name, rule in TRANSLATIONS.items()}
    flags |= {short: flags[name] for short, name in foreign.SPELLINGS.items()}
    negations = {
        f"no-{_key(name)}": replace(flag, negated=True)
        for name, flag in flags.items()
        if flag.shape is Shape.SWITCH
    }
    return negations | {_key(name): flag for name, flag in flags.items()}


def _items(texts: list[str], source: str) -> list[str]:
    if len(texts) == 1 and re.match(r'\[\s*["{\]]', texts[0]):  # vLLM takes lists as JSON
        parts = _json(texts[0], list, source)
        return [part if isinstance(part, str) else json.dumps(part) for part in parts]
    return texts


def _nested(path: str, text: str) -> str:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        text = text.lower() if text in ("True", "False") else json.dumps(text)
    for field in reversed(path.split(".")):
        text = f"{{{json.dumps(field.replace('-', '_'))}: {text}}}"
    return text


def _json(text: str, kind: type, source: str) -> Any:
    expected = f"{source} must be a JSON {'object' if kind is dict else 'list'}"
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{expected}: {error.msg.removesuffix(' at')} at character {error.pos + 1}. JSON has "
            "double quotes; in a shell, put single quotes around it"
        ) from None
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind) or not _is_plain(value, MAX_NESTING):
        raise UsageError(f"{expected} of text and 64-bit numbers, at most {MAX_NESTING} deep")
    return value


def _is_plain(value: Any, depth: int) -> bool:
    """Whether MessagePack can take it to a child process."""
    if isinstance(value, dict | list):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and all(_is_plain(part, depth - 1) for part in parts)
    if isinstance(value, str):
        return not re.search("[\ud800-\udfff]", value)
    return not isinstance(value, int) or abs(value) < 2**63
