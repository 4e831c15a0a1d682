"""Settings of the state that gateways share."""

from dataclasses import dataclass

from shared.settings.declare import setting


@dataclass(frozen=True)
class StoreSettings:
    data_dir: str | None = setting(
        None,
        "The local folder of the SQLite store. Default: `trunkline` in $XDG_DATA_HOME or "
        "~/.local/share.",
    )
    store: str | None = setting(
        None,
        "A Redis or Valkey URL (redis://, rediss:// or unix://) to use instead of SQLite, so that "
        "gateways on several hosts share stored responses.",
        secret=True,
    )
    store_retention_days: float = setting(
        30.0, "How long a stored response is kept.", minimum=0.00001, maximum=36500
    )
    store_max_mb: int = setting(
        10240, "The size past which the SQLite store drops its oldest records early.", minimum=1
    )
    background_lease_seconds: float = setting(
        30.0,
        "A background response fails when its gateway has been silent for this long.",
        minimum=2,
        maximum=3600,
    )
