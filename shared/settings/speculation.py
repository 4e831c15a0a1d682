"""Settings of speculative decoding."""

from dataclasses import dataclass
from typing import Literal

from trunkline.shared.settings.declare import setting


@dataclass(frozen=True)
class SpeculationSettings:
    speculative_algorithm: Literal["NGRAM", "STANDALONE", "NEXTN"] | None = setting(
        None,
        "Where drafts come from: the request's own text, a smaller model, or a DeepSeek-style "
        "checkpoint's prediction layer. Answers are the same with any.",
        aliases=("--speculative-algo",),
    )
    speculative_draft_model_path: str | None = setting(
        None,
        "`STANDALONE`'s model: a Hub name or a folder, with the served model's token ids.",
        aliases=("--speculative-draft-model",),
    )
    speculative_num_steps: int = setting(
        4,
        "The most tokens drafted for a request in one step. Fewer are, as the batch grows or "
        "acceptance falls.",
        minimum=1,
        maximum=15,
    )

    def __post_init__(self) -> None:
        if (self.speculative_algorithm == "STANDALONE") != bool(self.speculative_draft_model_path):
            raise ValueError(
                "--speculative-algorithm STANDALONE and --speculative-draft-model-path go together"
            )

    @property
    def depth(self) -> int:
        return self.speculative_num_steps if self.speculative_algorithm else 0
