"""Settings of speculative decoding."""

from dataclasses import dataclass
from typing import Literal

from trunkline.shared.settings.declare import setting


@dataclass(frozen=True)
class SpeculationSettings:
    speculative_algorithm: Literal["NGRAM", "STANDALONE", "NEXTN", "EAGLE", "EAGLE3"] | None = (
        setting(
            None,
            "Where drafts come from: the request's own text, a smaller model, the checkpoint's "
            "prediction layer, or a head trained for the model. Answers are the same with any.",
            aliases=("--speculative-algo",),
        )
    )
    speculative_draft_model_path: str | None = setting(
        None,
        "A Hub name or a folder: the head of `EAGLE` or `EAGLE3`, or `STANDALONE`'s model, which "
        "has the served model's token ids.",
        aliases=("--speculative-draft-model",),
    )
    speculative_num_steps: int = setting(
        4,
        "The most tokens drafted for a request in one step. Fewer are, as the batch grows or "
        "acceptance falls.",
        minimum=1,
        maximum=15,
    )
    disable_speculative_timing: bool = setting(
        False,
        "Draft by acceptance alone, even where steps with drafts are measured to take more time "
        "than they save.",
    )

    def __post_init__(self) -> None:
        needs_path = self.has_head or self.speculative_algorithm == "STANDALONE"
        if needs_path != bool(self.speculative_draft_model_path):
            raise ValueError(
                "--speculative-algorithm STANDALONE, EAGLE or EAGLE3 and "
                "--speculative-draft-model-path go together"
            )

    @property
    def has_head(self) -> bool:
        return self.speculative_algorithm in ("EAGLE", "EAGLE3")

    @property
    def depth(self) -> int:
        return self.speculative_num_steps if self.speculative_algorithm else 0
