"""Maps the fields that every dialect takes under chat's names onto the internal request."""

from array import array
from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import replace

from trunkline.gateway.api.base.body import convert, parse_json, refuse_unsupported
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Caller, Conversation, Format, Options, Reasoning, Request
from trunkline.protocol.openai import GenerationBody, ResponseFormat

_EMPTY: tuple[Any, ...] = (False, "", [], {})  # and 0, which equals False
# Other servers' fields that change the result, with the values that leave it alone.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "custom_logit_processor": (),
    "custom_params": ({},),
    "guided_whitespace_pattern": (),
    "kv_transfer_params": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": _EMPTY,
    "prompt_embeds": (),
    "return_hidden_states": (False,),
    "session_params": (),
    "stop_regex": ([],),
    "use_beam_search": (False,),
}
# Those that only chat, completions and the top level of /generate have an answer to.
ROLLOUT_FIELDS: dict[str, tuple[Any, ...]] = {"prompt_logprobs": (), "return_token_ids": (False,)}
# What an empty value of any type stands for. Clients fill these in, and the first release let them.
_WHEN_EMPTY = {
    "input_ids": None,
    "return_meta_info": None,
    "return_prompt_token_ids": None,
    "return_routed_experts": False,
    "routed_experts_prompt_start": None,
    "routed_experts_start_len": None,
    "token_ids_logprob": None,
}
_JSON_KINDS = ("json_schema", "structural_tag")


def screened(fields: dict[str, Any], unsupported: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
    """Refuses what is unsupported, and gives the rest with its empty values made plain."""
    refuse_unsupported(fields, unsupported)
    if fields.get("truncate_prompt_tokens") is not None:
        refuse_unsupported(fields, {"truncation_side": ("left",)})
    empty = [name for name in _WHEN_EMPTY.keys() & fields.keys() if fields[name] in _EMPTY]
    return fields | {name: _WHEN_EMPTY[name] for name in empty} if empty else fields


def base_request(
    fields: dict[str, Any], caller: Caller, asked: Format | None, reasoning: Reasoning
) -> Request:
    """A request for one answer, still without its prompt. `asked` is the dialect's own format."""
    fields = screened(fields, UNSUPPORTED | ROLLOUT_FIELDS | {"n": (1,)})
    body = convert(fields, GenerationBody)
    request = to_request(body, (), caller, to_options(body, None), reasoning)
    if asked and request.format:
        raise ApiError(
            f"`{asked.field}` and `{request.format.field}` both shape the answer; send one.",
            param=asked.field,
        )
    return replace(request, format=asked or request.format)


def to_request(
    body: GenerationBody,
    prompts: tuple[Conversation | str | list[int], ...],
    caller: Caller,
    options: Options,
    reasoning: Reasoning,
    name: str | None = None,
) -> Request:
    """`name` is the request's unless the client has given it one."""
    return Request(
        prompts,
        caller,
        options,
        _format(body),
        reasoning,
        model=body.model,
        lora_path=body.lora_path,
        priority=body.priority or 0,
        cache_salt=body.cache_salt,
        prompt_cache_key=body.prompt_cache_key,
        timeout=body.timeout,
        name=body.rid or body.request_id or name,
    )


def to_options(body: GenerationBody, logprobs: int | None) -> Options:
    n = 1 if body.n is None else body.n
    if body.best_of not in (None, n):
        raise ApiError("`best_of` other than `n` is not supported; remove it.", param="best_of")
    if (allowed := body.allowed_token_ids) == []:
        raise ApiError("`allowed_token_ids` needs at least one id.", param="allowed_token_ids")
    newer = body.max_completion_tokens
    return Options(
        n=n,
        max_tokens=body.max_tokens if newer is None else newer,
        min_tokens=body.min_tokens or 0,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        min_p=body.min_p,
        seed=body.seed,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=body.logit_bias or {},
        stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop or ()),
        stop_token_ids=tuple(body.stop_token_ids or ()),
        include_stop=bool(body.include_stop_str_in_output or body.no_stop_trim),
        ignore_eos=bool(body.ignore_eos),
        skip_special_tokens=body.skip_special_tokens is not False,
        logprobs=logprobs,
        allowed_ids=packed_ids("allowed_token_ids", sorted({*allowed})) if allowed else b"",
        bad_words=tuple(body.bad_words or ()),
        truncate_prompt=body.truncate_prompt_tokens,
    )


def packed_ids(field: str, ids: Collection[int]) -> bytes:
    """The core checks them against the model's vocabulary."""
    if ids and not 0 <= min(ids) <= max(ids) < 2**31:
        raise ApiError(f"`{field}` has a token id outside the vocabulary.", param=field)
    return array("i", ids).tobytes()


def json_field(value: Any, field: str) -> Any:
    """A schema or a structural tag, which SGLang and vLLM also take as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value.encode() or b" ")
    except ApiError:
        raise ApiError(
            f"`{field}` must be a JSON object within a body's limits, or the text of one.",
            param=field,
        ) from None


def _format(body: GenerationBody) -> Format | None:
    given: list[tuple[Any, Any, str]] = [
        ("json_schema", body.json_schema, "json_schema"),
        ("json_schema", body.guided_json, "guided_json"),
        ("regex", body.regex, "regex"),
        ("regex", body.guided_regex, "guided_regex"),
        ("ebnf", body.ebnf, "ebnf"),
        ("ebnf", body.guided_grammar, "guided_grammar"),
        ("choice", body.guided_choice, "guided_choice"),
        ("structural_tag", body.structural_tag, "structural_tag"),
    ]
    if outputs := body.structured_outputs:
        given += [
            ("json_schema", outputs.json, "structured_outputs.json"),
            ("json_object", outputs.json_object or None, "structured_outputs.json_object"),
            ("regex", outputs.regex, "structured_outputs.regex"),
            ("ebnf", outputs.grammar, "structured_outputs.grammar"),
            ("choice", outputs.choice, "structured_outputs.choice"),
            ("structural_tag", outputs.structural_tag, "structured_outputs.structural_tag"),
        ]
    formats = [
        Format(kind, json_field(value, field) if kind in _JSON_KINDS else value, field=field)
        for kind, value, field in given
        if value is not None
    ]
    if body.response_format and (asked := _response_format(body.response_format)):
        formats.append(asked)
    if len(formats) > 1:
        first, second = formats[0].field, formats[1].field
        raise ApiError(f"`{first}` and `{second}` both shape the answer; send one.", param=first)
    return formats[0] if formats else None


def _response_format(value: dict[str, Any]) -> Format | None:
    asked = convert(value, ResponseFormat, "response_format")
    if asked.type == "text":
        return None
    if asked.type == "structural_tag":
        return Format("structural_tag", value)
    named = asked.json_schema
    schema = named.schema if named else asked.schema
    if schema is not None:
        return Format("json_schema", schema, strict=bool(named and named.strict))
    if asked.type == "json_object":
        return Format("json_object")
    field = "response_format.json_schema.schema"
    raise ApiError(f"`{field}` is required for the type json_schema.", param=field)
