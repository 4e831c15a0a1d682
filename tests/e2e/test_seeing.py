"""The dashboard in Chromium, /openapi.json, and the small routes that other servers' tools call."""

import json
import os
import re
import signal
from importlib.metadata import version

import httpx
import jsonschema
import pytest
from openapi_spec_validator import validate

from tests.harness.browser import Browser
from tests.harness.pictures import data_url, picture, saved
from tests.harness.probes import bearer, completion, scrape, stream
from tests.harness.server import Server, wait_until
from trunkline.gateway.app import build_app
from trunkline.shared.launch import GatewayLaunch
from trunkline.shared.metrics import GatewayMetrics
from trunkline.shared.settings import Settings
from trunkline.shared.settings.model import ModelSettings
from trunkline.shared.settings.store import StoreSettings

KEY, ADMIN = "key-of-alice", "key-of-admin"
MARKUP = "<img src=x onerror=document.title=1><b>bold</b>"
NAME = "<i>model</i>"


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ("--api-key", KEY, "--admin-api-key", ADMIN, "--served-model-name", NAME)
    with Server(tiny_model, *flags, "--device", "cpu", "--tokenizer-worker-num", 2) as server:
        yield server


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, headers=bearer(ADMIN), timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def openapi(http):
    return http.get("/openapi.json").json()


@pytest.fixture(scope="module")
def browser():
    with Browser() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    """The dashboard, past its key. Afterwards, nothing may have gone wrong or gone elsewhere."""
    if browser.run("location.pathname") != "/dashboard":
        browser.open(f"{server.url}/dashboard")
        wait_until(lambda: browser.text("#login") or browser.text("#workers"))
    if browser.text("#login"):
        log_in(browser, KEY)
    wait_until(lambda: browser.text("#workers"))
    yield browser
    for request in browser.seen("Network.requestWillBeSent"):
        assert re.match(f"{server.url}/[^?]*$|data:", request["request"]["url"])
        assert KEY not in request["request"]["url"]
    assert not browser.seen("Runtime.exceptionThrown")
    entries = [one["entry"] for one in browser.seen("Log.entryAdded")]
    assert not [entry for entry in entries if entry["source"] != "network"]  # as for a 401


def log_in(browser, key):
    browser.type(key)  # the field has the focus
    browser.press("Enter")


def ask(page, mode, text=None, tokens=300):
    page.run(f"document.querySelector('[value={mode}]').click(); byId('max-tokens').focus()")
    page.type(str(tokens))
    if text:
        page.run(f"byId('{mode}').focus()")
        page.type(text)
    page.press("Enter", control=True)
    wait_until(lambda: page.text("#send") == "Send")


def test_the_page_holds_no_data_and_admits_only_its_own_code(server):
    reply = httpx.get(f"{server.url}/dashboard")
    assert reply.status_code == 200
    assert not re.search(f"{NAME}|{KEY}|gateway-0", reply.text)
    policy = dict(
        part.split(" ", 1) for part in reply.headers["content-security-policy"].split("; ")
    )
    assert (policy["default-src"], policy["connect-src"]) == ("'none'", "'self'")
    assert all(one.startswith("'sha256-") for one in policy["script-src"].split())
    assert httpx.get(f"{server.url}/dashboard/state").status_code == 401


def test_only_a_right_key_opens_it_and_it_can_be_forgotten(page, server):
    page.open(f"{server.url}/dashboard/")
    wait_until(lambda: page.text("#workers"), "the tab to remember its key")
    with page.loading():
        page.run("byId('forget').click()")
    wait_until(lambda: page.text("#login"))
    log_in(page, "wrong-ключ")
    wait_until(lambda: "does not know" in page.text("#login"))
    assert not re.search("model|gateway|worker", page.text("body"))
    assert page.run("JSON.stringify([localStorage, document.cookie])") == '[{},""]'


def test_it_shows_every_process_and_the_load_as_it_happens(page, server):
    assert page.text("#model") == NAME
    wait_until(lambda: page.text("#health") == "Serving")
    pids = [re.search(r"process (\d+)", row[0])[1] for row in page.rows("#gateways")]
    assert pids == list(map(str, server.pids("gateway")))
    assert page.rows("#workers")[0][:4] == ["worker-0", "ready", "whole", "0"]

    def shows_traffic():
        with stream(server.url, 4, KEY) as finish:
            finish()
        figures = (
            page.text(f"#{name} .value") for name in ("throughput", "requests", "inter-token")
        )
        return all(re.search("[1-9]", figure) for figure in figures)

    wait_until(shows_traffic)
    assert re.match(r"[\d.]+ m?s", page.text("#first-token .value"))


