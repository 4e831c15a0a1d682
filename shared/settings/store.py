"""Settings of the state that gateways share."""

from dataclasses import dataclass

from shared.settings.declare import setting


@dataclass(frozen=True)
class StoreSettings:
    data_dir: str | None = setting(None, "The folder for stored responses.")
