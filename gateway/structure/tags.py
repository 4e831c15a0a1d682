"""A client's structural tag.

xgrammar runs one that has no schema. Its converter lets invalid values through, so a tag with
schemas is written as rules here, unless it has a part that only xgrammar knows.
"""

from collections.abc import Iterator
from typing import Any

from trunkline.gateway.structure.grammar.rules import Repeat, Rule, Rules, Symbols, literal
from trunkline.gateway.structure.grammar.terminals import Spelling, Terminals
from trunkline.gateway.structure.grammar.text import text_without, texts_through
from trunkline.gateway.structure.grammar.work import GrammarError, Work
from trunkline.gateway.structure.schema.reader import read_schema
from trunkline.gateway.structure.schema.shapes import refuse_unheld
from trunkline.gateway.structure.schema.values import Style, Values

Element = dict[str, Any]
_Ends = tuple[str, ...] | None  # one of these comes next; with none the answer ends. None: unknown

_REPEATS = {"optional": (0, 1), "star": (0, None), "plus": (1, None)}
_SURE_KEYWORDS = {"type", "properties", "required", "additionalProperties", "items", "anyOf"}
_SURE_KEYWORDS |= {"enum", "const", "title", "description", "default", "$defs", "$ref", "$schema"}


class _Foreign(Exception):
    """Only xgrammar can follow this part."""


def exactly(text: str) -> Element:
    return {"type": "const_string", "value": text}


def tag_grammar(value: Any, style: Style, rules: Rules) -> Rule | Element:
    element = _format(value)
    if not (schemas := list(_schemas(element, rules.work))):
        return element
    values = Values(rules, style, ordered=True)
    rules.forked = True  # its schemas may be alternatives
    try:
        root = rules.add(_Writer(values).symbols(element, ()))
    except _Foreign:
        for schema in schemas:
            _refuse_unsure(schema, rules.work)
        return element
    except (KeyError, TypeError, AttributeError, IndexError):
        raise GrammarError("has a part with a field that is missing or of the wrong type") from None
    values.finish()
    refuse_unheld(values.unheld.places)  # no parser knows where its JSON lies, to check it
    return root


def _format(value: Any) -> Element:
    if isinstance(value, dict) and isinstance(element := value.get("format"), dict):
        return element
    try:
        tags = [
            {
                "type": "tag",
                "begin": tag["begin"],
                "content": {"type": "json_schema", "json_schema": tag["schema"]},
                "end": tag["end"],
            }
            for tag in value["structures"]
        ]
        return {"type": "triggered_tags", "triggers": value["triggers"], "tags": tags}
    except (KeyError, TypeError):
        raise GrammarError(
            "needs a `format`, or `triggers` and `structures` with `begin`, `schema` and `end`"
        ) from None


def _schemas(node: Any, work: Work) -> Iterator[Any]:
    work.spend(1)
    if isinstance(node, dict) and "json_schema" in node:
        if node.get("type") != "json_schema" or node.get("style", "json") != "json":
            raise GrammarError("has a schema in a `style` other than json, which is not supported")
        yield node["json_schema"]
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _schemas(child, work)


def _refuse_unsure(schema: Any, work: Work) -> None:
    """Of a schema that xgrammar's own converter gets."""
    work.spend(1)
    if not isinstance(schema, dict):
        return
    read_schema({k: v for k, v in schema.items() if k in ("type", "required")}, work)
    unsure = schema.keys() - _SURE_KEYWORDS
    named = [each for k in ("properties", "$defs") if isinstance(each := schema.get(k), dict)]
    if any(name not in (schema.get("properties") or ()) for name in schema.get("required") or ()):
        unsure.add("required")
    if len(schema.keys() & {"$ref", "anyOf", "enum", "const", "properties", "items"}) > 1:
        unsure |= schema.keys() & {"$ref", "anyOf", "enum", "const"}
    if unsure:
        raise GrammarError(
            f"has a schema with `{min(unsure)[:40]}`, which cannot be enforced beside EBNF, "
            "tokens, a dispatch, or free text that no tag ends"
        )
    branches = schema["anyOf"] if isinstance(schema.get("anyOf"), list) else []
    parts = [part for each in named for part in each.values()]
    for part in (*parts, *branches, schema.get("items"), schema.get("additionalProperties")):
        _refuse_unsure(part, work)


