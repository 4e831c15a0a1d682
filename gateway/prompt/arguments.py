"""A call's arguments as a JSON object, even where the answer was cut off inside them."""

import re

import msgspec

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.?)*+"?|[][{}:,]|[^][{}:,"\s]+')
_CLOSERS = {"{": "}", "[": "]"}


def whole_object(arguments: str) -> str:
    """The text itself, or its complete values with the brackets closed, as SDKs read a stream."""
    text = arguments if _is_json(arguments) else _complete_part(arguments)
    return text if text.lstrip().startswith("{") and _is_json(text) else "{}"


def _complete_part(text: str) -> str:
    closers = previous = ""
    end, closers_at_end = 0, ""
    for match in _TOKEN.finditer(text):
        token = match[0]
        is_key = closers.startswith("}") and previous in ("{", ",")
        previous = token
        if token in _CLOSERS:
            closers = _CLOSERS[token] + closers
        elif token in _CLOSERS.values():
            closers = closers[1:]
        elif is_key or not _is_json(token):
            continue
        end, closers_at_end = match.end(), closers
    return text[:end] + closers_at_end


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
