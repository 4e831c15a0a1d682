"""No body gets a 5xx, breaks a stream or ends a process: each value of a full body is spoilt."""

import json
import random

import pytest

from tests.harness.dialects import CITY

ODD = [None, True, -1, 0, 1.0, 1.5, 1e-40, 1e308, 2**63, 2**70, "", "nan", "9" * 30, "\0", "\ud800"]
ODD += ["x" * 1100, [], [[]], [None], [""], [-1], [{}], {}, {"type": "x"}, {"type": None}]
TEXT = {"type": "text", "text": "Hi"}
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 1, "stop": ["x"]}
NAMESPACE = {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "g"}]}
REFERENCE = {"type": "tool_reference", "tool_name": "f"}
BODIES = {
    "/v1/responses": {
        "model": "default",
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "id": "m", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "1", "status": "completed"},
            {"type": "additional_tools", "tools": [NAMESPACE]},
            {
                "type": "custom_tool_call",
                "call_id": "d",
                "name": "g",
                "namespace": "n",
                "input": "a",
            },
            {
                "type": "custom_tool_call_output",
                "call_id": "d",
                "output": [{"type": "input_image"}],
            },
        ],
        "tools": [{"type": "function", "name": "f", "parameters": {}, "strict": False}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]},
        "text": {"format": {"type": "json_schema", "name": "n", "schema": CITY}},
        "reasoning": {"effort": "low"},
        "metadata": {"k": "v"},
        "include": [],
        "top_logprobs": 1,
        "previous_response_id": None,
        "background": False,
        "stream": True,
        "max_output_tokens": 1,
        **SAMPLING,
    },
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": "Hi"},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm"},
                    {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "c", "content": [TEXT, REFERENCE]}
                ],
            },
        ],
        "tools": [{"name": "f", "description": "d", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "output_config": {"effort": "low", "format": None},
        "stop_sequences": ["y"],
        "stream": False,
        "max_tokens": 1,
        **SAMPLING,
    },
    "/generate": {
        "input_ids": [[1, 2], [3]],
        "sampling_params": [{"max_new_tokens": 1, "min_new_tokens": 0, "sampling_seed": 1, "n": 1}]
        * 2,
        "rid": ["a", "b"],
        "return_logprob": True,
        "logprob_start_len": 0,
        "top_logprobs_num": 1,
        "priority": 1,
        "extra_key": "salt",
        "stream": True,
    },
    "/tokenize": {"prompt": ["Hi"], "add_special_tokens": True, "return_token_strs": True},
    "/detokenize": {"tokens": [[1, 2]], "skip_special_tokens": False, "model": "default"},
    "/abort_request": {"rid": "a", "abort_all": False},
}
LENGTHS = ("max_output_tokens", "max_tokens", "max_new_tokens")


def places(value, path=()):
    inner = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, child in inner:
        yield (*path, key)
        yield from places(child, (*path, key))


def spoilt(body, path, value):
    body = parent = json.loads(json.dumps(body))
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return body


@pytest.mark.parametrize("route", BODIES)
def test_spoilt_bodies(server, one, route):
    processes, seeded = server.processes(), random.Random(0)
    assert one.http.post(route, json=BODIES[route]).status_code == 200
    for path in places(BODIES[route]):
        for value in seeded.sample(ODD, 4):
            body = spoilt(BODIES[route], path, value)
            if path[-1] in LENGTHS or path[0] == "sampling_params":
                body["timeout"] = 0.2  # it may have lost its length limit
            reply = one.http.post(route, content=json.dumps(body))
            assert reply.status_code < 500, (path, value, reply.text)
            assert "The server failed" not in reply.text, (path, value)
            assert reply.status_code == 200 or reply.json()["error"]["message"]
    assert server.processes() == processes