class _Writer:
    def __init__(self, values: Values) -> None:
        self._values, self._rules = values, values.rules

    def symbols(self, node: Element, ends: _Ends) -> Symbols:
        """The part, and one of `ends` after it."""
        rules = self._rules
        rules.work.spend(10)
        kind = node.get("type", "tag")
        match kind:
            case "any_text" if ends is not None and not node.keys() & {"max_tokens", "max_chars"}:
                return [self._text(ends, _words(node.get("excludes", [])))]
            case "triggered_tags" if ends is not None:
                return [self._triggered(node, ends)]
            case "regex":
                bare = Terminals(rules, Spelling.BARE)
                text = bare.pattern(node["pattern"], whole=True)
                if text is None or not bare.matches_any(text):
                    return [rules.add()]
                if ends is None:
                    raise _Foreign
                return [rules.terminal(" ".join([text, *self._ending(ends)]))]
            case "or":
                return [rules.add(*(self.symbols(each, ends) for each in node["elements"]))]
            case "sequence":
                return self._sequence(node["elements"], ends)
            case "const_string":
                body: Symbols = [literal(_words([node["value"]], empty=True)[0])]
            case "json_schema":
                body = [self._values.root((read_schema(node["json_schema"], rules.work),))]
            case "tag":
                body = self._tag(node)
            case "tags_with_separator":
                tag = rules.add(*map(self._tag, node["tags"]))
                further = rules.add([*self.symbols(exactly(node["separator"]), None), tag])
                some: Symbols = [
                    tag,
                    Repeat(further, 0, 0 if node.get("stop_after_first") else None),
                ]
                body = [Repeat(rules.add(some), int(bool(node.get("at_least_one"))), 1)]
            case "optional" | "star" | "plus":
                body = [Repeat(rules.add(self.symbols(node["content"], None)), *_REPEATS[kind])]
            case _:
                raise _Foreign
        return [*body, *self._ending(ends)]

    def _sequence(self, parts: list[Element], ends: _Ends) -> Symbols:
        symbols: list[Any] = []
        index = 0
        while index < len(parts) - 1:
            part, following = parts[index : index + 2]
            if following.get("type") == "const_string" and following["value"]:
                symbols += self.symbols(part, _words([following["value"]]))
                index += 2
            else:
                symbols += self.symbols(part, None)
                index += 1
        return [*symbols, *(self.symbols(parts[-1], ends) if parts[index:] else self._ending(ends))]

    def _tag(self, node: Element, skipped: int = 0) -> Symbols:
        begin, end = node["begin"], node["end"]
        if isinstance(begin, dict) or isinstance(end, dict):
            raise _Foreign
        ends = _words(end if isinstance(end, list) else [end], empty=True)
        if "" in ends and len(ends) > 1:
            raise _Foreign
        content = self.symbols(node["content"], ends if all(ends) else None)
        return [literal(_words([begin], empty=True)[0][skipped:]), *content]

    def _triggered(self, node: Element, ends: tuple[str, ...]) -> Rule:
        rules, triggers = self._rules, _words(node["triggers"])
        excluded = _words(node.get("excludes", []))
        rests = {trigger: rules.add() for trigger in triggers}
        for tag in node["tags"]:
            if isinstance(tag["begin"], dict):
                raise _Foreign
            found = [trigger for trigger in rests if tag["begin"].startswith(trigger)]
            if len(found) != 1:
                raise GrammarError(
                    "has a tag whose `begin` does not start with exactly one trigger"
                )
            rules.extend(rests[found[0]], [self._tag(tag, len(found[0]))])
        leads = texts_through(rests, rules, [*ends, *excluded])
        after_text = rules.add(*zip(leads, rests.values(), strict=True))
        at_once = rules.add(*((literal(trigger), rest) for trigger, rest in rests.items()))
        text = self._text(ends, (*triggers, *excluded))
        needed = bool(node.get("at_least_one"))
        if node.get("stop_after_first"):
            once: Symbols = [at_once if needed else after_text, *self._ending(ends)]
            return rules.add(once, *([] if needed else [[text]]))
        return rules.add([*[at_once] * needed, Repeat(after_text, 0, None), text])

    def _text(self, ends: tuple[str, ...], excluded: tuple[str, ...]) -> str:
        if not ends:
            return text_without(excluded, self._rules)
        return self._rules.any_of(texts_through(ends, self._rules, excluded))

    def _ending(self, ends: _Ends) -> list[str]:
        return [self._rules.any_of(map(literal, ends))] if ends else []


def _words(given: Any, *, empty: bool = False) -> tuple[str, ...]:
    if not (isinstance(given, list) and all(type(w) is str and (w or empty) for w in given)):
        raise TypeError
    return tuple(given)
