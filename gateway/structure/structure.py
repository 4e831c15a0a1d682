"""Decides, for one request, what its answer must obey and how it is parsed."""

from dataclasses import dataclass

from tokenizers import Tokenizer

from gateway.request import Conversation, Reasoning, Request
from gateway.structure.parser import Parser
from protocol.constraints import Constraint
from shared.settings.structure import StructureSettings


@dataclass(frozen=True)
class AnswerPlan:
    constraint: Constraint | None = None
    keep_special: frozenset[int] = frozenset()
    stops_apply: bool = True

    def parser(self, choice: int) -> Parser | None:
        return None


class Structure:
    def __init__(
        self, settings: StructureSettings, template_source: str | None, tokenizer: Tokenizer
    ) -> None:
        self._plain = AnswerPlan()

    def adapt(self, conversation: Conversation, reasoning: Reasoning) -> Conversation:
        return conversation

    def plan(
        self, request: Request, conversation: Conversation | None, prompt_tail: str
    ) -> AnswerPlan:
        return self._plain
