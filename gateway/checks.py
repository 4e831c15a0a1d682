"""What a request is refused for before any work is done, whatever its sampling."""

from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Conversation, Request
from trunkline.gateway.sampling import check_range

MAX_CHOICES = 1024
MAX_NAME_CHARACTERS = 1024
MAX_TIMEOUT = 7 * 86400


def prompt_field(source: Conversation | str | list[int]) -> str:
    if not isinstance(source, Conversation):
        return "prompt"
    return "messages" if source.input_ids is None else "input_ids"


def check_choices(request: Request, top_logprobs: int) -> None:
    if not 0 < len(request.prompts) * request.options.n <= MAX_CHOICES:
        raise ApiError(
            f"`prompt` must hold from 1 to {MAX_CHOICES:,} prompts, each counted `n` times.",
            param="prompt",
        )
    name = "top_logprobs" if isinstance(request.prompts[0], Conversation) else "logprobs"
    check_range(name, request.options.logprobs, 0, top_logprobs)
    check_range("prompt_logprobs", request.options.prompt_top_logprobs, 0, top_logprobs)


def check_request(request: Request) -> None:
    check_range("priority", request.priority, -(2**31), 2**31 - 1)
    check_range("timeout", request.timeout, 0.001, MAX_TIMEOUT)
    for field, text in (
        ("cache_salt", request.cache_salt),
        ("prompt_cache_key", request.prompt_cache_key),
        ("rid", request.name),
    ):
        if text and len(text) > MAX_NAME_CHARACTERS:
            raise ApiError(f"`{field}` is over {MAX_NAME_CHARACTERS:,} characters.", param=field)


def refuse_text(request: Request) -> None:
    """For a server that has no tokenizer."""
    options, chats = request.options, [p for p in request.prompts if isinstance(p, Conversation)]
    needs = {
        "prompt": any(isinstance(prompt, str) for prompt in request.prompts),
        "messages": any(chat.input_ids is None for chat in chats),
        "tools": any(chat.tools for chat in chats),
        "thinking_budget": request.reasoning.budget is not None,
        "stop": options.stop,
        "bad_words": options.bad_words,
        request.format.field if request.format else "": request.format,
    }
    if field := next((field for field, given in needs.items() if given), None):
        raise ApiError(
            f"`{field}` needs a tokenizer, and this server has --skip-tokenizer-init; send only "
            "token ids.",
            param=field,
        )
