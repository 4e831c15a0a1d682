"""Writes the operations as an OpenAPI 3.1 document."""

import asyncio
import functools
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from starlette.routing import Route

from trunkline.gateway.api.base.exchange import Exchange, route
from trunkline.gateway.api.openapi.operations import OPERATIONS, Operation
from trunkline.gateway.http.access import ADMIN_PREFIXES, OPEN_PATHS
from trunkline.protocol.answers import Error
from trunkline.protocol.openai import Json
from trunkline.shared.version import release

_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_ABOUT = (
    "A key is needed only if the server has some. A null field is an absent one, and most unknown "
    "fields are ignored. Streams are server-sent events in each vendor's format."
)
_ADMIN = "Needs the admin key or, if the server has none, a client on its own machine."


def routes(path_prefix: str) -> list[Route]:
    return [route("/openapi.json", functools.partial(_serve, path_prefix), ["GET"])]


async def _serve(path_prefix: str, exchange: Exchange) -> None:
    servers = [{"url": path_prefix or "/"}]
    await exchange.reply(await asyncio.to_thread(document) | {"servers": servers})


@functools.cache
def document() -> Json:
    schemas = _Schemas([Error, *_types()])
    paths: dict[str, Json] = {}
    for tag, operations in OPERATIONS.items():
        for operation in operations:
            methods, *names = operation.routes.split()
            for path in names:
                for method in methods.lower().split(","):
                    described = _describe(operation, method, path, schemas)
                    paths.setdefault(path, {})[method] = {"tags": [tag], **described}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Trunkline", "version": release(), "description": _ABOUT},
        "tags": [{"name": tag} for tag in OPERATIONS],
        "security": [{name: []} for name in _SCHEMES],
        "paths": paths,
        "components": {"schemas": schemas.components, "securitySchemes": _SCHEMES},
    }


class _Schemas:
    """Made together, so that two types of one name get different names."""

    def __init__(self, types: list[Any]) -> None:
        template = "#/components/schemas/{name}"
        schemas, self.components = msgspec.json.schema_components(types, ref_template=template)
        self.of: dict[Any, Json] = dict(zip(types, schemas, strict=True))

    def fields(self, shape: type) -> Json:
        return dict(self.components[self.of[shape]["$ref"].rpartition("/")[2]]["properties"])


def _types() -> Iterator[Any]:
    for operations in OPERATIONS.values():
        for operation in operations:
            yield from operation.body
            if operation.query:
                yield operation.query
            if not isinstance(operation.answer, str):
                yield operation.answer


def _describe(operation: Operation, method: str, path: str, schemas: _Schemas) -> Json:
    answer = operation.answer
    content = {answer: {}} if isinstance(answer, str) else _json(schemas.of[answer])
    if operation.streams:
        content["text/event-stream"] = {}
    described: Json = {
        "operationId": "_".join([method, *re.findall(r"\w+", path)]),
        "summary": operation.summary,
        "responses": {
            str(operation.status): {"description": "The answer.", "content": content},
            "default": {"description": "An error.", "content": _json(schemas.of[Error])},
        },
    }
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", path)
    ]
    if operation.query:
        fields = schemas.fields(operation.query).items()
        parameters += [{"name": name, "in": "query", "schema": one} for name, one in fields]
    if parameters:
        described["parameters"] = parameters
    if parts := [schemas.of[part] for part in operation.body]:
        body = parts[0] if len(parts) == 1 else {"allOf": parts}
        taken = {"multipart/form-data": {"schema": body}} if operation.form else _json(body)
        described["requestBody"] = {"required": True, "content": taken}
    if path in OPEN_PATHS:
        described["security"] = []
    elif path.startswith(ADMIN_PREFIXES):
        described["description"] = _ADMIN
    return described


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}
