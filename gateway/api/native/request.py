"""Maps a /generate request onto one internal request for each of its prompts."""

from typing import Any

from msgspec.structs import replace

from trunkline.gateway.api.base.body import convert, refuse_unsupported
from trunkline.gateway.api.base.fields import UNSUPPORTED, to_options, to_request
from trunkline.gateway.api.base.media import url_of
from trunkline.gateway.core import MAX_CHOICES
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Caller, ImageSource, Reasoning, Request
from trunkline.protocol.native import GenerateBody, NativeSampling
from trunkline.protocol.openai import GenerationBody

_UNSUPPORTED = UNSUPPORTED | {
    "audio_data": ([],),
    "bootstrap_host": (),
    "input_embeds": (),
    "return_routed_experts": (False,),
    "token_ids_logprob": ([],),
    "video_data": ([],),
}


def read_prompts(
    fields: dict[str, Any], caller: Caller
) -> tuple[list[tuple[GenerateBody, Request]], bool]:
    """Also tells whether they came as a batch."""
    refuse_unsupported(fields, _UNSUPPORTED)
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
        if isinstance(value, list) and name != "stream" and (value or name != "image_data"):
            if len(value) != count:
                raise ApiError(f"`{name}` has {len(value)} values for {count} prompts.", param=name)
            share[name] = value[index]
    return share


def _sampling(given: Any, caller: Caller) -> Request:
    """The request that `sampling_params` makes, still without its prompt."""
    params = {} if given is None else given
    own = convert(params, NativeSampling, "sampling_params")
    common = convert(params, GenerationBody, "sampling_params")
    refuse_unsupported(params, UNSUPPORTED)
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
    if body.return_logprob:
        scores_prompt = body.logprob_start_len is not None and body.logprob_start_len >= 0
        options = replace(
            options, logprobs=body.top_logprobs_num or 0, prompt_logprobs=scores_prompt
        )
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
