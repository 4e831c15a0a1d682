"""Decides, for one request, what its answer must obey and how it is parsed."""

import re
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from tokenizers import Tokenizer

from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Conversation, Reasoning, Request, ToolChoice
from trunkline.gateway.structure.answers import Answer, AnswerWriter, Wish, after_thinking
from trunkline.gateway.structure.calls.formats import HARMONY, HERMES, call_format
from trunkline.gateway.structure.harmony.grammar import after_analysis, answer_in_channels
from trunkline.gateway.structure.harmony.parser import HarmonyParser
from trunkline.gateway.structure.harmony_markup import MARKS
from trunkline.gateway.structure.parser import Layout, Parser
from trunkline.gateway.structure.schema.values import Style
from trunkline.gateway.structure.thinking import Reasoner, Thinking
from trunkline.protocol.constraints import Budget, Constraint
from trunkline.shared.settings.structure import StructureSettings

MAX_SOURCE_BYTES = 2**20  # of a request's format and tools together
_CACHE_BYTES = 16 * 2**20  # of text; the objects around it take a few times as much
_PLANS_PER_ANSWER = 8
_NO_TOOLS = ToolChoice()
_MARKUP = re.compile(r"{[{%].*?[%}]}", re.DOTALL)


@dataclass(frozen=True)
class AnswerPlan:
    constraint: Constraint | None = None
    keep_special: frozenset[int] = frozenset()  # special tokens that the detokenizer must render
    stops_apply: bool = True  # False where a stop string could cut JSON
    thinking: Thinking | None = None
    layout: Layout = Layout()  # noqa: RUF009

    def parser(self, choice: int) -> Parser | None:
        """None where the answer is nothing but text."""
        if self.layout.channels:
            return HarmonyParser(choice, self.thinking, self.layout)
        if self.thinking is None and self.layout.calls is None and self.layout.unheld is None:
            return None
        return Parser(choice, self.thinking, self.layout)


class _Entry(NamedTuple):
    answer: Answer
    size: int
    plans: dict[Thinking | None, AnswerPlan]


