"""What /generate says of one prompt's choices. Each result holds everything so far."""

from typing import Any

from trunkline.gateway.api.base.meta_info import MetaInfo
from trunkline.gateway.api.openai.envelope import encoded
from trunkline.gateway.events import Event, Text
from trunkline.gateway.generation import Generation
from trunkline.protocol.native import GenerateBody


class Outputs:
    def __init__(self, body: GenerateBody, generation: Generation, started: float) -> None:
        self.generation = generation
        self._choices = generation.choices
        self._texts = [""] * len(self._choices)
        spelled, first = bool(body.return_text_in_logprobs), max(body.logprob_start_len or 0, 0)
        self._meta = MetaInfo(generation, started, spelled=spelled, prompt_from=first)
        self._routes = bool(body.return_routed_experts)
        self._prompt = {}
        if generation.request.options.returns_ids:
            self._prompt["prompt_token_ids"] = encoded(self._choices[0].prompt.ids().tolist())

    def __len__(self) -> int:
        return len(self._choices)

    def add(self, events: list[Event]) -> list[int]:
        """Returns the choices that have changed."""
        for event in events:
            if isinstance(event, Text):
                self._texts[event.choice] += event.text
            else:
                self._meta.add(event)
        return sorted({event.choice for event in events})

    def result(self, choice: int) -> dict[str, Any]:
        meta, ids = self._meta.of(choice, routes=self._routes), self._choices[choice].ids
        return {"text": self._texts[choice], "output_ids": ids, "meta_info": meta, **self._prompt}
