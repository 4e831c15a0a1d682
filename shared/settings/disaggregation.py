"""Settings of workers that only prefill or only decode, and of the pages that pass between them."""

from dataclasses import dataclass
from typing import Literal

from trunkline.shared.settings.declare import setting


@dataclass(frozen=True)
class DisaggregationSettings:
    prefill_workers: int = setting(
        0,
        "Workers that compute long prompts and hand their pages to --decode-workers. The two take "
        "the place of --dp-size.",
        minimum=0,
        maximum=512,
    )
    decode_workers: int = setting(
        0, "Workers that write the answers, beside --prefill-workers.", minimum=0, maximum=512
    )
    disaggregation_mode: Literal["null", "prefill", "decode"] = setting(
        "null", "For `trunkline worker`: the role of its workers. `null` runs whole requests."
    )
    disaggregation_transfer_backend: Literal["auto", "cuda_ipc", "tcp"] = setting(
        "auto", "How pages travel. `auto` is CUDA IPC where it works, and else a socket."
    )
    disaggregation_bootstrap_port: int = setting(
        0,
        "The port on which a prefill worker offers its pages; further ranks and workers take the "
        "next ones. 0 picks free ports.",
        minimum=0,
        maximum=65535,
    )
    disaggregation_timeout: float = setting(
        10.0, "Seconds that a transfer of pages may take before they are recomputed.", minimum=0.1
    )

    def __post_init__(self) -> None:
        if bool(self.prefill_workers) != bool(self.decode_workers):
            raise ValueError("--prefill-workers and --decode-workers go together; give both")
        if self.prefill_workers and self.enabled:
            raise ValueError("give --disaggregation-mode or --prefill-workers, not both")

    @property
    def enabled(self) -> bool:
        """Of one worker's settings, to which the supervisor has given its role."""
        return self.disaggregation_mode != "null"

    @property
    def role(self) -> str:
        """As `WorkerInfo` has it."""
        return self.disaggregation_mode if self.enabled else "whole"
