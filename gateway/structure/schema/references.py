"""Finds what a `$ref` points at, inside its own schema. Nothing is ever fetched."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin

from trunkline.gateway.structure.grammar.work import GrammarError, Work


class References:
    """A base is the root, or the innermost subschema with an `$id`."""

    def __init__(self, root: Any, work: Work) -> None:
        self._root = root
        self._work = work
        self._uris: dict[int, str] = {}  # of the bases, by `id`
        self._named: dict[tuple[str, str], tuple[Any, Any]] = {}  # by URI and anchor

    def resolve(self, reference: str, base: Any) -> tuple[Any, Any]:
        """The target and its base."""
        address, _, fragment = reference.partition("#")
        anchor, *steps = unquote(fragment).split("/")
        # Bundlers leave pointers that start at the root inside subschemas with an `$id`.
        starts = [(base, base), (self._root, self._root)]
        if address or anchor:
            if not self._named:
                self._index()
            name = self._joined(self._uris.get(id(base), ""), address), anchor
            starts = [self._named[name]] if name in self._named else []
        for target, its_base in starts:
            with suppress(LookupError, TypeError, ValueError):
                for step in steps:
                    key = step.replace("~1", "/").replace("~0", "~")
                    target = target[int(key) if isinstance(target, list) else key]
                return target, its_base
        raise GrammarError(
            f"has the `$ref` {reference[:80]!r}, which points at nothing inside the schema"
        )

    def _index(self) -> None:
        found = [(self._root, self._root, "")]
        for source, base, uri in found:
            self._work.spend(1 + len(source))
            if isinstance(source, dict):
                name = source.get("$id", source.get("id"))  # the latter is draft 4's
                address, _, anchor = (name if isinstance(name, str) else "").partition("#")
                if address or source is self._root:
                    base, uri = source, self._joined(uri, address)
                    self._uris[id(base)] = uri
                    self._named.setdefault((uri, ""), (source, base))
                if isinstance(anchor := source.get("$anchor", anchor), str) and anchor:
                    self._named.setdefault((uri, anchor), (source, base))
            inner = source.values() if isinstance(source, dict) else source
            found += [(each, base, uri) for each in inner if isinstance(each, dict | list)]

    def _joined(self, uri: str, address: str) -> str:
        self._work.spend(10 + (len(uri) + len(address)) // 8)
        try:
            return urljoin(uri, address)
        except ValueError:  # no URL, but it may still be a name
            return address
