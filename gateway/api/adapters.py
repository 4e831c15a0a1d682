"""The admin routes that load and unload adapters, under SGLang's paths and vLLM's."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from starlette.routing import Route

from trunkline.gateway.adapters.registry import Registry
from trunkline.gateway.api.base.body import convert
from trunkline.gateway.api.base.errors import openai_error
from trunkline.gateway.api.base.exchange import Exchange, route
from trunkline.gateway.core import Core
from trunkline.gateway.errors import ApiError
from trunkline.gateway.limits.threads import TENANT
from trunkline.gateway.request import Options, Request
from trunkline.gateway.store.records import Records
from trunkline.protocol.adapters import Adapter
from trunkline.protocol.native import LoadAdapterBody, UnloadAdapterBody
from trunkline.shared.adapters import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    AdapterError,
    check_name,
    identify,
    preload,
    refusal,
)
from trunkline.shared.launch import GatewayLaunch


class AdapterAdmin:
    def __init__(self, core: Core, launch: GatewayLaunch, records: Records) -> None:
        self._core = core
        self._settings = launch.settings
        preloaded = launch.preloaded or preload(launch.settings)
        self._preloaded_folders = {Path(adapter.folder) for adapter in preloaded.adapters}
        self._registry = Registry(
            core.catalog, core.adapters_in_use, preloaded, records, core.deployment
        )

    def routes(self) -> list[Route]:
        return [
            route(f"{prefix}/{verb}_lora_adapter", handler, shape=_error_body)
            for prefix in ("", "/v1")
            for verb, handler in (("load", self._load), ("unload", self._unload))
        ]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if not self._settings.lora.enabled:
            yield
            return
        await self._registry.start()
        try:
            yield
        finally:
            await self._registry.close()

    async def _load(self, exchange: Exchange) -> None:
        self._check_enabled()
        body = convert(await exchange.json(), LoadAdapterBody)
        TENANT.set("adapters")  # reading its files takes long, and holds up no key's thread
        adapter = await asyncio.to_thread(self._identify, body.lora_name, body.lora_path)
        # Only a worker knows whether it fits the model, so one runs it before it is listed.
        probe = Request(([0],), exchange.caller, Options(max_tokens=1), adapter=adapter)
        with await self._core.start(probe) as generation:
            await generation.rest()
        await self._registry.load(adapter, in_place=bool(body.load_inplace))
        await self._reply(exchange)

    async def _unload(self, exchange: Exchange) -> None:
        self._check_enabled()
        await self._registry.unload(convert(await exchange.json(), UnloadAdapterBody).lora_name)
        await self._reply(exchange)

    async def _reply(self, exchange: Exchange) -> None:
        loaded = {name: each.adapter.folder for name, each in self._core.catalog.listed.items()}
        await exchange.reply({"success": True, "error_message": "", "loaded_adapters": loaded})

    def _check_enabled(self) -> None:
        if not self._settings.lora.enabled:
            raise ApiError("This server has no adapters; start it with --allowed-lora-dirs.")

    def _identify(self, name: str, path: str) -> Adapter:
        field = "lora_name"
        try:
            check_name(name, self._settings)
            field = "lora_path"
            return identify(name, self._allowed_folder(path))[0]
        except AdapterError as error:
            raise ApiError(refusal(name, error), param=field) from None

    def _allowed_folder(self, path: str) -> str:
        """Links are followed first, and a refusal tells nothing of what lies outside."""
        roots = [Path(d).expanduser().resolve() for d in self._settings.lora.allowed_lora_dirs]
        try:
            folder = Path(path).resolve()
            targets = [folder, *((folder / name).resolve() for name in (CONFIG_FILE, WEIGHTS_FILE))]
            within = all(any(map(target.is_relative_to, roots)) for target in targets)
            if within or folder in self._preloaded_folders:
                return str(folder)
        except (OSError, RuntimeError, ValueError):  # a loop of links, or a NUL
            pass
        raise ApiError(
            "`lora_path` and its files must lie within a folder of --allowed-lora-dirs.",
            status=403,
            param="lora_path",
            code="permission_denied",
        )


def _error_body(error: ApiError) -> dict[str, Any]:
    return openai_error(error) | {"success": False, "error_message": error.message}
