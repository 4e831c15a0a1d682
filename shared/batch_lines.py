"""OpenAI's batch files, for `trunkline batch` and `/v1/batches`: requests in, and results out."""

import codecs
import hashlib
import io
import json
import re
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import orjson

from trunkline.protocol.batches import Entry

ID_PREFIX = "batch_req_"
ATTEMPTS = 3  # of a request that fails while the server is well
# Only routes that answer: a file must not reach the admin routes through this machine's loopback.
ROUTES = (
    *("/chat/completions", "/completions", "/responses", "/messages"),
    *("/embeddings", "/rerank", "/score", "/classify", "/pooling"),
)
_URL = re.compile(r"(?:https?://[^/]+)?/?(?:v1/|v2/(?=rerank))?(.*?)/?")
_WHOLE_ANSWER = ("stream", "stream_options", "background")  # a result is one finished body
_WHOLE_JSON = re.compile(r'\s*(\[\s*[{\]]|\{[ \t]*\n\s*")')


class _Problem(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class BadFile(_Problem):
    """Its message goes on from the file's name."""


class BadLine(_Problem):
    """It costs no other line its answer."""


class LineReader:
    """Turns a file into entries, piece by piece. The first shows how the file is saved."""

    def __init__(
        self, longest: int = sys.maxsize, check: Callable[[str], None] = lambda _: None
    ) -> None:
        """A line of over `longest` characters is not kept. `check` may refuse one unparsed."""
        self._longest = longest
        self._check = check
        self._decoder: io.IncrementalNewlineDecoder | None = None
        self._pieces: list[str] = []  # of the line that has not ended
        self._length = 0
        self._number = 0
        self._lines_of: dict[str | int, int] = {}
        self._empty = True

    def feed(self, data: bytes, *, last: bool) -> list[Entry]:
        # Not `splitlines`, which would also cut at a U+2028 inside a string.
        *lines, rest = (self._decode(data, last) + "\n" * last).split("\n")
        entries = []
        for line in lines:
            self._extend(line)
            if entry := self._end_line():
                entries.append(entry)
        self._extend(rest)
        self._empty = self._empty and not entries
        if last and self._empty:
            raise BadFile("empty_file", "is empty")
        return entries

    def _decode(self, data: bytes, last: bool) -> str:
        first = self._decoder is None
        if self._decoder is None:
            decoder = codecs.getincrementaldecoder(json.detect_encoding(data))("surrogateescape")
            self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        try:
            text = self._decoder.decode(data, last)
        except UnicodeDecodeError as error:
            problem = f"is broken {error.encoding}; save it as UTF-8"
            raise BadFile("invalid_encoding", problem) from None
        if first and _WHOLE_JSON.match(text):
            problem = (
                "is a JSON list or indented JSON, and a batch file has one request on each line"
            )
            raise BadFile("invalid_json_line", problem)
        return text

    def _extend(self, text: str) -> None:
        self._length += len(text)
        if self._length <= self._longest:
            self._pieces.append(text)

    def _end_line(self) -> Entry | None:
        line = "".join(self._pieces).strip().strip("\ufeff\x1a")  # joined files keep their marks
        too_long, custom_id = self._length > self._longest, None
        self._pieces, self._length = [], 0
        self._number = number = self._number + 1
        if not line and not too_long:
            return None
        try:
            if too_long:
                raise BadLine("request_too_large", f"it is over {self._longest:,} characters")
            self._check(line)
            fields = _fields(line)
            custom_id = _custom_id(fields)
            route, body = _route(fields), _body(fields)
            if (first := self._lines_of.setdefault(custom_id, number)) != number:
                raise BadLine("duplicate_custom_id", f"line {first} has this `custom_id` too")
        except BadLine as bad:
            error = bad.code, f"Line {number}: {bad}."
            return Entry(_id(str(number).encode()), number, custom_id, error=error)
        return Entry(_id(orjson.dumps([custom_id, route]) + body), number, custom_id, route, body)


class Outcome(NamedTuple):
    response: dict[str, Any] | None
    error: tuple[str, str] | None  # a code and a message


def read_reply(entry: Entry, status: int, data: bytes) -> Outcome:
    try:
        body = orjson.loads(data)
    except orjson.JSONDecodeError:
        body = data[:1000].decode(errors="replace")  # such as a proxy's page
    fields = body if isinstance(body, dict) else {}
    response = {"status_code": status, "request_id": fields.get("id", entry.id), "body": body}
    if status == 200 and fields:
        return Outcome(response, None)
    detail = fields["error"] if isinstance(fields.get("error"), dict) else fields
    code = detail.get("code") or detail.get("type") or f"http_{status}"
    message = detail.get("message") or f"The server sent no answer (HTTP {status})."
    return Outcome(response, (str(code), str(message)))


def result_line(entry: Entry, outcome: Outcome) -> bytes:
    """Without its line end."""
    error = outcome.error
    fields = {
        "id": entry.id,
        "custom_id": entry.custom_id,
        "response": outcome.response,
        "error": error and {"code": error[0], "message": error[1], "line": entry.line},
    }
    return orjson.dumps(fields)


def route_of(url: str) -> str:
    """Its path after `/v1`, however it was typed."""
    match = _URL.fullmatch(url.strip().lower())
    return f"/{match[1]}" if match else ""


def _id(content: bytes) -> str:
    return ID_PREFIX + hashlib.sha256(content).hexdigest()[:32]


def _fields(line: str) -> dict[str, Any]:
    if re.search("[\udc80-\udcff]", line):
        raise BadLine("invalid_encoding", "it is not UTF-8; save the file as UTF-8")
    try:
        value = orjson.loads(line)
    except orjson.JSONDecodeError as error:
        found = line[error.pos : error.pos + 20]
        problem = f"it is not valid JSON: {error.msg}, at column {error.colno} ({found!r})"
        raise BadLine("invalid_json_line", problem) from None
    if not isinstance(value, dict):
        raise BadLine("invalid_json_line", "it is not a JSON object")
    names = [name.strip().lower().replace("-", "_") for name in value]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise BadLine("invalid_request", f"it has `{twice[0][:100]}` in two spellings")
    return dict(zip(names, value.values(), strict=True))


def _custom_id(fields: dict[str, Any]) -> str | int:
    name = fields.get("custom_id")
    if isinstance(name, bool) or not isinstance(name, str | int) or name == "":
        raise BadLine("missing_required_parameter", "it needs a `custom_id` that is text")
    return name


def _route(fields: dict[str, Any]) -> str:
    if str(fields.get("method") or "POST").strip().upper() != "POST":
        raise BadLine("invalid_method", "`method` must be POST")
    if (found := route_of(str(fields.get("url")))) not in ROUTES:
        known = ", ".join(f"/v1{route}" for route in ROUTES)
        raise BadLine("invalid_url", f"`url` must be one of {known}")
    return found


def _body(fields: dict[str, Any]) -> bytes:
    body = fields.get("body")
    if not isinstance(body, dict):
        raise BadLine("missing_required_parameter", "it needs a `body` that is a JSON object")
    try:
        return orjson.dumps({name: body[name] for name in body if name not in _WHOLE_ANSWER})
    except orjson.JSONEncodeError:
        raise BadLine("invalid_request", "`body` is nested too deeply") from None