def test_rates_ignore_processes_that_come_and_restart(page):
    readings = [[["a", {"n": 100}]], [["a", {"n": 130}], ["b", {"n": 900}]]]
    readings.append([["a", {"n": 5}], ["b", {"n": 910}]])
    script = f"""(() => {{
        const rates = new Rates(60);
        {json.dumps(readings)}.forEach((sources, at) => rates.add(2 * at, sources));
        return [60, 1].map((seconds) => rates.perSecond(["a", "b"], "n", seconds));
    }})()"""
    assert page.run(script) == [10, 5]
    found = page.run("[0.25, 0.5, 0.99].map((share) => percentile(share, [0, 2, 1, 1], [1, 2, 4]))")
    assert found == [1.5, 2, 4]


def test_a_prompt_is_answered(page):
    ask(page, "prompt", "Hello", tokens=5)
    assert re.match(r"Finished: length · \d+ tokens in, 5 out", page.text("#outcome"))
    assert page.run("byId('content').textContent")


def test_a_picture_is_chosen_pasted_and_removed(page, seeing, tmp_path):
    def sent(file):
        """How many images the worker got, and whether the page shows this file."""
        ask(page, "prompt", "What is this?", tokens=2)
        assert page.text("#outcome").startswith("Finished")
        shown = page.run("document.querySelector('#preview img')?.src ?? null")
        return len(seeing.worker.jobs()[-1].images), shown == (file and data_url(file))

    assert not page.text("#picture-field")  # this model takes none
    first, second = saved(picture(30, 50)), saved(picture(50, 30))
    (path := tmp_path / "a.png").write_bytes(first)
    earlier = len(page.events)
    try:
        page.open(f"{seeing.url}/dashboard")
        wait_until(lambda: page.text("#login"))
        log_in(page, seeing.keys[0])
        wait_until(lambda: page.text("#picture-field"))
        field = page.call("Runtime.evaluate", expression="byId('picture')")["result"]["objectId"]
        page.call("DOM.setFileInputFiles", files=[str(path)], objectId=field)
        assert sent(first) == (1, True)
        page.resize(320)
        assert page.run("document.documentElement.scrollWidth") <= 320
        page.resize(1280)
        page.run(f"""{{
            const clipboardData = new DataTransfer();
            const bytes = new Uint8Array({list(second)});
            clipboardData.items.add(new File([bytes], "b.png", {{ type: "image/png" }}));
            const paste = new ClipboardEvent("paste", {{ clipboardData, bubbles: true }});
            byId("prompt").dispatchEvent(paste);
        }}""")
        assert sent(second) == (1, True)
        page.run("byId('remove-picture').click()")
        assert sent(None) == (0, True)
    finally:
        page.open("about:blank")
        page.events[earlier:] = [
            e for e in page.events[earlier:] if "Network" not in str(e.get("method"))
        ]


def test_markup_in_an_answer_or_a_call_stays_text(page):
    ask(page, "schema", json.dumps({"const": MARKUP}))
    assert json.loads(page.text("#content")) == MARKUP
    parameters = {"properties": {"html": {"const": MARKUP}}, "required": ["html"]}
    parameters |= {"type": "object", "additionalProperties": False}
    ask(page, "tool", json.dumps({"name": "paint", "parameters": parameters}))
    name, _, arguments = page.text("#calls").partition(" ")
    assert (name, json.loads(arguments)) == ("paint", {"html": MARKUP})
    assert page.run("[document.querySelectorAll('img, b, i').length, document.title]") == [
        0,
        "Trunkline",
    ]


@pytest.mark.parametrize("how", ["escape in a field", "escape elsewhere", "stop", "stop, emptied"])
def test_an_answer_can_be_stopped(page, server, how):
    (worker,) = server.pids("worker")
    os.kill(worker, signal.SIGSTOP)  # so that the answer cannot end first
    try:
        page.run("byId('prompt').focus()")
        page.type("Hello")
        page.press("Enter", control=True)
        assert page.text("#send") == "Stop"
        if how == "stop, emptied":
            page.run("byId('prompt').value = ''")
        if how == "escape elsewhere":
            page.run("document.activeElement.blur()")
        if how.startswith("escape"):
            page.press("Escape")
        else:
            page.run("byId('send').click()")
        wait_until(lambda: page.text("#outcome") == "Stopped.", timeout=8)
    finally:
        os.kill(worker, signal.SIGCONT)
        page.run("byId('prompt').value = 'Hello'")


def test_a_mistake_is_named(page):
    ask(page, "schema", "{oops")
    assert page.text("#problem").startswith("The schema is not JSON")
    ask(page, "prompt", tokens=10**7)
    assert "maximum context length" in page.text("#problem")


def test_the_keyboard_reaches_every_control(page):
    page.run("document.querySelector('[value=prompt]').click(); byId('forget').focus()")
    page.press("Tab")
    page.press("ArrowRight")
    order = []
    for _ in range(7):
        page.press("Tab")
        order.append(page.run("document.activeElement.id"))
    assert order == ["prompt", "schema", "models", "max-tokens", "temperature", "send", "answer"]


