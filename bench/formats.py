"""Takes tool calls on a round trip through every chat template in a folder.

python -m bench.formats FOLDER

The template renders an answer with calls. A worker's masks must admit that text under each
`tool_choice` that allows it, and under no other, and the parser must return the answer however the
text is split. Formats are detected as at a server's start, and every tag is a special token.
"""

import argparse
import json
import random
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bench.histories import TOKENS
from bench.schemas import Runner
from trunkline.gateway.errors import ApiError
from trunkline.gateway.events import CallArguments, CallOpened, Text, Thought
from trunkline.gateway.prompt.template import ChatTemplate
from trunkline.gateway.request import (
    Caller,
    Conversation,
    InputGrammar,
    Message,
    PastCall,
    Request,
    Tool,
    ToolChoice,
)
from trunkline.gateway.structure.calls.formats import FORMATS, HARMONY, CallFormat
from trunkline.gateway.structure.calls.prompting import written_calls
from trunkline.gateway.structure.structure import AnswerPlan, Structure
from trunkline.shared.settings.structure import StructureSettings

Call = tuple[str, dict[str, Any]]


class Answer(NamedTuple):
    calls: list[Call]
    text: str = ""
    reasoning: str = ""


def _described(**properties: dict[str, Any]) -> dict[str, Any]:
    listed = {name: schema | {"description": "A value"} for name, schema in properties.items()}
    return {"type": "object", "properties": listed, "required": list(listed)[:1]}


_STRING = {"type": "string"}
_FIND = _described(
    query=_STRING,
    limit={"type": "integer"},
    exact={"type": "boolean"},
    near={"type": "number"},
    after={"type": ["integer", "null"]},
    mode={"type": "string", "enum": ["it's", "12"]},
    note={"type": "string", "maxLength": 400},
    tags={"type": "array", "items": _STRING},
    where={"type": "object"},
)
_SUMS = InputGrammar("lark", 'start: /[0-9]+/ | "(" start ("<" | "\\n" | "\\"" | "\'") start ")"')
TOOLS = (
    Tool("find", "Searches", _FIND),
    Tool("find_now", "Takes no arguments"),
    Tool("sum", "Has a grammar", _described(input=_STRING), grammar=_SUMS),
)
_PLAIN: Call = "find", {"query": "Oslo"}
_NONE: Call = "find_now", {}
_AWKWARD = ['Say "hi"', "it's", "both ' and \"", "C:\\new\\", "\n a\n\tb\n", "é日😀\x01", "", " "]
_LIKE_VALUES = ["12", "1.50", "true", "None", "null", "[1]", '{"a": 1}', "a, b=c)]}"]
_NESTED: dict[str, Any] = {
    "a b": [1, -2.5, None, [True], {}],
    "c": {"d": "None", "e": False},
    "é": [],
}
_INVALID: list[dict[str, Any]] = [
    {},
    {"query": "a", "limit": 1.5},
    {"query": "a", "limit": "many"},
    {"query": "a", "mode": "its"},
    {"query": "a", "tags": [1]},
    {"query": "a", "unknown": 1},
]
_QUESTION, _RESULT = "Question?", "Result."
_STOP = "<|stop here|>"
_TAG = re.compile(r"｜DSML｜|<\|[^<>\s]+>|<[^<>\s]+\|>|<｜\S+?｜>|\[/?[A-Z_]+]|</?[\w:]+>")


def answers(form: CallFormat) -> Iterator[tuple[str, Answer]]:
    def finding(**arguments: Any) -> Answer:
        return Answer([("find", arguments)])

    yield "one call", Answer([_PLAIN])
    yield "no arguments", Answer([_NONE])
    yield "several calls", Answer([_PLAIN, _NONE, _PLAIN])
    yield "text before", Answer([_PLAIN], text="One moment.")
    yield "reasoning before", Answer([_PLAIN], reasoning="Let me see.")
    yield "any order", finding(after=None, near=1e-07, exact=True, mode="12", limit=-3, query="a")
    yield "nested", finding(query="a", where=_NESTED, tags=_AWKWARD + _LIKE_VALUES, mode="it's")
    yield "a grammar", Answer([("sum", {"input": "((1<2)\n(3\"(4'5)))"})])
    tags = form.tags()
    for text in [*_AWKWARD, *_LIKE_VALUES, " x ".join(tags), *filter(None, tags)]:
        yield f"the string {text[:30]!r}", finding(query=text, note=text, tags=[text])


