"""What /generate says of one prompt's choices. Each result holds everything so far."""

import time
from typing import Any

from msgspec import Struct

from trunkline.gateway.events import Ended, Event, Logprobs, Text, TokenLogprob
from trunkline.gateway.generation import Generation
from trunkline.protocol.native import GenerateBody

Entry = tuple[float | None, int, str | None]  # logprob, token id, and its text if asked for


class _Scores(Struct):
    chosen: list[Entry] = []
    top: list[list[Entry] | None] = []


class _Output:
    def __init__(self, ids: list[int], prompt: _Scores) -> None:
        self.ids = ids  # the choice's own list, which grows
        self.text = ""
        self.scores = {"input": prompt, "output": _Scores()}
        self.ending: dict[str, Any] | None = None


class Outputs:
    def __init__(self, body: GenerateBody, generation: Generation, started: float) -> None:
        self.generation = generation
        self._body = body
        prompt = _Scores()  # the same for every choice
        self._outputs = [_Output(choice.ids, prompt) for choice in generation.choices]
        self._started = started

    def __len__(self) -> int:
        return len(self._outputs)

    def add(self, events: list[Event]) -> list[int]:
        """Returns the choices that have changed."""
        for event in events:
            output = self._outputs[event.choice]
            match event:
                case Text():
                    output.text += event.text
                case Logprobs(of_prompt=False):
                    self._score(output.scores["output"], event.tokens)
                case Logprobs(choice=0) if tokens := event.tokens[self._body.logprob_start_len :]:
                    # Clients skip the first token by its null, wherever the scoring starts.
                    tokens[0] = TokenLogprob(tokens[0].id, tokens[0].data, None)
                    self._score(output.scores["input"], tokens)
                case Ended():
                    output.ending = _ending(event, len(output.ids))
        return sorted({event.choice for event in events})

    def result(self, choice: int) -> dict[str, Any]:
        output, usage = self._outputs[choice], self.generation.usage
        meta: dict[str, Any] = {
            "id": self.generation.request.name,
            "finish_reason": output.ending,
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": len(output.ids),
            "cached_tokens": usage.cached_tokens,
        }
        if self._body.return_logprob:
            for side, scores in output.scores.items():
                meta[f"{side}_token_logprobs"] = scores.chosen
                if self._body.top_logprobs_num:
                    meta[f"{side}_top_logprobs"] = scores.top
        if output.ending:
            meta["e2e_latency"] = time.monotonic() - self._started
        return {"text": output.text, "output_ids": output.ids, "meta_info": meta}

    def _score(self, scores: _Scores, tokens: list[TokenLogprob]) -> None:
        for token in tokens:
            scores.chosen.append(self._entry(token))
            scores.top.append([self._entry(other) for other in token.top] or None)

    def _entry(self, token: TokenLogprob) -> Entry:
        spelled = self._body.return_text_in_logprobs
        return token.value, token.id, token.data.decode(errors="replace") if spelled else None


def _ending(ended: Ended, length: int) -> dict[str, Any]:
    if ended.reason == "length":
        return {"type": "length", "length": length}
    if ended.reason == "abort":
        return {"type": "abort", "message": "The request was aborted."}
    return {"type": "stop", "matched": ended.matched_stop}
