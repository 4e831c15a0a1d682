"""SGLang's native routes, and the small ones' handlers."""

import json
from functools import partial
from pathlib import Path

from starlette.routing import Route

from trunkline.gateway.api.base.body import convert
from trunkline.gateway.api.base.exchange import Exchange, route
from trunkline.gateway.api.native import generate, tokens
from trunkline.gateway.checks import MAX_NAME_CHARACTERS
from trunkline.gateway.core import Core
from trunkline.gateway.errors import ApiError
from trunkline.protocol.native import AbortBody
from trunkline.shared.launch import GatewayLaunch
from trunkline.shared.settings import Settings
from trunkline.shared.settings.declare import public_values


def routes(core: Core, launch: GatewayLaunch) -> list[Route]:
    model_info = partial(_model_info, core, _describe_model(core, launch))
    server_info = partial(_server_info, core, launch.settings)
    return [
        route("/generate", partial(generate.serve, core), ["POST", "PUT"]),
        route("/tokenize", partial(tokens.tokenize, core)),
        route("/detokenize", partial(tokens.detokenize, core)),
        route("/abort_request", partial(_abort, core)),
        route("/flush_cache", partial(flush_cache, core), ["GET", "POST"]),
        route("/model_info", model_info, ["GET"]),
        route("/get_model_info", model_info, ["GET"]),
        route("/server_info", server_info, ["GET"]),
        route("/get_server_info", server_info, ["GET"]),
    ]


async def _abort(core: Core, exchange: Exchange) -> None:
    body = convert(await exchange.json(), AbortBody)
    if not body.abort_all and not 0 < len(body.rid or "") <= MAX_NAME_CHARACTERS:
        raise ApiError(
            f"Send a `rid` of 1 to {MAX_NAME_CHARACTERS:,} characters, or `abort_all`.", param="rid"
        )
    core.abort(exchange.caller.tenant, None if body.abort_all else body.rid)
    await exchange.reply({"success": True})


async def flush_cache(core: Core, exchange: Exchange) -> None:
    await core.pool.flush_cache()
    await exchange.reply({"success": True})


def _describe_model(core: Core, launch: GatewayLaunch) -> dict[str, object]:
    file = Path(launch.model_folder, "config.json")
    config = json.loads(file.read_bytes()) if file.exists() else {}
    path = launch.settings.model.model_path
    return {
        "model_path": path,
        "tokenizer_path": path,
        "served_model_name": core.model_name,
        "model_type": config.get("model_type"),
        "architectures": config.get("architectures"),
        "is_generation": core.pooling is None,
        "has_audio_understanding": False,
        "preferred_sampling_params": None,
    }


async def _model_info(core: Core, description: dict[str, object], exchange: Exchange) -> None:
    limits = await core.limits()  # which waits for the first worker
    sees = {"has_image_understanding": core.takes_images and limits.images}
    await exchange.reply(description | sees | {"weight_version": core.pool.version})


async def _server_info(core: Core, settings: Settings, exchange: Exchange) -> None:
    limits = await core.limits()
    in_effect = {
        "served_model_name": core.model_name,
        "context_length": limits.context_length,
        "max_req_input_len": limits.context_length - 1,
        "max_total_num_tokens": limits.total_pages * limits.page_size,
        "max_running_requests": limits.max_running_requests,
        "page_size": limits.page_size,
        "vocab_size": limits.vocab_size,
    }
    await exchange.reply(public_values(settings) | in_effect)
