"""Settings of models that embed, rerank or classify."""

from dataclasses import dataclass
from typing import Any, Literal

from trunkline.shared.settings.declare import setting


@dataclass(frozen=True)
class PoolingSettings:
    runner: Literal["auto", "generate", "pooling"] = setting(
        "auto",
        "Whether the model generates, or [pools](embeddings.md) each text into a vector. `auto` "
        "follows the checkpoint. `--is-embedding` means `pooling`.",
    )
    task: Literal["auto", "generate", "embed", "classify", "score", "reward"] = setting(
        "auto",
        "`embed` leaves out any classifier. `score` has a language model rerank by its logits of "
        "`yes` and `no`. `reward` keeps a classifier's raw logits. `--convert` sets it too.",
    )
    pooler_config: dict[str, Any] | None = setting(  # noqa: RUF009
        None,
        "Replaces what the checkpoint says: `pooling_type` (`CLS`, `MEAN`, `LAST` or `ALL`), "
        "`normalize` and `use_activation`.",
        aliases=("--override-pooler-config",),
    )
    allow_auto_truncate: bool = setting(
        False, "Have a pooling model cut texts that are too long, unless a request says otherwise."
    )

    def __post_init__(self) -> None:
        if self.generates and not {self.runner, self.task} <= {"auto", "generate"}:
            raise ValueError(f"--runner {self.runner} contradicts --task {self.task}")

    @property
    def generates(self) -> bool:
        return "generate" in (self.runner, self.task)

    @property
    def pools(self) -> bool:
        return not self.generates and (self.runner, self.task) != ("auto", "auto")
