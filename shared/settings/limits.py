"""Settings of what each API key may take."""

from dataclasses import dataclass

from trunkline.shared.settings.declare import setting


@dataclass(frozen=True)
class LimitSettings:
    key_requests_per_minute: int | None = setting(
        None, "Requests a minute for each API key, on each machine. Default: no limit.", minimum=1
    )
    key_tokens_per_minute: int | None = setting(
        None, "Likewise for tokens, of prompts and answers together.", minimum=1
    )
    key_max_concurrency: int | None = setting(
        None, "Likewise for requests that wait or run at one time.", minimum=1
    )
    max_body_memory_mb: int = setting(
        512, "MiB in each gateway for request bodies. One key may fill half.", minimum=192
    )
    max_answer_memory_mb: int = setting(
        2048,
        "MiB in each gateway for answers that clients have not read. One key may fill half.",
        minimum=16,
    )

    @property
    def limits_keys(self) -> bool:
        rates = self.key_requests_per_minute, self.key_tokens_per_minute, self.key_max_concurrency
        return any(rates)
