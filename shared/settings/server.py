"""Settings of the processes, the port and who may use it."""

from dataclasses import dataclass

from shared.settings.declare import setting


@dataclass(frozen=True)
class ServerSettings:
    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(30000, "The port to listen on.", minimum=0, maximum=65535)
