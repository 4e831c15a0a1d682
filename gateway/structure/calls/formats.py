"""How each family of models writes its calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from trunkline.gateway.structure.grammar.quotes import DELIMITER
from trunkline.gateway.structure.harmony_markup import CHANNEL, MESSAGE, STOPS, TO
from trunkline.gateway.structure.schema.values import Style
from trunkline.shared.child import StartupError


class Arguments(Enum):
    OBJECT = auto()  # {"city": "Oslo"}
    KEYWORDS = auto()  # city="Oslo"


class Tagged(NamedTuple):
    """An argument is `before_key KEY after_key VALUE after_value`, and a string is written bare."""

    before_key: str
    after_key: str
    after_value: str  # begins with `<` or a line break
    before_string: str = ""  # these two tell a string from other values; otherwise the schema must
    before_other: str = ""
    python_words: bool = False  # a whole value may be `True`, `False` or `None`
    empty: str = ""  # may stand for no arguments


class CallId(NamedTuple):
    """An id that the model writes after a tool's name. The client gets a unique one instead."""

    marker: str
    pattern: str
    numbered: str = ""  # the form of every past call's id; without one, the model may write none


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A section is `marker opening call (separator call)* closing`, and a call is
    `before_name NAME after_name ARGUMENTS after_arguments`."""

    names: tuple[str, ...]  # ours first, then SGLang's and vLLM's
    signs: tuple[str, ...] = ()  # a template of this format shows all of these; or else the marker
    marker: str = ""  # once the model has written it, a call must follow
    unmarked: bool = False  # a section may lack the marker, and is then known by a tool's name
    other_start: str = ""  # a second marker, which stands for `opening before_name` too
    padded: bool = False  # a space may follow the marker
    opening: str = ""
    before_name: str = ""
    call_id: CallId | None = None
    after_name: str  # if empty, the arguments begin with `<` or `{`
    arguments: Arguments | Tagged = Arguments.OBJECT
    style: Style = Style.ONE_LINE  # of their values
    trailer: str = ""  # a pattern for what may follow an object of arguments, and is dropped
    after_arguments: str = ""
    separator: str | None = None  # None: each call has a section of its own
    closing: str = ""
    joiner: str = ""  # between sections
    stops: Sequence[str] = ()  # tokens that end a turn, which a model's own list may lack
    id_prefix: str = "call_"
    id_length: int = 24

    def shows_in(self, text: str) -> bool:
        return all(sign in text for sign in self.signs or [self.marker])

    def tags(self) -> list[str]:
        """The fixed texts of its calls, apart from those around a name."""
        tags = [self.marker, self.after_arguments, self.closing]
        if isinstance(self.arguments, Tagged):
            tags += self.arguments[:3]
        return tags + [DELIMITER] * (self.style is Style.DELIMITED)

    def triggers(self, tools: list[str]) -> dict[str, str | None]:
        """The texts that begin a section, each with the tool that it already names. They end with
        the first character after a name, as each character takes milliseconds to compile."""
        marked: dict[str, str | None] = dict.fromkeys(filter(None, (self.marker, self.other_start)))
        start, end = self.opening + self.before_name, self.after_name[:1]
        return marked | {start + tool + end: tool for tool in tools if self.unmarked}

    def openings(self, tools: list[str]) -> list[str]:
        """What tells a section from an answer in JSON, which may begin as a trigger does."""
        starts = [self.opening + self.before_name] * self.unmarked + [self.other_start]
        heads = (start + tool + self.after_name for start in starts if start for tool in tools)
        return [*filter(None, [self.marker]), *heads]


HERMES = CallFormat(
    names=("hermes", "qwen", "qwen25", "granite4", "smollm3"),
    marker="<tool_call>",
    before_name='\n{"name": "',
    after_name='", "arguments": ',
    after_arguments="}",
    closing="\n</tool_call>",
    joiner="\n",
)

# Its calls are messages, whose markup gateway.structure.harmony has.
HARMONY = CallFormat(
    names=("harmony", "gpt-oss", "openai"),
    signs=(CHANNEL, MESSAGE),
    marker=TO,
    after_name=MESSAGE,
    stops=STOPS,
)

_QWEN3_CODER = CallFormat(
    names=("qwen3_coder", "qwen3_xml"),
    signs=("<tool_call>", "<function=", "<parameter="),
    marker="<tool_call>",
    before_name="\n<function=",
    after_name=">\n",
    arguments=Tagged("<parameter=", ">\n", "\n</parameter>\n", python_words=True),
    after_arguments="</function>",
    closing="\n</tool_call>",
    joiner="\n",
)
_GLM47 = CallFormat(
    names=("glm47", "glm45", "glm"),
    signs=("<tool_call>", "<arg_key>"),
    marker="<tool_call>",
    after_name="",
    arguments=Tagged("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    after_arguments="</tool_call>",
    stops=("<|observation|>",),
)
_DEEPSEEK_V4 = CallFormat(
    names=("deepseekv4", "deepseek_v4"),
    marker="<｜DSML｜tool_calls>",
    before_name='\n<｜DSML｜invoke name="',
    after_name='">\n',
    arguments=Tagged(
        '<｜DSML｜parameter name="',
        '" string="',
        "</｜DSML｜parameter>\n",
        before_string='true">',
        before_other='false">',
        empty="\n",
    ),
    after_arguments="</｜DSML｜invoke>",
    separator="",
    closing="\n</｜DSML｜tool_calls>",
)
_MISTRAL_ARGS = CallFormat(
    names=("mistral_args", "mistral"),
    signs=("[TOOL_CALLS]", "[ARGS]"),
    marker="[TOOL_CALLS]",
    after_name="[ARGS]",
    id_prefix="",
    id_length=9,  # Mistral's templates refuse any other id
)
_JSON_LIST = CallFormat(
    names=(),
    padded=True,
    opening="[",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after_arguments="}",
    separator=", ",
    closing="]",
)
_PYTHON_LIST = CallFormat(
    names=(),
    opening="[",
    after_name="(",
    arguments=Arguments.KEYWORDS,
    style=Style.PYTHON,
    after_arguments=")",
    separator=", ",
    closing="]",
)

# The first that shows in a template is that template's.
FORMATS = (
    HARMONY,
    _QWEN3_CODER,
    replace(
        _QWEN3_CODER,
        names=("seed_oss",),
        signs=(),
        marker="<seed:tool_call>",
        arguments=Tagged("<parameter=", ">", "</parameter>\n"),
        style=Style.PYTHON,
        closing="\n</seed:tool_call>",
    ),
    replace(
        _GLM47,
        names=("glm45", "glm", "glm47"),
        signs=("<tool_call>", "</arg_key>\n<arg_value>"),
        after_name="\n",
        arguments=Tagged("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
        joiner="\n",
    ),
    _GLM47,
    HERMES,
    replace(
        HERMES, names=("longcat",), marker="<longcat_tool_call>", closing="\n</longcat_tool_call>"
    ),
    CallFormat(
        names=("gemma4",),
        marker="<|tool_call>",
        before_name="call:",
        after_name="",
        style=Style.DELIMITED,
        closing="<tool_call|>",
        stops=("<|tool_response>",),
    ),
    CallFormat(
        names=("kimi_k2",),
        marker="<|tool_calls_section_begin|>",
        before_name="<|tool_call_begin|>functions.",
        call_id=CallId(":", "[0-9]{1,6}", numbered="functions.{name}:{number}"),
        after_name="<|tool_call_argument_begin|>",
        after_arguments="<|tool_call_end|>",
        separator="",
        closing="<|tool_calls_section_end|>",
    ),
    CallFormat(
        names=("minimax_m2", "minimax-m2"),
        marker="<minimax:tool_call>",
        before_name='\n<invoke name="',
        after_name='">\n',
        arguments=Tagged('<parameter name="', '">', "</parameter>\n"),
        after_arguments="</invoke>",
        separator="",
        closing="\n</minimax:tool_call>",
    ),
    _DEEPSEEK_V4,
    replace(
        _DEEPSEEK_V4,
        names=("deepseekv32", "deepseek_v32"),
        marker="<｜DSML｜function_calls>",
        closing="\n</｜DSML｜function_calls>",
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
        marker="<｜tool▁calls▁begin｜>",
        before_name="<｜tool▁call▁begin｜>",
        after_name="<｜tool▁sep｜>",
        after_arguments="<｜tool▁call▁end｜>",
        separator="",
        closing="<｜tool▁calls▁end｜>",
    ),
    replace(
        _MISTRAL_ARGS,
        names=("mistral_ids", "mistral_args", "mistral"),
        signs=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        call_id=CallId("[CALL_ID]", "[A-Za-z0-9]{9}"),
    ),
    _MISTRAL_ARGS,
    replace(
        _JSON_LIST,
        names=("mistral",),
        marker="[TOOL_CALLS]",
        trailer=', "id": "[A-Za-z0-9]{9}"',
        id_prefix="",
        id_length=9,
    ),
    replace(_JSON_LIST, names=("nemotron_json",), marker="<TOOLCALL>", closing="]</TOOLCALL>"),
    replace(
        _JSON_LIST,
        names=("granite",),
        signs=("<|tool_call|>", "<|start_of_role|>"),
        marker="<|tool_call|>",
        other_start='<tool_call>[{"name": "',  # as Granite 3.1 begins, whatever it is told
    ),
    replace(
        _PYTHON_LIST,
        names=("lfm2",),
        signs=("List of tools: ", "<|im_start|>"),  # its first templates write no call
        marker="<|tool_call_start|>",
        closing="]<|tool_call_end|>",
    ),
    replace(
        _PYTHON_LIST, names=("pythonic", "llama4_pythonic"), signs=("[func_name1(",), unmarked=True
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


def call_format(name: str | None, source: str, sample: str = "") -> CallFormat | None:
    """The format of that name, or else the template's. `sample` is what the template renders for
    tools and a call. Its source counts after that, as it may hold a branch that is not taken."""
    shown = [known for text in (sample, source) for known in FORMATS if known.shows_in(text)]
    if name in (None, "auto"):
        return shown[0] if shown else None
    # Peers give several formats one name.
    named = [known for known in shown if name in known.names]
    named += [known for known in FORMATS if name == known.names[0]]
    named += [known for known in FORMATS if name in known.names]
    if not named:
        known_names = ", ".join(sorted({each for known in FORMATS for each in known.names}))
        raise StartupError(f"--tool-call-parser {name} is unknown; choose one of {known_names}.")
    return named[0]
