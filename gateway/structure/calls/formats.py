"""How each family of models writes its calls."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from gateway.structure.harmony.markup import CHANNEL, MESSAGE, TO
from shared.child import StartupError


class Arguments(Enum):
    JSON = auto()  # {"city": "Oslo"}
    KEYWORDS = auto()  # city="Oslo"
    XML = auto()  # <parameter=city>\nOslo\n</parameter>\n


XML_KEY = "<parameter=", ">\n"
XML_END = "\n</parameter>\n"


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A section is `marker opening call (separator call)* closing`, and a call is
    `before_name NAME after_name ARGUMENTS after_arguments`."""

    names: tuple[str, ...]  # ours first, then SGLang's and vLLM's
    signs: tuple[str, ...]  # a chat template of this format holds all of these
    marker: str = ""  # once the model has written it, a call must follow
    unmarked: bool = False  # a section may lack the marker, and is then known by a tool's name
    other_start: str = ""  # a second marker, which stands for `opening before_name` too
    padded: bool = False  # a space may follow the marker
    opening: str = ""
    before_name: str = ""
    after_name: str
    arguments: Arguments = Arguments.JSON
    after_arguments: str = ""
    separator: str | None = None  # None: each call has a section of its own
    closing: str = ""
    joiner: str = ""  # between sections
    id_prefix: str = "call_"
    id_length: int = 24

    def head(self, tool: str) -> str:
        return self.before_name + tool + self.after_name

    def triggers(self, tools: list[str]) -> dict[str, str | None]:
        """The texts that begin a section, each with the tool that it already names. They end with
        the first character after a name, as each character takes milliseconds to compile."""
        marked: dict[str, str | None] = dict.fromkeys(filter(None, (self.marker, self.other_start)))
        start, end = self.opening + self.before_name, self.after_name[0]
        return marked | {start + tool + end: tool for tool in tools if self.unmarked}

    def openings(self, tools: list[str]) -> list[str]:
        """What tells a section from an answer in JSON, which may begin as a trigger does."""
        starts = [self.before_name, *filter(None, [self.other_start])] if self.unmarked else []
        heads = (
            self.opening + start + tool + self.after_name for start in starts for tool in tools
        )
        return [*filter(None, [self.marker]), *heads]


HERMES = CallFormat(
    names=("hermes", "qwen", "qwen25", "granite4", "smollm3"),
    signs=("<tool_call>",),
    marker="<tool_call>",
    before_name='\n{"name": "',
    after_name='", "arguments": ',
    after_arguments="}",
    closing="\n</tool_call>",
    joiner="\n",
)

# Its calls are messages, whose markup gateway.structure.harmony has.
HARMONY = CallFormat(
    names=("harmony", "gpt-oss", "openai"), signs=(CHANNEL, MESSAGE), marker=TO, after_name=MESSAGE
)

# The first whose signs a template holds is that template's.
FORMATS = (
    HARMONY,
    CallFormat(
        names=("qwen3_coder", "qwen3_xml"),
        signs=("<tool_call>", "<function=", "<parameter="),
        marker="<tool_call>",
        before_name="\n<function=",
        after_name=">\n",
        arguments=Arguments.XML,
        after_arguments="</function>",
        closing="\n</tool_call>",
        joiner="\n",
    ),
    HERMES,
    replace(
        HERMES,
        names=("longcat",),
        signs=("<longcat_tool_call>",),
        marker="<longcat_tool_call>",
        closing="\n</longcat_tool_call>",
    ),
    CallFormat(
        names=("deepseekv3", "deepseek_v3"),
        signs=("<｜tool▁calls▁begin｜>", "```json"),
        marker="<｜tool▁calls▁begin｜>",
        before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        after_name="\n```json\n",
        after_arguments="\n```<｜tool▁call▁end｜>",
        separator="\n",
        closing="<｜tool▁calls▁end｜>",
    ),
    CallFormat(
        names=("deepseekv31", "deepseek_v31"),
        signs=("<｜tool▁calls▁begin｜>",),
        marker="<｜tool▁calls▁begin｜>",
        before_name="<｜tool▁call▁begin｜>",
        after_name="<｜tool▁sep｜>",
        after_arguments="<｜tool▁call▁end｜>",
        separator="",
        closing="<｜tool▁calls▁end｜>",
    ),
    CallFormat(
        names=("mistral_args", "mistral"),
        signs=("[TOOL_CALLS]", "[ARGS]"),
        marker="[TOOL_CALLS]",
        after_name="[ARGS]",
        id_prefix="",
        id_length=9,  # Mistral's templates refuse any other id
    ),
    CallFormat(
        names=("mistral",),
        signs=("[TOOL_CALLS]",),
        marker="[TOOL_CALLS]",
        padded=True,
        opening="[",
        before_name='{"name": "',
        after_name='", "arguments": ',
        after_arguments="}",
        separator=", ",
        closing="]",
        id_prefix="",
        id_length=9,
    ),
    CallFormat(
        names=("pythonic", "llama4_pythonic"),
        signs=("[func_name1(",),
        unmarked=True,
        opening="[",
        after_name="(",
        arguments=Arguments.KEYWORDS,
        after_arguments=")",
        separator=", ",
        closing="]",
    ),
    CallFormat(
        names=("llama3", "llama3_json", "llama4_json"),
        signs=('"parameters": ', "ipython"),
        marker="<|python_tag|>",
        unmarked=True,
        other_start='{"type": "function", "name": "',  # the model echoes how tools are listed
        before_name='{"name": "',
        after_name='", "parameters": ',
        after_arguments="}",
        joiner="; ",
    ),
)


def call_format(name: str | None, template: str) -> CallFormat | None:
    """The format of that name, or else the template's."""
    detected = [known for known in FORMATS if all(sign in template for sign in known.signs)]
    if name in (None, "auto"):
        return detected[0] if detected else None
    named = [known for known in FORMATS if name in known.names]
    if not named:
        known_names = ", ".join(sorted({each for known in FORMATS for each in known.names}))
        raise StartupError(f"--tool-call-parser {name} is unknown; choose one of {known_names}.")
    return next((known for known in detected if known in named), named[-1])