def test_it_fits_a_phone_and_follows_the_colour_scheme(page):
    backgrounds = set()
    for width, scheme in ((320, "dark"), (1280, "light")):
        page.resize(width, scheme=scheme)
        assert page.run("document.documentElement.scrollWidth") <= width
        backgrounds.add(page.run("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_every_gateway_tells_the_same(server):
    def view(url):
        state = httpx.get(f"{url}/dashboard/state", headers=bearer(KEY)).json()
        (host,) = state["hosts"]
        gateways = [(one["pid"], one["health"], one["generations"]) for one in host["gateways"]]
        return gateways, host["counts"], host["first_token"], state["workers"]

    first, second = server.gateway_urls()
    wait_until(lambda: view(first) == view(second))


def test_openapi_is_valid_and_lists_exactly_the_mounted_routes(openapi, tiny_model, tmp_path):
    validate(openapi)
    settings = Settings(ModelSettings(str(tiny_model)), store=StoreSettings(data_dir=str(tmp_path)))
    app = build_app(GatewayLaunch(settings, str(tiny_model), 0, ()), GatewayMetrics())
    mounted = {(one.path_format, method) for one in app.routes for method in one.methods - {"HEAD"}}
    paths = openapi["paths"]
    described = {(path, method.upper()) for path in paths for method in paths[path]}
    assert described == mounted | {("/metrics", "GET")}


def test_real_requests_and_answers_fit_openapi(http, openapi):
    def fits(value, part):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.Draft202012Validator(schema | {"components": openapi["components"]}).validate(
            value
        )

    def call(method, path, body=None, **names):
        operation = openapi["paths"][path][method]
        reply = http.request(method, path.format(**names), json=body)
        if body:
            fits(body, operation["requestBody"])
        if reply.headers["content-type"] == "application/json":
            fits(reply.json(), operation["responses"]["200" if reply.is_success else "default"])
        return reply

    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    bodies = {
        "/v1/chat/completions": chat | {"logprobs": True},
        "/invocations": chat,
        "/v1/completions": completion(2, logprobs=1),
        "/v1/messages": chat | {"top_k": 3},
        "/v1/messages/count_tokens": chat,
        "/v1/responses/input_tokens": {"input": "Hi"},
        "/generate": {"text": "Hi", "sampling_params": {"max_new_tokens": 2, "temperature": 0}},
        "/v1/tokenize": {"prompt": ["a", "b"], "return_token_strs": True},
        "/v1/detokenize": {"tokens": [5]},
        "/abort_request": {"rid": "none"},
    }
    for path, body in bodies.items():
        assert call("post", path, body).is_success, path
    stored = call("post", "/v1/responses", {"input": "Hi", "max_output_tokens": 2}).json()
    file = http.post("/v1/files", data={"purpose": "batch"}, files={"file": b"{}"}).json()
    batch = call("post", "/v1/batches", {"input_file_id": file["id"], "endpoint": "/v1/messages"})
    ids = {"responses": stored["id"], "files": file["id"], "batches": batch.json()["id"]}
    for path in (path for path, methods in openapi["paths"].items() if "get" in methods):
        name = ids[path.split("/")[2]] if "{id}" in path else None
        assert call("get", path, id=name, model="default").is_success, path
    assert call("delete", "/v1/files/{id}", id=file["id"]).is_success
    assert call("delete", "/v1/responses/{id}", id=stored["id"]).is_success
    assert call("post", "/v1/completions", completion(2, n=0)).status_code == 400
    assert call("post", "/v1/messages", chat | {"top_p": 9}).status_code == 400


def test_the_routes_that_other_servers_tools_call(server, http):
    assert http.get("/version").json() == {"version": version("trunkline")}
    ids = http.post("/v1/tokenize", json={"prompt": "Hello there"}).json()["tokens"]
    assert http.post("/v1/detokenize", json={"tokens": ids}).json()["text"] == "Hello there"

    with stream(server.url, 6000, KEY):
        wait_until(lambda: http.get("/load").json() == {"server_load": 1})
    wait_until(lambda: http.get("/load").json() == {"server_load": 0})

    def cached():
        return sum(v for name, v in scrape(server.url, KEY).items() if "kv_cached" in name)

    http.post("/v1/completions", json=completion(1, prompt=list(range(100, 140))))
    wait_until(cached)
    assert http.post("/reset_prefix_cache").is_success
    wait_until(lambda: not cached())


def test_it_shows_a_lost_worker_and_a_lost_server(page, server):
    """Last, since it ends the server."""
    os.kill(*server.pids("worker"), signal.SIGKILL)
    wait_until(lambda: page.text("#health") == "No worker")
    assert page.rows("#workers")[0][1] == "connecting"
    server.close()
    wait_until(lambda: page.text("#health") == "Unreachable")
