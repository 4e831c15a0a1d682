"""Settings of the API that gateways serve."""

from dataclasses import dataclass

from shared.settings.declare import setting


@dataclass(frozen=True)
class ApiSettings:
    served_model_name: str | None = setting(None, "The name that clients use. Default: as given.")
    chat_template: str | None = setting(None, "A Jinja file to use as the chat template.")