class Structure:
    """Safe to call from several threads."""

    def __init__(
        self,
        settings: StructureSettings,
        template_source: str | None,
        tokenizer: Tokenizer,
        template_defaults: dict[str, Any] | None = None,
        template_sample: str = "",
    ) -> None:
        template = template_source or ""
        own_format = call_format(settings.tool_call_parser, template, template_sample)
        self._harmony = harmony = own_format is HARMONY
        self._reasoner = Reasoner(
            "harmony" if harmony else settings.reasoning_parser, template, template_defaults
        )
        self.form = own_format or HERMES
        code = " ".join(_MARKUP.findall(template))
        knows_tools = bool(re.search(r"\btools\b|tool_calls", code))
        self._unknown_format = own_format is None and knows_tools
        one_line = settings.constrained_json_disable_any_whitespace
        tags = self._reasoner.tags
        style = Style.ONE_LINE if one_line else Style.INDENTED
        self._writer = AnswerWriter(self.form, style, tags)

        added = tokenizer.get_added_tokens_decoder()
        # By their first two characters, so that a grammar is not searched for each of hundreds.
        self._special: dict[str, dict[str, int]] = {}
        for id_, token in added.items():
            if token.special:
                self._special.setdefault(token.content[:2], {})[token.content] = id_
        self._tag_ids = self._special_in(tags.opening + tags.closing if tags else "")
        self._call_ids = self._special_in(" ".join(self.form.tags()))
        self._plain = AnswerPlan()
        self._plain_channels = AnswerPlan(
            keep_special=self._special_in("".join(MARKS)), layout=Layout(channels=True)
        )
        self.stop_ids = tuple(self._special_in("".join(self.form.stops)))
        self._lock = threading.Lock()
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        self._size = 0

    def adapt(self, conversation: Conversation, reasoning: Reasoning) -> Conversation:
        """The conversation with the template's switches for reasoning set."""
        return self._reasoner.adapt(conversation, reasoning)

    def is_new(self, request: Request, conversation: Conversation | None) -> bool:
        """Whether `plan` must write a grammar, which may take a second, not microseconds."""
        wish = self._wish(request, conversation)
        return _shapes_answer(wish) and msgspec.json.encode(wish) not in self._entries

    def plan(
        self, request: Request, conversation: Conversation | None, prompt_tail: str
    ) -> AnswerPlan:
        """`conversation` is the client's own, not the adapted one."""
        thinking, wish = None, self._wish(request, conversation)
        if conversation is not None and wish.channels == self._harmony:
            tail = "" if wish.channels else prompt_tail  # there every prompt ends as reasoning does
            thinking = self._reasoner.thinking(conversation, request.reasoning, tail)
        if not _shapes_answer(wish) and (thinking is None or thinking.budget is None):
            if wish.channels:
                return self._plain_channels
            return AnswerPlan(None, self._tag_ids, thinking=thinking) if thinking else self._plain
        entry = self._entry(wish)
        plan = entry.plans.get(thinking)
        if plan is None:
            if len(entry.plans) >= _PLANS_PER_ANSWER:
                entry.plans.clear()
            plan = entry.plans[thinking] = self._new_plan(wish, entry.answer, thinking)
        return plan

    def _wish(self, request: Request, conversation: Conversation | None) -> Wish:
        if conversation is None:
            return Wish(request.format, (), _NO_TOOLS)
        if self._harmony and conversation.continue_final_message:
            if conversation.tool_choice.mode == "required":
                raise ApiError(
                    "This model cannot call a tool in a message that it continues.",
                    param="tool_choice",
                )
            return Wish(request.format, (), _NO_TOOLS)
        return Wish(request.format, conversation.tools, conversation.tool_choice, self._harmony)

    def _entry(self, wish: Wish) -> _Entry:
        key = msgspec.json.encode(wish)
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                return entry
        field = wish.format.field if wish.format else "tools"
        if len(key) > MAX_SOURCE_BYTES:
            raise ApiError(
                f"A request's format and tools may take {MAX_SOURCE_BYTES:,} bytes at most.",
                param=field,
            )
        if self._unknown_format and wish.tools and wish.tool_choice.mode != "none":
            raise ApiError(
                "This model's chat template writes tool calls in a format that is not known. "
                "If it is one of the known ones, start the server with --tool-call-parser.",
                param="tools",
            )
        writer = self._writer
        answer = answer_in_channels(writer, wish) if wish.channels else writer.answer(wish)
        entry = _Entry(answer, len(key) + len(msgspec.json.encode(answer.grammars)), {})
        with self._lock:
            if key not in self._entries:
                self._entries[key] = entry
                self._size += entry.size
            while self._size > _CACHE_BYTES:
                self._size -= self._entries.popitem(last=False)[1].size
        return entry

    def _new_plan(self, wish: Wish, answer: Answer, thinking: Thinking | None) -> AnswerPlan:
        # Free text could open the reasoning all the same, so there a budget of 0 must close it.
        may_open = answer.layout.free and not wish.channels
        unwanted = thinking and thinking.budget == 0 and not may_open
        if thinking and not thinking.expected and (unwanted or answer.ambiguous):
            thinking = None
        reasoned = after_analysis if wish.channels else after_thinking
        grammars = [reasoned(grammar, answer, thinking) for grammar in answer.grammars]
        lark = tuple(grammar for grammar in grammars if isinstance(grammar, str))
        tags = [{"type": "structural_tag", "format": g} for g in grammars if not isinstance(g, str)]
        tag = msgspec.json.encode(tags[0]).decode() if tags else ""
        # Free text may quote the reasoning's tags.
        special = self._special_in("".join([tag, *lark])) | self._tag_ids
        if answer.layout.calls:  # a grammar may spell their tags in pieces
            special |= self._call_ids
        budget = None
        if thinking and thinking.budget is not None:
            opening = "" if thinking.opened else thinking.tags.opening
            budget = Budget(thinking.budget, opening, thinking.tags.closing)
        stops_apply = wish.format is None or wish.format.kind in ("regex", "ebnf")
        constraint = Constraint(tag, tuple(sorted(special)), lark, budget)
        return AnswerPlan(constraint, special, stops_apply, thinking, answer.layout)

    def _special_in(self, text: str) -> frozenset[int]:
        groups = (group for start, group in self._special.items() if start in text)
        return frozenset(id_ for group in groups for word, id_ in group.items() if word in text)


def _shapes_answer(wish: Wish) -> bool:
    return wish.format is not None or bool(wish.tools) or wish.tool_choice.mode == "required"
