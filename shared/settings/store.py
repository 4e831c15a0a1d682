"""Settings of the state that gateways share."""

from dataclasses import dataclass

from trunkline.shared.settings.declare import setting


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
        30.0, "How long a stored response, file or batch is kept.", minimum=0.00001, maximum=36500
    )
    store_max_mb: int = setting(
        10240,
        "The size past which the SQLite store drops its oldest responses early. Files and batches "
        "do not count.",
        minimum=1,
    )
    files_max_mb: int = setting(
        10240, "The most that one API key may have in files and running batches.", minimum=1
    )
    batch_concurrency: int = setting(
        512, "The lines of `/v1/batches` that one gateway runs at once.", minimum=1
    )
    background_lease_seconds: float = setting(
        30.0,
        "Another gateway takes over a background response or a batch when its own has been silent "
        "for this long.",
        minimum=2,
        maximum=3600,
    )