class Masks:
    """A worker's grammars, over bytes and the tags in some texts."""

    def __init__(self, texts: Iterable[str]) -> None:
        splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        ids = {token: k for k, token in enumerate(sorted(splitter.alphabet()))}
        self.tokenizer = Tokenizer(models.BPE(ids, []))
        self.tokenizer.pre_tokenizer, self.tokenizer.decoder = splitter, decoders.ByteLevel()
        markup = " ".join([*texts, *(form.marker + form.closing for form in FORMATS)])
        self.tokenizer.add_special_tokens([_STOP, *sorted(set(_TAG.findall(markup)))])
        self._folder = TemporaryDirectory()
        self.tokenizer.save(f"{self._folder.name}/tokenizer.json")
        self._runner = Runner(self._folder.name)

    def admit(self, plan: AnswerPlan, text: str) -> bool:
        return self._runner.admits(plan, self.tokenizer.encode(text).ids)

    def close(self) -> None:
        self._runner.close()
        self._folder.cleanup()


class RoundTrip:
    def __init__(self, source: str, masks: Masks) -> None:
        self._masks = masks
        self._template = template = ChatTemplate({"default": source}, TOKENS)
        self._structure = Structure(
            StructureSettings(), source, masks.tokenizer, None, template.sample
        )
        self.form = self._structure.form
        self.lists_tools = template.capabilities(Conversation((), TOOLS)).tools
        self.can = template.capabilities(Conversation((), TOOLS * self.lists_tools))
        self.seen: set[str] = set()  # the names of the answers that the template could render

    def faults(self) -> Iterator[str]:
        for name, answer in answers(self.form):
            for thinking in (True, False) if name in ("one call", "reasoning before") else (True,):
                try:
                    yield from (f"{name}: {fault}" for fault in self._trip(name, answer, thinking))
                except ApiError as error:
                    yield f"{name}: {error.message}"
        for arguments in _INVALID:
            prompt, text, _ = self._render(Answer([("find", arguments)]), True)
            plan = self._plan(prompt, ToolChoice())
            if self._masks.admit(plan, text):
                yield f"the invalid {arguments} is admitted"

    def _trip(self, name: str, answer: Answer, thinking: bool) -> Iterator[str]:
        several = len(answer.calls) > 1
        if several and self.can.calls and not self.can.parallel_calls:
            return
        if answer.text and self.form is HARMONY:  # its template takes that for reasoning
            return
        prompt, text, shown = self._render(answer, thinking)
        if shown == answer:
            self.seen.add(name)
        choices = [(ToolChoice(), True)]
        if "string" not in name:
            choices.append((ToolChoice("required"), not shown.text))
            named = ToolChoice("required", (answer.calls[0][0],), parallel=False)
            choices += (named, not (several or shown.text)), (ToolChoice("none"), False)
        for choice, allowed in choices:
            plan = self._plan(prompt, choice)
            written = text if choice.mode == "auto" else text.rstrip()
            if self._masks.admit(plan, written) != allowed:
                yield f"{written!r} is {'masked' if allowed else 'admitted'} under {choice}"
            elif allowed and any(_parse(plan, each) != shown for each in _splits(written)):
                yield f"{written!r} is read as {_parse(plan, written)}"

    def _plan(self, prompt: str, choice: ToolChoice) -> AnswerPlan:
        conversation = Conversation((Message("user", _QUESTION),), TOOLS, choice)
        return self._structure.plan(Request((conversation,), Caller("bench")), conversation, prompt)

    def _render(self, answer: Answer, thinking: bool) -> tuple[str, str, Answer]:
        """The prompt, what a model would write after it, and the part of the answer in that."""

        def render(*messages: Message) -> str:
            switches = dict.fromkeys(("enable_thinking", "thinking"), thinking)
            history = Message("user", _QUESTION), *messages
            return self._template.render(Conversation(history, TOOLS, template_kwargs=switches))

        form, prompt = self.form, render()
        calls = tuple(
            PastCall(self._id(name, k), name, json.dumps(arguments, ensure_ascii=False))
            for k, (name, arguments) in enumerate(answer.calls)
        )
        if self.can.calls:
            said = answer.text * self.can.text_beside_calls
            turn = Message("assistant", said, answer.reasoning or None, calls)
            whole = render(turn, *(Message("tool", _RESULT, call_id=call.id) for call in calls))
        else:
            whole = f"{prompt}{answer.text}{written_calls(form, calls)}{_RESULT}"
        # Many templates write a past turn's opening otherwise than the prompt's end.
        follows = whole.startswith(prompt)
        text = whole[len(prompt) :] if follows else whole.partition(_QUESTION)[2]
        text = text.partition(_RESULT)[0].partition(TOKENS["eos_token"])[0]
        last = form.closing or form.after_arguments or "}"
        body, _, after = text.rpartition(last)
        text = body + last + "\n" * after.startswith("\n")
        shown = Answer(answer.calls, *(part * (part in text) for part in answer[1:]))
        if not follows:
            starts = shown.reasoning, shown.text, *form.triggers([tool.name for tool in TOOLS])
            text = text[min(text.find(start) for start in starts if start and start in text) :]
        reasoning = self._plan(prompt, ToolChoice()).thinking
        if reasoning and reasoning.opened and reasoning.tags.closing not in text:
            text = reasoning.tags.closing + text
        elif shown.reasoning and not follows and not (reasoning and reasoning.opened):
            return self._render(answer._replace(reasoning=""), thinking)
        return prompt, text, shown

    def _id(self, name: str, number: int) -> str:
        numbered = self.form.call_id and self.form.call_id.numbered
        return (numbered or "call{number:05}").format(name=name, number=number)


