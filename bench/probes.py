"""The chaos run's mixed requests, and what a right answer to each looks like."""

import random
from dataclasses import dataclass, field

from trunkline.bench.client import BadAnswer, Json, Reply
from trunkline.bench.schemas import ORDER, check_whole
from trunkline.bench.text import prose
from trunkline.bench.workloads import chat_request, system_prompts

KINDS = ("plain", "seeded", "unseeded", "choices", "logprobs", "json", "tool", "reasoning", "count")
ROOM = 400  # tokens; more than any constrained answer takes
TOOLS = [{"type": "function", "function": {"name": "place_order", "parameters": ORDER}}]
ORDER_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "order", "schema": ORDER, "strict": True},
}


@dataclass(frozen=True)
class Probe:
    kind: str
    body: Json

    @property
    def repeatable(self) -> bool:
        return self.body["temperature"] == 0 or "seed" in self.body


def make_probes(count: int, seed: str) -> list[Probe]:
    rng = random.Random(seed)
    return [_make_probe(KINDS[index % len(KINDS)], rng) for index in range(count)]


def _make_probe(kind: str, rng: random.Random) -> Probe:
    messages = [
        {"role": "system", "content": rng.choice(system_prompts(48, 8))},
        {"role": "user", "content": prose(rng, rng.randint(4, 40))},
    ]
    body = chat_request("default", messages, ROOM) | {"temperature": 0}
    if rng.random() < 0.3:
        body |= {"stream": False, "stream_options": None}
    fixed = {"max_tokens": rng.randint(8, 48), "ignore_eos": True}
    seeded = {"temperature": 0.9, "seed": rng.getrandbits(32)}
    match kind:
        case "plain":
            body |= fixed
        case "seeded":
            body |= fixed | seeded | {"top_k": 50, "frequency_penalty": 0.5}
        case "unseeded":
            body |= fixed | {"temperature": 1.0}
        case "choices":
            body |= fixed | seeded | {"n": 3, "logprobs": True, "max_tokens": rng.randint(8, 24)}
        case "logprobs":
            body |= fixed | {"logprobs": True, "top_logprobs": 2}
        case "json":
            body |= {"response_format": ORDER_FORMAT} | rng.choice([seeded, {}])
        case "tool":
            body |= {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        case "reasoning":
            # Opened here, since a random model would never begin to think.
            body["messages"] = [*messages, {"role": "assistant", "content": "<think>\nFirst"}]
            body |= {
                "continue_final_message": True,
                "chat_template_kwargs": {"enable_thinking": True},
                "thinking_token_budget": rng.randint(8, 24),
                "response_format": ORDER_FORMAT,
            }
        case "count":
            # The grammar allows one text, so a lost or doubled token shows with any weights.
            start = rng.randrange(4)
            body["regex"] = " ".join(map(str, range(start, start + 16)))
    return Probe(kind, body)


@dataclass
class Choice:
    content: str = ""
    reasoning: str = ""
    calls: dict[int, list[str]] = field(default_factory=dict)  # name and arguments, by index
    tokens: list[str] = field(default_factory=list)  # as the logprobs name them
    finishes: list[str] = field(default_factory=list)

    def add(self, part: Json) -> None:
        message = part.get("delta") or part.get("message") or {}
        self.content += message.get("content") or ""
        self.reasoning += message.get("reasoning_content") or ""
        for position, call in enumerate(message.get("tool_calls") or []):
            so_far = self.calls.setdefault(call.get("index", position), ["", ""])
            so_far[0] += call["function"].get("name") or ""
            so_far[1] += call["function"].get("arguments") or ""
        self.tokens += [entry["token"] for entry in logprob_entries(part)]
        if part.get("finish_reason"):
            self.finishes.append(part["finish_reason"])


def logprob_entries(part: Json) -> list[Json]:
    return (part.get("logprobs") or {}).get("content") or []


@dataclass
class Answer:
    """The same whether it was streamed or not."""

    choices: dict[int, Choice] = field(default_factory=dict)
    prompt_tokens: int = 0
    completion_tokens: int = 0


def read_answer(probe: Probe, reply: Reply) -> Answer:
    reply.require_ok()
    answer = Answer()
    for event in reply.events() if probe.body["stream"] else [reply.json()]:
        for part in event["choices"]:
            answer.choices.setdefault(part["index"], Choice()).add(part)
        if usage := event.get("usage"):
            answer.prompt_tokens = usage["prompt_tokens"]
            answer.completion_tokens = usage["completion_tokens"]
    return answer


def check_answer(probe: Probe, answer: Answer) -> None:
    def expect(what: str, found: object, wanted: object) -> None:
        if found != wanted:
            raise BadAnswer(f"{what}: {found!r} instead of {wanted!r}")

    body = probe.body
    choices, fixed = body.get("n", 1), "ignore_eos" in body
    finish = "length" if fixed else "tool_calls" if "tools" in body else "stop"
    expect("choices", sorted(answer.choices), list(range(choices)))
    if fixed:
        expect("tokens in usage", answer.completion_tokens, choices * body["max_tokens"])
    for choice in answer.choices.values():
        expect("finish reasons", choice.finishes, [finish])
        if body.get("logprobs"):
            expect("tokens with logprobs", len(choice.tokens), body["max_tokens"])
        if "regex" in body:
            expect("text", choice.content, body["regex"])
        if "response_format" in body:
            check_whole(choice.content, ORDER)
        if "tools" in body:
            expect("calls", [name for name, _ in choice.calls.values()], ["place_order"])
            check_whole(choice.calls[0][1], ORDER)
        if probe.kind == "reasoning":
            expect("has reasoning", bool(choice.reasoning), True)
