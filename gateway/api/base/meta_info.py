"""SGLang's `meta_info`: what is known of each choice so far, beside its text."""

import base64
import time
from typing import Any

from msgspec import Struct

from trunkline.gateway.events import Ended, Event, Logprobs, TokenLogprob
from trunkline.gateway.generation import Generation

Entry = tuple[float | None, int, str | None]  # logprob, token id, and its text if asked for


class _Scores(Struct):
    chosen: list[Entry] = []
    top: list[list[Entry] | None] = []
    others: list[list[Entry] | None] = []  # those of `token_ids_logprob`


class MetaInfo:
    def __init__(
        self, generation: Generation, started: float, *, spelled: bool, prompt_from: int = 0
    ) -> None:
        """`spelled` gives each logprob its text. The prompt's begin at `prompt_from`."""
        self._request = request = generation.request
        self._choices = generation.choices
        self._started = started
        self._spelled = spelled
        self._prompt_from = prompt_from
        self._prompts = [_Scores() for _ in request.prompts]
        self._answers = [_Scores() for _ in self._choices]
        self._endings: dict[int, Ended] = {}

    def add(self, event: Event) -> None:
        prompt, sample = divmod(event.choice, self._request.options.n)
        match event:
            case Logprobs(of_prompt=False):
                self._score(self._answers[event.choice], event.tokens)
            case Logprobs() if not sample and (tokens := event.tokens[self._prompt_from :]):
                # Clients skip the first token by its null, wherever the scoring starts.
                tokens[0] = TokenLogprob(tokens[0].id, tokens[0].data, None)
                self._score(self._prompts[prompt], tokens)
            case Ended():
                self._endings[event.choice] = event

    def of(self, index: int, *, routes: bool) -> dict[str, Any]:
        """With `routes`, a choice that has ended has its routed experts."""
        options, choice = self._request.options, self._choices[index]
        ended = self._endings.get(index)
        meta: dict[str, Any] = {
            "id": self._request.name,
            "finish_reason": ended and _ending(ended, len(choice.ids)),
            "prompt_tokens": len(choice.prompt),
            "completion_tokens": len(choice.ids),
            "cached_tokens": (choice.first or choice).cached_tokens,
        }
        if options.logprobs is not None:
            sides = {"input": self._prompts[index // options.n], "output": self._answers[index]}
            for side, scores in sides.items():
                meta[f"{side}_token_logprobs"] = scores.chosen
                if options.logprobs:
                    meta[f"{side}_top_logprobs"] = scores.top
                if options.scored_ids:
                    meta[f"{side}_token_ids_logprobs"] = scores.others
        if ended:
            meta |= ended.all_versions
            meta["e2e_latency"] = time.monotonic() - self._started
            if routes:
                meta["routed_experts"] = int32_base64(choice.routed_experts())
        return meta

    def _score(self, scores: _Scores, tokens: list[TokenLogprob]) -> None:
        width = self._request.options.logprobs
        for token in tokens if width is not None else ():
            scores.chosen.append(self._entry(token))
            scores.top.append([self._entry(other) for other in token.top[:width]] or None)
            scores.others.append([self._entry(other) for other in token.scored] or None)

    def _entry(self, token: TokenLogprob) -> Entry:
        text = token.data.decode(errors="replace") if self._spelled else None
        return token.value, token.id, text


def int32_base64(routes: bytes) -> str:
    """As SGLang sends routed experts: flat, so the client must know their shape."""
    wide = bytearray(2 * len(routes))
    wide[::4], wide[1::4] = routes[::2], routes[1::2]
    return base64.b64encode(wide).decode()


def _ending(ended: Ended, length: int) -> dict[str, Any]:
    if ended.reason == "length":
        return {"type": "length", "length": length}
    if ended.reason == "abort":
        return {"type": "abort", "message": "The request was aborted."}
    return {"type": "stop", "matched": ended.matched_stop}
