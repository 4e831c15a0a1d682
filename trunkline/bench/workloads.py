"""The kinds of load, and the seeded requests that stand for them."""

import functools
import random
from dataclasses import dataclass, field

from trunkline.bench.client import BadAnswer, Json, Reply
from trunkline.bench.pictures import new_picture
from trunkline.bench.schemas import ORDER, TICKET, check_cut_off, endless, new_record
from trunkline.bench.text import prose


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int  # in a counted run
    prompt_tokens: int  # each prompt draws 0.5x to 1.5x of this
    max_tokens: int  # likewise
    exact: bool = False  # both lengths are as given
    shared_tokens: int = 0  # in the system prompt
    system_prompts: int = 8
    turns: int = 1  # each turn sends the conversation so far and a new question
    item: Json | None = None  # answers are lists of this schema
    new_schemas: bool = False  # in place of `item`, each request has a schema of its own
    picture_side: int = 0  # a new square JPEG precedes each question, and `max_tokens` is exact
    again: bool = False  # each picture gets a second question, and only that one is measured
    texts: int = 0  # in each request to a pooling model; they are all `prompt_tokens` long
    route: str = "/chat/completions"
    sampling: Json = field(default_factory=dict)
    beside: "Workload | None" = None  # sent meanwhile, and reported apart


STANDARD = {
    "single": Workload(1, 6, 128, 256),
    "chat": Workload(64, 256, 1024, 256, sampling={"top_p": 0.9}),
    "batch": Workload(256, 1024, 256, 256),
    "qps": Workload(512, 8192, 48, 16),
    "agent": Workload(128, 2048, 64, 32, shared_tokens=8000),
    "free": Workload(256, 1024, 64, 128),
    "json": Workload(256, 1024, 64, 128, item=ORDER),
}
IMAGES = {  # for a model that sees
    "image": Workload(64, 256, 16, 64, picture_side=1024),
    "image-first": Workload(1, 16, 16, 64, picture_side=1024),
    "image-again": Workload(1, 16, 16, 64, picture_side=1024, again=True),
}
POOLING = {  # the first for each route is its usual one
    "embed": Workload(32, 1024, 50, 0, texts=32, route="/embeddings"),
    "embed-one": Workload(256, 16384, 50, 0, texts=1, route="/embeddings"),
    "embed-long": Workload(32, 512, 500, 0, texts=8, route="/embeddings"),
    "rerank": Workload(16, 256, 200, 0, texts=32, route="/rerank"),
    "classify": Workload(32, 1024, 50, 0, texts=32, route="/classify"),
}
QUERY_TOKENS = 12
WORKLOADS = STANDARD | {
    # The same kinds with other lengths, concurrencies, schemas and sampling values.
    "chat-b": Workload(
        24, 192, 600, 150, sampling={"temperature": 1.0, "top_k": 40, "frequency_penalty": 0.3}
    ),
    "batch-b": Workload(160, 1280, 400, 100, sampling={"temperature": 0.0}),
    "qps-b": Workload(300, 6000, 20, 28, sampling={"top_p": 0.95, "min_p": 0.02}),
    "agent-b": Workload(80, 1280, 150, 50, shared_tokens=3500, system_prompts=5),
    "json-b": Workload(100, 600, 200, 90, item=TICKET, sampling={"temperature": 1.0}),
    "schemas": Workload(64, 2048, 64, 64, new_schemas=True),
    "turns": Workload(64, 640, 200, 64, shared_tokens=500, turns=5),
    "long": Workload(8, 64, 8000, 64),
    "streams": Workload(16, 64, 64, 128),
    "pause": Workload(16, 64, 64, 128, beside=Workload(1, 8, 16000, 2)),
    # The lengths in and out of TensorRT-LLM's published table.
    "128-128": Workload(2048, 6144, 128, 128, exact=True),
    "1000-1000": Workload(448, 448, 1000, 1000, exact=True),
    "2048-128": Workload(256, 512, 2048, 128, exact=True),
    **IMAGES,
}


@functools.cache
def system_prompts(tokens: int, count: int) -> tuple[str, ...]:
    return tuple(prose(random.Random(k), tokens) or "Be brief." for k in range(count))


def chat_request(model: str, messages: list[Json], max_tokens: int) -> Json:
    return {
        "model": model,
        "messages": messages,
        "max_tokens": max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
        "chat_template_kwargs": {"enable_thinking": False},
    }


class Requests:
    """An endless, seeded supply of one workload's request bodies."""

    def __init__(self, load: Workload, model: str, seed: str) -> None:
        self._load, self._model, self._rng = load, model, random.Random(seed)
        self._systems = system_prompts(load.shared_tokens, load.system_prompts)
        self._options: Json = {"temperature": 0.7, "top_p": 1.0} | load.sampling
        if load.item is not None:
            self._options |= _list_of(load.item)
        elif not load.new_schemas:
            self._options["ignore_eos"] = True

    def next(self, history: list[Json] | None = None) -> Json:
        load, rng = self._load, self._rng
        if load.texts:
            return self._texts()
        question: str | list[Json] = self._question()
        if load.picture_side:
            picture = {"url": new_picture(rng, load.picture_side)}
            question = [{"type": "image_url", "image_url": picture}, _text_part(question)]
        history = history or [{"role": "system", "content": rng.choice(self._systems)}]
        messages = [*history, {"role": "user", "content": question}]
        max_tokens = self._length(load.max_tokens) or 1
        max_tokens = load.max_tokens if load.picture_side else max_tokens
        own = _list_of(new_record(rng)) if load.new_schemas else {}
        return chat_request(self._model, messages, max_tokens) | self._options | own

    def again(self, body: Json) -> Json:
        """The same request, with another question about its picture."""
        *history, asked = body["messages"]
        content = [asked["content"][0], _text_part(self._question())]
        return body | {"messages": [*history, asked | {"content": content}]}

    def remainder(self) -> Json:
        """A request as short as what is left of one picked at a random moment of a long run."""
        if self._load.texts:
            return self._texts()
        longest, rng = 1.5 * self._load.max_tokens, self._rng
        while rng.uniform(0, longest) > (body := self.next())["max_tokens"]:
            pass  # a request is the likelier to be picked the longer it runs
        return body | {"max_tokens": rng.randint(1, body["max_tokens"])}

    def _texts(self) -> Json:
        load, rng = self._load, self._rng
        texts = [prose(rng, load.prompt_tokens) for _ in range(load.texts)]
        body: Json = {"model": self._model, "truncate_prompt_tokens": -1}
        if load.route == "/rerank":
            query = prose(rng, QUERY_TOKENS)
            return body | {"query": query, "documents": texts, "return_documents": False}
        packed = {"encoding_format": "base64"} if load.route == "/embeddings" else {}
        return body | {"input": texts} | packed

    def _question(self) -> str:
        return prose(self._rng, self._length(self._load.prompt_tokens))

    def _length(self, mean: int) -> int:
        return mean if self._load.exact else round(mean * self._rng.uniform(0.5, 1.5))


def _text_part(text: object) -> Json:
    return {"type": "text", "text": text}


def _list_of(item: Json) -> Json:
    spec = {"name": "orders", "schema": endless(item)}
    return {"response_format": {"type": "json_schema", "json_schema": spec}}


def check_text(reply: Reply, tokens: int, load: Workload, body: Json) -> None:
    text = reply.text()
    if len(text) < tokens / 2 and not reply.has_reasoning():
        raise BadAnswer(f"{tokens} tokens counted but {len(text)} characters sent")
    if load.item is not None or load.new_schemas:
        check_cut_off(text, body["response_format"]["json_schema"]["schema"]["items"])
