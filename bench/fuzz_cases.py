"""The fuzzer's requests, which combine fields near their limits, and the right answer to each."""

import random
import re
from dataclasses import dataclass, field
from typing import Any

import orjson

from bench.two_keys import COMPLETIONS, object_schema
from trunkline.bench.client import CHAT, BadAnswer, Json, Reply
from trunkline.bench.text import prose

RESPONSES, MESSAGES, GENERATE = "/v1/responses", "/v1/messages", "/generate"
_ROUTES = (CHAT, COMPLETIONS, GENERATE) * 2 + (RESPONSES, MESSAGES)
# A field just past its limit, and the name that the refusal must give.
_TOO_MUCH: list[tuple[Json, str]] = [
    ({"n": 129}, "n"),
    ({"stop": ["x"] * 65}, "stop"),
    ({"stop": ["x" * 1025]}, "stop"),
    ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "logit_bias"),
    ({"cache_salt": "x" * 1025}, "cache_salt"),
    ({"ignored": "x" * 2**24}, "16 MiB"),
    ({"ignored": [0] * 1_100_001}, "values"),
]
# Limits on a product of fields, which only the server can work out.
_PRODUCTS = re.compile(
    r"maximum context length|--max-\w+-memory-mb|did not compile within|JSON values"
)
_NO_TOKEN = b"No token can continue"  # its stop tokens may be all that its grammar allows


@dataclass
class Case:
    index: int
    path: str = ""
    body: Json = field(default_factory=dict)
    choices: int = 1
    max_tokens: int = 1
    stops: list[str] = field(default_factory=list)  # that no text may hold
    logprobs: bool = False
    refusal: str = ""  # a word of the error that it must get
    leaves_after: float | None = None  # seconds; its work has no bound but the limits
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"case {self.index}: {self.path} {' '.join(self.notes)}"


