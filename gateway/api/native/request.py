"""Maps a /generate request onto one internal request for each of its prompts."""

from typing import Any

from msgspec.structs import replace

from trunkline.gateway.api.base.body import convert
from trunkline.gateway.api.base.fields import (
    ROLLOUT_FIELDS,
    UNSUPPORTED,
    packed_ids,
    screened,
    to_options,
    to_request,
)
from trunkline.gateway.api.base.media import url_of
from trunkline.gateway.checks import MAX_CHOICES
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Caller, ImageSource, Reasoning, Request
from trunkline.protocol.native import GenerateBody, NativeSampling
from trunkline.protocol.openai import GenerationBody

_UNSUPPORTED: dict[str, tuple[Any, ...]] = UNSUPPORTED | {
    "audio_data": ([],),
    "bootstrap_host": (),
    "input_embeds": (),
    "video_data": ([],),
}


def read_prompts(
    fields: dict[str, Any], caller: Caller
) -> tuple[list[tuple[GenerateBody, Request]], bool]:
    """Also tells whether they came as a batch."""
    fields = screened(fields, _UNSUPPORTED)
    for name in ("allowed_token_ids", "bad_words", "truncate_prompt_tokens"):
        if fields.get(name) not in (None, []):
            raise ApiError(f"`{name}` belongs in `sampling_params`.", param=name)
    text, ids = fields.get("text"), fields.get("input_ids")
    if (text is None) == (ids is None):
        raise ApiError("Send either `text` or `input_ids`.", param="text")
    field, batch = ("input_ids", ids) if text is None else ("text", text)
    params = fields.get("sampling_params")
    if not isinstance(batch, list) or (text is None and not (batch and type(batch[0]) is list)):
        return [_prompt(fields, _sampling(params, caller), caller.request_id)], False
    _check_count(len(batch), field)
    shared = None if isinstance(params, list) else _sampling(params, caller)
    prompts = []
    for index in range(len(batch)):
        share = _share(fields, index, len(batch))
        base = shared or _sampling(share["sampling_params"], caller)
        prompts.append(_prompt(share, base, f"{caller.request_id}_{index}"))
    _check_count(sum(max(request.options.n, 1) for _, request in prompts), field)
    return prompts, True


def _check_count(count: int, field: str) -> None:
    if not 0 < count <= MAX_CHOICES:
        raise ApiError(
            f"`{field}` must hold from 1 to {MAX_CHOICES:,} prompts, each counted `n` times.",
            param=field,
        )


def _share(fields: dict[str, Any], index: int, count: int) -> dict[str, Any]:
    """In a batch, a field is one value for all prompts or a list of one for each."""
    share = {
        name: fields.get(name) for name in (*GenerateBody.__struct_fields__, "sampling_params")
    }
    for name, value in share.items():
        if isinstance(value, list) and _is_by_prompt(name, value):
            if len(value) != count:
                raise ApiError(f"`{name}` has {len(value)} values for {count} prompts.", param=name)
            share[name] = value[index]
    return share


def _is_by_prompt(name: str, values: list[Any]) -> bool:
    if name == "token_ids_logprob":
        return bool(values) and not isinstance(values[0], int)
    return name != "stream" and (bool(values) or name != "image_data")


def _sampling(given: Any, caller: Caller) -> Request:
    """The request that `sampling_params` makes, still without its prompt."""
    params = {} if given is None else given
    own = convert(params, NativeSampling, "sampling_params")
    common = convert(params, GenerationBody, "sampling_params")
    screened(params, UNSUPPORTED | ROLLOUT_FIELDS)
    options = to_options(common, None)
    if "max_new_tokens" in params or options.max_tokens is None:
        is_default = "max_new_tokens" not in params
        options = replace(options, max_tokens=own.max_new_tokens, fit_context=is_default)
    options = replace(
        options,
        min_tokens=own.min_new_tokens or options.min_tokens,
        seed=options.seed if own.sampling_seed is None else own.sampling_seed,
    )
    return to_request(common, (), caller, options, Reasoning())


def _prompt(fields: dict[str, Any], base: Request, name: str) -> tuple[GenerateBody, Request]:
    body, options = convert(fields, GenerateBody), base.options
    whole_prompt = body.prompt_logprobs is not None
    if body.return_logprob or body.token_ids_logprob or whole_prompt:
        start = body.logprob_start_len
        options = replace(
            options,
            logprobs=body.top_logprobs_num or body.prompt_logprobs or 0,
            prompt_logprobs=whole_prompt or (start is not None and start >= 0),
            scored_ids=packed_ids("token_ids_logprob", body.token_ids_logprob or ()),
        )
    if body.return_routed_experts:
        options = replace(options, routes_from=body.routed_experts_start_len or 0)
    if body.return_prompt_token_ids or body.return_token_ids:
        options = replace(options, returns_ids=True)
    return body, replace(
        base,
        prompts=((body.input_ids or []) if body.text is None else body.text,),
        options=options,
        name=body.rid or name,
        priority=body.priority or 0,
        cache_salt=body.cache_salt or body.extra_key,
        timeout=body.timeout,
        lora_path=body.lora_path or base.lora_path,
        images=_images(body),
    )


def _images(body: GenerateBody) -> tuple[ImageSource, ...]:
    given = body.image_data
    if given is None or given == []:
        return ()
    if body.text is None:
        raise ApiError("`image_data` needs `text`, not `input_ids`.", param="image_data")
    if not isinstance(given, list):
        return (ImageSource(url_of(given), "image_data"),)
    return tuple(
        ImageSource(url_of(each), f"image_data[{k}]", param="image_data")
        for k, each in enumerate(given)
    )
