"""A response and its output items, as clients see them."""

import re
from typing import Any

import orjson

from trunkline.gateway.api.responses.items import CLIENT_CALLS, ID_PREFIXES, SERVER_ITEMS
from trunkline.gateway.api.responses.server_tools import call_fields
from trunkline.gateway.prompt.arguments import whole_object
from trunkline.protocol.stored import Block, Response, TokenCounts

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9a-f]{4,8}")


def item_id(response: Response, index: int) -> str:
    """It contains the response's id, so that a reference to the item needs no index of items."""
    prefix = ID_PREFIXES[response.blocks[index].type]
    return f"{prefix}_{response.id.removeprefix('resp_')}{index:04x}"


def response_id_of(item: str) -> str | None:
    match = _ITEM_ID.fullmatch(item)
    return f"resp_{match[1]}" if match else None


def response_object(response: Response) -> dict[str, Any]:
    failure, cut_off = response.failure, response.status == "incomplete"
    return {
        "id": response.id,
        "object": "response",
        "created_at": response.created_at,
        "completed_at": response.completed_at,
        "status": response.status,
        "error": {"code": failure.code, "message": failure.message} if failure else None,
        "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
        "output": output_items(response),
        "usage": _usage(response.usage) if response.usage else None,
        **({"weight_version": response.weight_version} if response.weight_version else {}),
        **response.echo,
    }


def output_items(response: Response) -> list[dict[str, Any]]:
    return [output_item(response, index) for index in range(len(response.blocks))]


def output_item(response: Response, index: int) -> dict[str, Any]:
    block, item = response.blocks[index], opened_item(response, index)
    if block.type in SERVER_ITEMS:
        if block.output is not None:
            item["status"] = "failed" if block.failed else "completed"
        elif response.status != "in_progress":
            item["status"] = "incomplete"
        return item | call_fields(block)
    if index < len(response.blocks) - 1 or response.status == "completed":
        item["status"] = "completed"
    elif response.status != "in_progress":
        item["status"] = "incomplete"
    if block.type in CLIENT_CALLS:
        return item | _client_call(block, "".join(block.deltas))
    return item | {"content": [content_part(block)]}


def opened_item(response: Response, index: int) -> dict[str, Any]:
    """The item as it was before its first delta."""
    block = response.blocks[index]
    head = {"type": block.type, "id": item_id(response, index), "status": "in_progress"}
    if block.type in SERVER_ITEMS:
        return head | call_fields(Block(block.type, name=block.name, label=block.label))
    if block.type in CLIENT_CALLS:
        return head | _client_call(block, "")
    if block.type == "reasoning":
        return {**head, "summary": [], "content": []}
    return {**head, "role": "assistant", "content": []}


def _client_call(block: Block, text: str) -> dict[str, Any]:
    if block.type == "tool_search_call":
        arguments = orjson.loads(whole_object(text))
        return {"call_id": block.call_id, "execution": "client", "arguments": arguments}
    field = "input" if block.type == "custom_tool_call" else "arguments"
    namespace = {"namespace": block.namespace} if block.namespace else {}
    return {"call_id": block.call_id, "name": block.name, **namespace, field: text}


def content_part(block: Block) -> dict[str, Any]:
    text = "".join(block.deltas)
    if block.type == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": block.logprobs}


def _usage(counts: TokenCounts) -> dict[str, Any]:
    return {
        "input_tokens": counts.input,
        "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
        "output_tokens": counts.output,
        "output_tokens_details": {"reasoning_tokens": counts.reasoning},
        "total_tokens": counts.input + counts.output,
    }