class Cases:
    """Each depends on the seed and its index alone. `work` bounds the tokens that it computes."""

    def __init__(self, seed: str, work: int, context: int, dashes: int) -> None:
        self._seed, self._work, self._context, self._dashes = seed, work, context, dashes

    def make(self, index: int) -> Case:
        rng = self._rng = random.Random(f"{self._seed}-{index}")
        case = self._case = Case(index, rng.choice(_ROUTES))
        many = case.path in (COMPLETIONS, GENERATE)
        n = self._pick("n", 128) if many or case.path == CHAT else 1
        prompts = self._pick("prompts", 1024 // n) if many else 1
        case.choices, work = n * prompts, self._work
        if rng.random() < 0.15:
            case.leaves_after, work = rng.uniform(0.1, 8), 2**24
        longest = min(self._context - 64, work // 2 // prompts, 2**20 // prompts)
        length = self._pick("prompt_tokens", longest)
        room = min(self._context - length - 64, work // 2 // max(case.choices, 16))
        case.max_tokens = self._pick("max_tokens", room)
        top = self._pick("top_logprobs", 20) if rng.random() < 0.4 else None
        case.logprobs = top is not None

        sampling = self._sampling() | self._format() | {"n": n}
        spoilt, case.refusal = rng.choice(_TOO_MUCH) if rng.random() < 0.08 else ({}, "")
        if case.path == COMPLETIONS:
            echo = self._flag("echo")
            case.stops = [] if echo else case.stops
            own = {"prompt": self._prompts(prompts, length), "logprobs": top, "echo": echo}
            body = sampling | own | {"max_tokens": case.max_tokens}
        elif case.path == GENERATE:
            texts = self._prompts(prompts, length)
            sampling |= {"max_new_tokens": case.max_tokens} | spoilt
            body = {"text" if isinstance(texts[0], str) else "input_ids": texts}
            body |= {"sampling_params": sampling, "return_logprob": case.logprobs}
            body |= {"top_logprobs_num": top, "logprob_start_len": self._flag("echo") - 1}
        else:
            body = sampling | self._conversation(length, top)
        case.body = body | self._ballast() | {"stream": self._flag("stream"), "model": "default"}
        case.body |= {} if case.path == GENERATE else spoilt
        case.notes += [f"over:{name}" for name in spoilt]
        return case

    def _pick(self, name: str, most: int) -> int:
        """The least, the most, or any order of magnitude between."""
        most = max(most, 1)
        value = self._rng.choice([1, most, round(most ** self._rng.random())])
        self._case.notes.append(f"{name}={value}")
        return int(value)

    def _flag(self, name: str, chance: float = 0.4) -> bool:
        if chosen := self._rng.random() < chance:
            self._case.notes.append(name)
        return chosen

    def _sampling(self) -> Json:
        rng = self._rng
        fields: Json = {"seed": rng.getrandbits(63), "ignore_eos": self._flag("ignore_eos")}
        if self._flag("stop"):
            count, length = self._pick("stops", 64), self._pick("stop_length", 1024)
            places = [rng.randrange(length) for _ in range(count)]
            fields["stop"] = ["-" * at + "x" + "-" * (length - at - 1) for at in places]
            self._case.stops = fields["stop"]
        if self._flag("bias"):
            ids = range(self._pick("biases", 1023))
            fields["logit_bias"] = {str(id_): rng.uniform(-5, 5) for id_ in ids}
            fields["logit_bias"][str(self._dashes)] = rng.choice([6, 100])
        if self._flag("penalties"):
            fields |= {"frequency_penalty": 2, "repetition_penalty": 10, "top_p": 0.5, "min_p": 0.1}
        if self._flag("stop_ids", 0.2):
            fields["stop_token_ids"] = rng.sample(range(1000), 60)
        if self._flag("salt", 0.2):
            fields["cache_salt"] = rng.randbytes(512).hex()
        return fields

    def _format(self) -> Json:
        if not self._flag("format", 0.3):
            return {}
        rng, self._case.stops = self._rng, []
        match rng.randrange(4):
            case 0:
                return {"json_schema": object_schema(rng, self._pick("properties", 2000))}
            case 1:
                return {"regex": f"[a-z -]{{1,{self._pick('repeats', 5000)}}}"}
            case 2:
                return {"guided_choice": [prose(rng, 4) for _ in range(self._pick("words", 5000))]}
        text = "".join(rng.choices("abcdefgh ", k=self._pick("grammar_bytes", 1_000_000)))
        ebnf = f'root ::= "{text[:4096]}"\n# {text[4096:]}'  # a longer literal compiles for seconds
        return rng.choice([{"ebnf": ebnf}, {"json_schema": {"const": text}}])

    def _prompts(self, count: int, length: int) -> list[Any]:
        if self._flag("ids"):
            return [self._rng.choices(range(100, 1000), k=length) for _ in range(count)]
        return [prose(self._rng, max(length // 2, 1)) for _ in range(count)]

    def _conversation(self, length: int, top: int | None) -> Json:
        rng, case = self._rng, self._case
        turns = self._pick("messages", 16383 if case.leaves_after else length // 8) | 1
        roles = [("user", "assistant")[k % 2] for k in range(turns)]
        messages = [{"role": r, "content": prose(rng, max(length // 2 // turns, 1))} for r in roles]
        tools: list[Json] = []
        if "format" not in case.notes and self._flag("tools", 0.3):
            count = self._pick("tool_count", 512 if case.leaves_after else length // 64)
            key = "input_schema" if case.path == MESSAGES else "parameters"
            tools = [{"name": f"tool{k}", key: object_schema(rng, 2)} for k in range(count)]
            case.stops = []
        if case.path == MESSAGES:
            return {"messages": messages, "tools": tools, "max_tokens": case.max_tokens}
        if case.path == RESPONSES:
            own = {"input": messages, "max_output_tokens": case.max_tokens, "top_logprobs": top}
            return own | {"tools": [{"type": "function"} | tool for tool in tools]}
        functions = [{"type": "function", "function": tool} for tool in tools] or None
        own = {"messages": messages, "tools": functions, "max_tokens": case.max_tokens}
        return own | {"logprobs": case.logprobs, "top_logprobs": top}

    def _ballast(self) -> Json:
        """A field that only the parser reads."""
        if not self._flag("ballast", 0.25):
            return {}
        match self._rng.randrange(4):
            case 0:
                return {"ignored": "é\n" * self._pick("characters", 2_000_000)}
            case 1:
                return {"ignored": [[]] * self._pick("lists", 300_000)}
            case 2:
                return {"ignored": {f"k{k}": k for k in range(self._pick("keys", 200_000))}}
        nested: list[Any] = []
        for _ in range(self._pick("levels", 125)):
            nested = [nested]
        return {"ignored": nested}


def check(case: Case, reply: Reply) -> None:
    """Raises `BadAnswer` unless it is whole and within its request, or a refusal with its cause."""
    if {"format", "tools"} & {*case.notes} and "stop_ids" in case.notes and _NO_TOKEN in reply.body:
        _expect(reply.status in (200, 422), "the request's own fault is called the server's")
    elif reply.status != 200:
        message = reply.json()["error"]["message"]
        named = case.refusal and case.refusal in message
        too_much = reply.status in (400, 413) and (named or _PRODUCTS.search(message))
        if not too_much and reply.status != 429:
            reply.require_ok()
    elif case.refusal:
        raise BadAnswer(f"it is over the limit of {case.refusal}, and was answered")
    elif case.path in (RESPONSES, MESSAGES):
        _check_single(case, reply)
    else:
        _check_choices(
            case, list(reply.events()) if case.body["stream"] else [orjson.loads(reply.body)]
        )


def _check_single(case: Case, reply: Reply) -> None:
    if case.body["stream"]:
        *_, before, last = (
            orjson.loads(line) for line in re.findall(rb"(?m)^data: (.*)", reply.body)
        )
        if last["type"] not in ("message_stop", "response.completed", "response.incomplete"):
            raise BadAnswer(f"the stream ended with {str(last)[:300]}")
        whole = last.get("response", before)
    else:
        whole = reply.json()
    _expect(0 < whole["usage"]["output_tokens"] <= case.max_tokens, "a count of tokens is wrong")


def _check_choices(case: Case, payloads: list[Any]) -> None:
    texts: dict[int, list[str]] = {}
    endings: list[int] = []
    for payload in payloads:
        parts = payload if isinstance(payload, list) else payload.get("choices", [payload])
        for position, part in enumerate(parts):
            index = part.get("index", position)
            if meta := part.get("meta_info"):  # each of these holds all so far
                texts[index], count = [part["text"]], meta["completion_tokens"]
                _expect(count <= case.max_tokens, "a choice has too many tokens")
                if case.logprobs and meta["finish_reason"]:
                    _expect(len(meta["output_token_logprobs"]) == count, "logprobs are missing")
            else:
                message = part.get("message") or part.get("delta") or {}
                texts.setdefault(index, []).append(part.get("text") or message.get("content") or "")
            if (meta or part)["finish_reason"]:
                endings.append(index)
        if isinstance(payload, dict) and (usage := payload.get("usage")):
            most = case.choices * case.max_tokens
            _expect(case.choices <= usage["completion_tokens"] <= most, "the usage is wrong")
            scored = all(bool(part["logprobs"]) == case.logprobs for part in parts)
            _expect(scored, "logprobs are missing")
    _expect(sorted(endings) == list(range(case.choices)), "not every choice ended, and once")
    for text in map("".join, texts.values()):
        _expect(not any(stop in text for stop in case.stops), "a stop string is in the text")


def _expect(condition: bool, problem: str) -> None:
    if not condition:
        raise BadAnswer(problem)
