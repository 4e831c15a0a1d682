"""Log lines on standard error, as text or as JSON, each naming its process."""

import json
import logging
import re
import sys
import time
from typing import Any

import orjson

from trunkline.shared.settings.server import ServerSettings

_OUR_PACKAGES = ("__main__", "trunkline")
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))} | {
    ord("\n"): "\\n",
    0x2028: "\\u2028",
    0x2029: "\\u2029",
}


class TextFormatter(logging.Formatter):
    """One line a message, so that a client's text cannot forge a line or steer a terminal."""

    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        fields = "".join(f" {key}={_word(value)}" for key, value in _fields(record).items())
        clock = time.strftime("%H:%M:%S", time.localtime(record.created))
        lines = [f"{clock} {self._process}: {level}{record.getMessage().rstrip()}{fields}"]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        return "\n    ".join(line.translate(_CONTROLS) for line in lines)


class JsonFormatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        entry = {
            "time": f"{second}.{int(record.msecs):03d}Z",
            "level": record.levelname.lower(),
            "process": self._process,
            "logger": record.name,
            "message": _encodable(record.getMessage().rstrip()),
            **_fields(record),
        }
        if record.exc_info:
            entry["exception"] = _encodable(self.formatException(record.exc_info))
        return orjson.dumps(entry, default=str).decode()


def configure_logging(settings: ServerSettings, process: str) -> None:
    """Our own modules log at the chosen level; libraries only warn."""
    handler = logging.StreamHandler(sys.stderr)
    formatter = JsonFormatter if settings.log_format == "json" else TextFormatter
    handler.setFormatter(formatter(process))
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.captureWarnings(True)
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(level)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    """What was logged with `extra={"fields": {...}}`."""
    fields: dict[str, Any] = vars(record).get("fields", {})
    return fields


def _word(value: object) -> str:
    """Quoted where it could pass for more than one field."""
    text = str(value)
    return json.dumps(text, ensure_ascii=False) if re.search('[ ="]', text) else text


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()  # JSON cannot hold a lone surrogate
