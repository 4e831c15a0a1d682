"""A tiny random model that calls tools and thinks when asked, behind two gateways and two keys."""

from types import SimpleNamespace

import anthropic
import httpx
import pytest
from starlette.responses import RedirectResponse
from tokenizers import Tokenizer

from tests.harness import tool_server
from tests.harness.server import Server, wait_until
from tests.harness.tool_server import Served

TEMPLATE = r"""
{%- if tools %}<|start_of_role|>system<|end_of_role|><tools>
{%- for tool in tools %}{{ tool | tojson }}{% endfor %}</tools>
Call one as <tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call><|end_of_text|>
{%- endif %}
{%- for message in messages %}<|start_of_role|>{{ message.role }}<|end_of_role|>
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|end_of_text|>
{%- endfor %}
{%- if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>
{{- '<think>' if enable_thinking else '<think></think>' }}
{%- endif %}"""


class Door:
    """Clients that reach one gateway alone, with one key."""

    def __init__(self, server, url, key):
        self.openai = server.openai(url, key)
        self.responses = self.openai.responses
        self.messages = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0).messages
        self.http = httpx.Client(base_url=url, headers={"x-api-key": key}, timeout=120)

    def post(self, path, **body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def wait_for_idle_workers(self):
        def running():
            workers = self.http.get("/admin/workers").json()["workers"]
            return sum(worker["load"].get("running", 0) for worker in workers)

        wait_until(lambda: not running(), "the workers to drop their requests", timeout=10)

    def chat(self, messages, **fields):
        """The same conversation in the dialect that is checked against transformers."""
        fields = {"max_tokens": 6, "temperature": 0} | fields
        return self.openai.chat.completions.create(model="default", messages=messages, **fields)


@pytest.fixture(scope="session")
def tools():
    """MCP servers, and the flags that name them. `spare` is down, and `moved` points to `calc`."""
    log = []
    with (
        Served(lambda: tool_server.calculator(log).streamable_http_app()) as calc,
        Served(lambda: tool_server.python().sse_app()) as python,
        Served(lambda: tool_server.browser().streamable_http_app()) as browser,
        Served(lambda: RedirectResponse(f"http://127.0.0.1:{calc.port}/mcp")) as moved,
    ):
        with Served(
            lambda: tool_server.calculator(log).streamable_http_app(json_response=True)
        ) as spare:
            pass
        named = {"calc": calc, "spare": spare, "moved": moved}
        flags = [
            f"{name}=http://127.0.0.1:{one.port}/mcp?key=SECRET" for name, one in named.items()
        ]
        flags = ["--tool-server", *flags, f"127.0.0.1:{python.port}"]
        browser_flags = ["--tool-server", f"browser=http://127.0.0.1:{browser.port}/mcp"]
        yield SimpleNamespace(log=log, spare=spare, flags=flags, browser_flags=browser_flags)


@pytest.fixture(scope="session")
def server(tiny_model, tools, tmp_path_factory):
    template = tmp_path_factory.mktemp("dialects") / "template.jinja"
    template.write_text(TEMPLATE)
    flags = ["--device", "cpu", "--tokenizer-worker-num", 2, "--chat-template", template]
    flags += ["--api-key", "ann-key", "bob-key", "--admin-api-key", "admin-key"]
    flags += ["--max-tool-calls", 3, "--tool-timeout", 4, "--tool-result-characters", 100]
    flags += ["--background-lease-seconds", 4]
    with Server(tiny_model, *flags, *tools.flags) as server:
        yield server


@pytest.fixture(scope="session")
def doors():
    """`doors(server, key)` gives a door to each of the server's gateways."""
    return lambda server, key="-": [Door(server, url, key) for url in server.gateway_urls()]


@pytest.fixture(scope="session")
def one(server, doors):
    return doors(server, "ann-key")[0]


@pytest.fixture(scope="session")
def other(server, doors):
    return doors(server, "ann-key")[1]


@pytest.fixture(scope="session")
def stranger(server, doors):
    return doors(server, "bob-key")[1]


@pytest.fixture(scope="session")
def admin(server, doors):
    return doors(server, "admin-key")[1]


@pytest.fixture(scope="session")
def asking(tiny_model):
    """A request that must call `name` first, and then leans as `bias` says."""
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))

    def fields(name, label="calc", bias=None, extra=(), **more):
        bias = {"<|end_of_text|>": 50} if bias is None else bias  # ends as soon as it may
        tool = {"type": "mcp", "server_label": label}
        biases = {tokenizer.token_to_id(token): value for token, value in bias.items()}
        return {
            "model": "default",
            "input": "Add two digits.",
            "tools": [tool | {"allowed_tools": [name]}],
            "tool_choice": tool | {"name": name},
            "extra_body": {"seed": 1, "logit_bias": biases, **dict(extra)},
        } | more

    return fields
