"""What SGLang and vLLM add to chat and completions for trainers: ids, scores, routed experts."""

import base64
import math
import time
from typing import Any

import orjson
from msgspec.structs import replace

from trunkline.gateway.api.base.fields import packed_ids
from trunkline.gateway.api.base.meta_info import MetaInfo, int32_base64
from trunkline.gateway.api.openai.envelope import encoded
from trunkline.gateway.core import Core
from trunkline.gateway.events import Event, Logprobs, TokenLogprob
from trunkline.gateway.generation import Generation
from trunkline.gateway.request import Options, Request
from trunkline.protocol.openai import RolloutBody

Json = dict[str, Any]


def with_extras(options: Options, body: RolloutBody) -> Options:
    """`options` with all that the body's extra fields need."""
    if (width := body.prompt_logprobs) is not None:
        if options.prompt_logprobs and width >= 0:  # an echo has its own alternatives
            width = max(width, options.logprobs or 0)
        options = replace(options, prompt_logprobs=True, prompt_top_logprobs=width)
    if ids := body.token_ids_logprob:
        scored = packed_ids("token_ids_logprob", ids)
        options = replace(options, logprobs=options.logprobs or 0, scored_ids=scored)
    if body.return_routed_experts:
        options = replace(options, routes_from=_routes_from(body))
    returns_ids = bool(body.return_token_ids or body.return_prompt_token_ids)
    return replace(options, returns_ids=returns_ids)


def with_default_routes(request: Request, body: RolloutBody, core: Core) -> Request:
    """vLLM has no field for them: with its flag, every answer has its routed experts."""
    if body.return_routed_experts is None and core.returns_routes:
        return replace(request, options=replace(request.options, routes_from=_routes_from(body)))
    return request


def _routes_from(body: RolloutBody) -> int:
    return body.routed_experts_start_len or body.routed_experts_prompt_start or 0


class Extras:
    """It gives each thing out once, so a stream's frames add up to the whole answer."""

    def __init__(self, body: RolloutBody, generation: Generation, *, chat: bool) -> None:
        self._body = body
        self._chat = chat
        self._options = options = generation.request.options
        self._choices = generation.choices
        self._route_shape = generation.route_shape
        # SGLang's other place for routed experts holds only the first choice's.
        several = body.return_routed_experts and len(self._choices) > 1
        self._meta = None
        if body.return_meta_info or options.scored_ids or several:
            self._meta = MetaInfo(generation, time.monotonic(), spelled=True)
        self._sent: dict[int, int] = {}  # ids, by each choice that has had a frame
        self._scores: dict[int, list[TokenLogprob]] = {}  # by prompt
        self._encoded: dict[tuple[str, int], orjson.Fragment] = {}  # by field and prompt

    @classmethod
    def asked(cls, body: RolloutBody, generation: Generation, *, chat: bool) -> "Extras | None":
        options = generation.request.options
        numbers = options.routes_from, options.prompt_top_logprobs
        wanted = options.returns_ids or options.scored_ids or body.return_meta_info
        return cls(body, generation, chat=chat) if wanted or numbers != (None, None) else None

    def add(self, event: Event) -> None:
        if self._meta:
            self._meta.add(event)
        if isinstance(event, Logprobs) and event.of_prompt:
            self._scores[event.choice // self._options.n] = event.tokens

    def take(self, index: int, *, ended: bool) -> tuple[Json, Json]:
        """What is new of a choice: its own fields, and those that stand beside `choices`."""
        body, choice, own = self._body, self._choices[index], Json()
        top = Json()
        if index not in self._sent:
            self._sent[index] = 0
            prompt = index // self._options.n
            if self._options.returns_ids:
                own["prompt_token_ids"] = self._prompt_ids(prompt)
                if self._chat and not index:
                    top["prompt_token_ids"] = own["prompt_token_ids"]
            if body.prompt_logprobs is not None and not (self._chat and index):
                (top if self._chat else own)["prompt_logprobs"] = self._prompt_logprobs(prompt)
        if body.return_token_ids:
            own["token_ids"] = ids = choice.ids[self._sent[index] :]
            self._sent[index] += len(ids)
            if self._chat:
                own["response_token_ids"] = ids  # SGLang's name
        if ended and self._meta:
            own["meta_info"] = encoded(
                self._meta.of(index, routes=bool(body.return_routed_experts))
            )
        if ended and self._route_shape:
            if not body.return_routed_experts:
                own["routed_experts"] = _npy_base64(choice.routed_experts(), self._route_shape)
            elif not index:
                top["sglext"] = {"routed_experts": int32_base64(choice.routed_experts())}
        return own, top

    def complete(self, answer: Json) -> Json:
        """Add them to a whole answer."""
        for choice in answer["choices"]:
            own, top = self.take(choice["index"], ended=True)
            choice.update(own)
            answer.update(top)
        return answer

    def _prompt_ids(self, prompt: int) -> orjson.Fragment:
        if (key := ("ids", prompt)) not in self._encoded:
            ids = self._choices[prompt * self._options.n].prompt.ids()
            self._encoded[key] = encoded(ids.tolist())
        return self._encoded[key]

    def _prompt_logprobs(self, prompt: int) -> orjson.Fragment | None:
        """None if it was aborted before it was scored."""
        if tokens := self._scores.get(prompt):
            if (key := ("scores", prompt)) not in self._encoded:
                self._encoded[key] = encoded([None, *map(self._ranked, tokens[1:])])
            return self._encoded[key]
        return None

    def _ranked(self, token: TokenLogprob) -> orjson.Fragment:
        ranked = [(token.rank, token), *enumerate(token.top[: self._body.prompt_logprobs], 1)]
        entries = {
            str(one.id): {
                "logprob": one.value,
                "rank": rank,
                "decoded_token": one.data.decode(errors="replace"),
            }
            for rank, one in ranked
        }
        return encoded(entries)


def _npy_base64(routes: bytes, shape: tuple[int, int]) -> str:
    """As vLLM sends routed experts: a file of NumPy's, which a gateway does not import."""
    whole = len(routes) // (2 * math.prod(shape)), *shape
    header = repr({"descr": "<u2", "fortran_order": False, "shape": whole}).ljust(117) + "\n"
    file = b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode() + routes
    return base64.b64encode(file).decode()
