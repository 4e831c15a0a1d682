"""Finds out how to talk to the server at a URL: its model, and the fields that it takes."""

import sys
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

from trunkline.bench.client import FAILURES, Address, BadAnswer, Json, Reply, fetch
from trunkline.bench.driver import ALWAYS, Target
from trunkline.bench.samples import take_pooled
from trunkline.bench.workloads import POOLING, Requests, Workload

# Which OpenAI does not have.
_EXTRAS = ("chat_template_kwargs", "ignore_eos", "min_p", "top_k", "truncate_prompt_tokens")


class Unusable(Exception):
    """The server cannot be loaded. The message says why."""


class Endpoint:
    def __init__(self, url: str, key: str) -> None:
        """`url` is a base URL as OpenAI's SDK takes it. One without a path gets `/v1`."""
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError as error:
            raise Unusable(f"the URL is malformed: {error}") from None
        if parts.scheme not in ("http", "https") or not parts.hostname or " " in url:
            raise Unusable("the URL must look like http://HOST:PORT/v1")
        if parts.username:
            raise Unusable("the URL cannot hold a name or a password; use --api-key")
        if not (key.isascii() and key.isprintable()):
            raise Unusable("the API key must be printable ASCII")
        self.address = Address(parts.hostname, port, parts.scheme == "https", key)
        self._root = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._query = parts.query and f"?{parts.query}"
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}"  # a query may hold a secret
        self.usual_workload: str | None = None  # once `first_model` has found a pooling model

    def path(self, route: str) -> str:
        return f"{self._root}{route}{self._query}"

    def first_model(self, limit: float) -> str:
        reply = self._fetch("/models", None, limit)
        try:
            reply.require_ok()
            card = reply.json()["data"][0]
            routes = [route.removeprefix("/v1") for route in card.get("routes") or ()]
            usual = (name for route in routes for name in POOLING if POOLING[name].route == route)
            self.usual_workload = next(usual, None)
            return str(card["id"])
        except FAILURES as error:
            raise Unusable(f"{self.url} lists no model ({error!r}); give --model") from None

    def target(self, model: str, load: Workload, extra: Json, patience: float) -> Target:
        """Sends one short request, and a plainer one if the server refuses that."""
        sample = Requests(replace(load, prompt_tokens=8, shared_tokens=0), model, "").next()
        if not load.texts:
            sample["max_tokens"] = 4
        reword = partial(_merged, extra)
        reply = self._fetch(load.route, reword(sample), patience)
        if refused := reply.status in (400, 422):
            reword = partial(_standard, extra)
            reply = self._fetch(load.route, reword(sample), patience)
        try:
            reply.require_ok()
            if load.texts:
                take_pooled(reply, ALWAYS, load.texts)
            else:
                reply.usage()
        except FAILURES as error:
            problem = str(error) if isinstance(error, BadAnswer) else repr(error)
            raise Unusable(f"{self.url} failed a first request: {problem!r}") from None
        if refused and not load.texts:
            note = "The server takes only OpenAI's own fields, so answers may end early."
            print(note, file=sys.stderr)
        path = self.path(load.route)
        return Target(self.address, model, patience=patience, path=path, reword=reword)

    def _fetch(self, route: str, body: Json | None, limit: float) -> Reply:
        try:
            reply = fetch(self.address, self.path(route), body, limit=limit)
        except (OSError, UnicodeError) as error:
            raise Unusable(f"cannot reach {self.url}: {str(error) or 'timed out'}") from None
        if reply.status in (401, 403):
            raise Unusable(f"{self.url} answered {reply.status}; check --api-key")
        return reply


def _merged(extra: Json, body: Json) -> Json:
    return {name: value for name, value in (body | extra).items() if value is not None}


def _standard(extra: Json, body: Json) -> Json:
    renamed = {"max_tokens": None, "max_completion_tokens": body.get("max_tokens")}
    return _merged(dict.fromkeys(_EXTRAS) | renamed | extra, body)
