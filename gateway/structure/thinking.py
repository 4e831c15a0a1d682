"""Whether a model reasons before it answers, between which tags, and for how long."""

import re
from typing import Any, NamedTuple

from msgspec.structs import replace

from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Conversation, Reasoning
from trunkline.gateway.structure.harmony_markup import ANALYSIS, MESSAGE, NEXT
from trunkline.shared.child import StartupError

AFTER_THINKING = "\n\n"  # before an answer that has a format

# In tokens, for templates that do not take the effort themselves.
_BUDGETS = {"none": 0, "minimal": 256, "low": 2048, "medium": 8192}
_UNBOUNDED = ("high", "xhigh", "max")
_MAX_BUDGET = 2**30
_SWITCHES = {"enable_thinking": True, "thinking": False}  # as templates read them when unset


class Tags(NamedTuple):
    opening: str
    closing: str
    names: tuple[str, ...]  # ours first, then SGLang's and vLLM's
    answer: tuple[str, str] | None = None  # the tags around a free answer that follows

    def show_in(self, text: str) -> bool:
        return self.closing in text and "".join(self.answer or ()) in text


class Thinking(NamedTuple):
    tags: Tags
    opened: bool  # by the prompt; otherwise the model may open it
    expected: bool  # the template has switched it on
    budget: int | None


_THINK_NAMES = (
    *("think", "qwen3", "qwen3-thinking", "smollm3", "deepseek-r1", "deepseek_r1", "deepseek-v3"),
    *("deepseek_v3", "glm45", "kimi_k2", "step3", "minimax_m2", "olmo3", "nano_v3", "interns1"),
    *("glm47", "minimax", "deepseek-v4", "deepseek_v4", "nemotron_3", "nemotron_v3"),
    *("minimax-append-think", "minimax_m2_append_think"),
)
# The first that show in a template are that template's.
TAGS = (
    Tags("<think>", "</think>", ("granite",), ("<response>", "</response>")),
    Tags("Here is my thought process:", "Here is my response:", ("granite",)),
    Tags("<think>", "</think>", _THINK_NAMES),
    Tags("<|channel>thought", "<channel|>", ("gemma4",)),
    Tags("[THINK]", "[/THINK]", ("mistral",)),
    Tags("◁think▷", "◁/think▷", ("kimi",)),
    Tags("<seed:think>", "</seed:think>", ("seed_oss",)),
    Tags("<longcat_think>", "</longcat_think>", ("longcat",)),
    Tags(ANALYSIS + MESSAGE, NEXT, ("harmony", "gpt-oss", "openai_gptoss")),
)


class Reasoner:
    def __init__(
        self, name: str | None, template: str, defaults: dict[str, Any] | None = None
    ) -> None:
        self._defaults = defaults or {}  # the operator's values of the template's variables
        self.tags = _tags(name, template)
        self._takes_effort = "reasoning_effort" in template
        variables = re.findall(r"{[%{][^}]*?(?<![\w.'\"<])(\w*thinking)\b(?![\"'])", template)
        self._takes_budget = bool(re.search(r"{[%{][^}]*\bthinking_budget\b", template))
        self._switches = [switch for switch in _SWITCHES if switch in variables]

    def adapt(self, conversation: Conversation, reasoning: Reasoning) -> Conversation:
        """Set the template's switches, unless the client has."""
        effort, budget = reasoning.effort, reasoning.budget
        if effort is None and budget is None:
            return self._with_variables(conversation, self._defaults)
        if effort is not None and effort not in _BUDGETS and effort not in _UNBOUNDED:
            raise ApiError(
                f"`reasoning_effort` must be one of {', '.join([*_BUDGETS, *_UNBOUNDED])}.",
                param="reasoning_effort",
            )
        wanted: dict[str, object] = dict.fromkeys(self._switches, effort != "none" and budget != 0)
        if effort is not None and self._takes_effort:
            wanted["reasoning_effort"] = effort
        if self._takes_budget and (tokens := self._budget(reasoning)) is not None:
            wanted["thinking_budget"] = tokens
        return self._with_variables(conversation, self._defaults | wanted)

    def _with_variables(self, conversation: Conversation, values: dict[str, Any]) -> Conversation:
        if not values:
            return conversation
        return replace(conversation, template_kwargs=values | conversation.template_kwargs)

    def thinking(
        self, conversation: Conversation, reasoning: Reasoning, prompt_tail: str
    ) -> Thinking | None:
        """None if the answer starts at once."""
        tags = self.tags
        if tags is None:
            return None
        budget = self._budget(reasoning)
        if conversation.continue_final_message:
            written = conversation.messages[-1].content
            opened = written.rfind(tags.opening) > written.rfind(tags.closing)
            return Thinking(tags, True, True, budget) if opened else None
        tail = prompt_tail.rstrip()
        if tail.endswith(tags.opening):
            return Thinking(tags, True, True, budget)
        if tail.endswith(tags.closing):
            return None
        given = self.adapt(conversation, reasoning).template_kwargs
        expected = budget != 0 and any(given.get(name, _SWITCHES[name]) for name in self._switches)
        return Thinking(tags, False, expected, budget)

    def _budget(self, reasoning: Reasoning) -> int | None:
        if reasoning.budget is not None:  # a negative one is vLLM's way to say "no bound"
            return reasoning.budget if 0 <= reasoning.budget < _MAX_BUDGET else None
        if self._takes_effort and reasoning.effort != "none":
            return None
        return _BUDGETS.get(reasoning.effort or "")


def _tags(name: str | None, template: str) -> Tags | None:
    shown = [tags for tags in TAGS if tags.show_in(template)]
    if name in (None, "auto"):
        return shown[0] if shown else None
    found = next((tags for tags in (*shown, *TAGS) if name in tags.names), None)
    if found is None and name != "none":
        known = ", ".join(sorted({each for tags in TAGS for each in tags.names}))
        raise StartupError(f"--reasoning-parser {name} is unknown; choose none or one of {known}.")
    return found
