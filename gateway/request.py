"""The one internal request that every dialect is turned into."""

from typing import Any, Literal

from msgspec import Struct

from trunkline.protocol.adapters import Adapter

CUSTOM_INPUT = "input"  # the one parameter of a custom tool, a string
# In place of an image or a file that a tool returned. A 400 would end the agent's whole session.
UNREADABLE = "[The tool returned an image or a file here, which this model cannot read.]"


class InputGrammar(Struct, frozen=True):
    """What the whole of a custom tool's input must match."""

    syntax: Literal["lark", "regex"]
    definition: str


class Tool(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    built_in: bool = False  # the browser's or Python, which a model may know from its training
    grammar: InputGrammar | None = None  # of its `CUSTOM_INPUT` argument
    late: bool = False  # a message describes it, so the prompt's list of tools stays as it was


ServerKind = Literal["mcp", "web_search", "code_interpreter"]


class ServerTools(Struct, frozen=True):
    """Tools that the gateway is to call itself, on one of the operator's servers."""

    kind: ServerKind
    label: str
    names: tuple[str, ...] | None  # None: all that it has
    field: str  # the request field to name in an error


class ToolChoice(Struct, frozen=True):
    """A named tool is `required` with that one name allowed and `parallel` off."""

    mode: Literal["auto", "none", "required"] = "auto"
    allowed: tuple[str, ...] | None = None
    parallel: bool = True
    lasting: bool = False  # `allowed` also holds in the turns after a tool server's result


class PastCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON text as the client sent it, possibly empty or malformed


class ImageSource(Struct, frozen=True):
    """An image as its client gave it. In the text, `images.marks` says where it stands."""

    url: str  # http(s) or data; empty if the client gave neither
    field: str  # the request field to name in an error
    returned: bool = False  # by a tool
    param: str | None = None  # of the error from a model that takes no images, if not `field`


class Message(Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str | None = None
    calls: tuple[PastCall, ...] = ()
    call_id: str | None = None  # the call that a tool message answers
    name: str | None = None


class Conversation(Struct, frozen=True):
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    servers: tuple[ServerTools, ...] = ()
    input_ids: list[int] | None = None  # in place of what the template would make of it


class Format(Struct, frozen=True):
    """The shape that the answer's text must have."""

    kind: Literal["json_schema", "json_object", "structural_tag", "regex", "ebnf", "choice"]
    value: Any = None  # the schema, the tag, the pattern, the grammar or the list of choices
    strict: bool = False
    field: str = "response_format"  # the request field to name in an error


class Reasoning(Struct, frozen=True):
    effort: str | None = None  # "none" turns thinking off
    budget: int | None = None  # tokens


class Options(Struct, frozen=True):
    """Sampling as the client asked for it. `None` means the model's default."""

    n: int = 1
    max_tokens: int | None = None  # 0 only scores the prompt
    fit_context: bool = False  # lower a `max_tokens` that the context cannot hold, not refuse it
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    include_stop: bool = False  # keep the stop string in the text
    ignore_eos: bool = False
    add_special_tokens: bool = True  # to a text prompt; a chat template writes its own
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives; None reports no logprobs at all
    prompt_logprobs: bool = False
    prompt_top_logprobs: int | None = None  # how many alternatives there, if not `logprobs`
    scored_ids: bytes = b""  # packed int32: tokens whose logprobs are wanted at each position
    allowed_ids: bytes = b""  # likewise, and ascending; empty allows all
    bad_words: tuple[str, ...] = ()
    truncate_prompt: int | None = None  # to its last tokens: so many, or with -1 all that fit
    returns_ids: bool = False  # each choice repeats its prompt's
    routes_from: int | None = None  # the first position whose routed experts are wanted

    @property
    def reads_prompt(self) -> bool:
        """Whether it asks about the prompt's tokens. The first choice then does so for all."""
        return self.prompt_logprobs or self.routes_from is not None


class Receipt(Struct):
    """What became of an HTTP request, gathered for its line in the log."""

    model: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    outcome: str | None = None
    error: str | None = None


class Caller(Struct, frozen=True):
    """Who asks, as the HTTP layer established it. Kept in the ASGI scope under "caller"."""

    request_id: str
    tenant: str = ""  # a digest of the API key, never the key
    probe: bool = False  # the server's own health check, which no metric counts
    batch: bool = False  # a line of a batch, which gives way to every other request
    receipt: Receipt | None = None  # only with --log-requests

    @property
    def share(self) -> str:
        """Whose share of a resource it uses. A key's batches do not use up the key's own."""
        return f"{self.tenant}/batch" if self.batch else self.tenant


class Request(Struct, frozen=True):
    prompts: tuple[Conversation | str | list[int], ...]  # choice index = prompt index * n + sample
    caller: Caller
    options: Options = Options()
    format: Format | None = None
    reasoning: Reasoning = Reasoning()
    model: str | None = None
    priority: int = 0
    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    timeout: float | None = None  # seconds
    name: str | None = None  # an abort takes this or the caller's request id
    max_tool_calls: int | None = None  # to tool servers
    lora_path: str | None = None  # SGLang's other way to name an adapter
    adapter: Adapter | None = None  # what those names meant when it started; the core sets it
    images: tuple[ImageSource, ...] = ()  # of its one prompt
    # Of one choice that another gateway began:
    age: float = 0.0  # seconds, which count towards its deadline
    answered: tuple[int, ...] = ()  # the answer's tokens so far
    weights: tuple[str, str] = "", ""  # the two fingerprints of those that wrote them