def _splits(text: str) -> Iterator[Iterable[str]]:
    yield from ([text], text)
    generator = random.Random(text)
    for count in (2, 5, 20):
        cuts = sorted(generator.choices(range(len(text)), k=count))
        yield [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def _parse(plan: AnswerPlan, pieces: Iterable[str]) -> Answer:
    parser = plan.parser(0)
    assert parser is not None
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish(False)
    calls = []
    for opened in (event for event in events if isinstance(event, CallOpened)):
        parts = (e.text for e in events if isinstance(e, CallArguments) and e.index == opened.index)
        calls.append((opened.name, json.loads("".join(parts))))
    text, reasoning = ("".join(e.text for e in events if type(e) is k) for k in (Text, Thought))
    return Answer(calls[: parser.calls], parser.violation or text, reasoning)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds templates as *.jinja")
    folder = parser.parse_args().folder
    sources = {path.stem: path.read_text("utf-8-sig") for path in sorted(folder.glob("*.jinja"))}
    if not sources:
        parser.error(f"{folder} has no *.jinja file")
    failed = 0
    with closing(Masks(sources.values())) as masks:
        for name, source in sources.items():
            trip = RoundTrip(source, masks)
            try:
                faults = list(trip.faults())
            except ApiError as error:
                faults = [error.message]
            failed += bool(faults)
            notes = [f"{len(trip.seen)} answers, {len(faults)} faults"]
            if not trip.lists_tools:
                notes.append("lists no tools, so the server does")
            if not trip.can.calls:
                notes.append("writes no call, so the server's own text is tried")
            elif lacking := [case for case, _ in answers(trip.form) if case not in trip.seen]:
                notes.append(f"does not render {', '.join(lacking[:3])}")
            print(f"{name:42} {trip.form.names[0]:14}", "; ".join(notes))
            for fault in faults[:3]:
                print(f"    {fault[:400]}")
    print(f"{len(sources) - failed} of {len(sources)} templates make the round trip")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
