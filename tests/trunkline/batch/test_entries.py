"""A batch file, however it was saved, reads as the clean one or gets a message with the cause."""

import hashlib
import json

import pytest

from trunkline.batch.command import read_entries
from trunkline.flags.given import UsageError
from trunkline.shared.batch_lines import LineReader

BODIES = [{"prompt": "Caf\u00e9\u2028\U0001f600", "max_tokens": 2}, {"prompt": "b", "n": 2}]
REQUESTS = [
    {"custom_id": f"r{index}", "method": "POST", "url": "/v1/completions", "body": body}
    for index, body in enumerate(BODIES)
]


def _lines(change=dict, **options):
    options = {"ensure_ascii": False} | options
    return "".join(json.dumps(change(request), **options) + "\n" for request in REQUESTS)


CLEAN = _lines()
SAME = {
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \t\n\n"),
    "padded": CLEAN.replace("\n", " \t\n  "),
    "escaped": _lines(ensure_ascii=True, separators=(",", ":")),
    "joined files": "\ufeff" + CLEAN.replace("\n", "\n\ufeff", 1),
    "reordered": _lines(lambda request: dict(reversed(request.items()))),
    "letter case": _lines(lambda request: {name.upper(): request[name] for name in request})
    .replace("POST", "post")
    .replace("/v1/completions", "/V1/Completions/"),
    "no method": _lines(lambda request: request | {"method": None, "note": 1}),
    "whole URL": CLEAN.replace("/v1/", "https://api.example/v1/"),
    "short URL": CLEAN.replace("/v1/", "/"),
    "streamed": _lines(lambda request: request | {"body": request["body"] | {"stream": True}}),
    **{
        encoding: CLEAN.replace("\n", "\r\n").encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
}


def _read(tmp_path, content):
    file = tmp_path / "in.jsonl"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_entries(file)


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_a_variant_reads_as_the_clean_file(tmp_path, content):
    entries = _read(tmp_path, content)
    found = [(one.custom_id, one.route, json.loads(one.body), one.error) for one in entries]
    assert found == [(f"r{i}", "/completions", body, None) for i, body in enumerate(BODIES)]
    assert [one.id for one in entries] == [one.id for one in _read(tmp_path, CLEAN)]


def _line(**fields):
    return json.dumps(REQUESTS[0] | {"custom_id": "x"} | fields).encode()


@pytest.mark.parametrize(
    ("line", "code", "custom_id", "cause"),
    [
        (_line()[:-9], "invalid_json_line", None, "not valid JSON"),
        (_line() + b",", "invalid_json_line", None, "at column"),
        (_line(body={"seed": float("nan")}), "invalid_json_line", None, "NaN"),
        (b"7", "invalid_json_line", None, "not a JSON object"),
        (b'{"custom_id": "caf\xe9"}', "invalid_encoding", None, "save the file as UTF-8"),
        (_line(custom_id=None), "missing_required_parameter", None, "`custom_id`"),
        (_line(custom_id="r0"), "duplicate_custom_id", "r0", "line 1 has"),
        (_line(method="GET"), "invalid_method", "x", "POST"),
        (_line(url="/flush_cache"), "invalid_url", "x", "/v1/chat/completions"),
        (_line(url="/v1/completions\r\nA: b"), "invalid_url", "x", "one of"),
        (_line(body="{}"), "missing_required_parameter", "x", "`body`"),
        (_line(URL="/v1/responses"), "invalid_request", None, "`url` in two spellings"),
        (_line(body={"a": json.loads("[" * 300 + "]" * 300)}), "invalid_request", "x", "deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_spares_its_neighbours(tmp_path, line, code, custom_id, cause):
    first, second = CLEAN.encode().splitlines()
    before, bad, after = _read(tmp_path, b"\n".join([first, b"", line, second]))
    assert (before.error, after.error, bad.custom_id, bad.error[0]) == (None, None, custom_id, code)
    assert bad.error[1].startswith("Line 3: ")
    assert cause in bad.error[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(REQUESTS), "one request on each line"),
        (_lines(indent=2), "one request on each line"),
        (CLEAN.encode("utf-16")[:-1], "broken utf-16"),
        ("\r\n", "is empty"),
    ],
    ids=["list", "indented", "cut", "empty"],
)
def test_a_file_of_another_kind_is_named(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        _read(tmp_path, content)


def test_ids_stay_as_they_are_since_stored_results_resume_by_them(tmp_path):
    digest = hashlib.sha256(b'["r1","/completions"]{"prompt":"b","n":2}').hexdigest()
    assert _read(tmp_path, CLEAN)[1].id == f"batch_req_{digest[:32]}"


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_a_file_in_pieces_reads_as_the_whole(tmp_path, content):
    data, reader = content.encode() if isinstance(content, str) else content, LineReader()
    pieces = [data[:4], *(data[k : k + 1] for k in range(4, len(data)))]
    entries = [entry for piece in pieces for entry in reader.feed(piece, last=False)]
    assert entries + reader.feed(b"", last=True) == _read(tmp_path, content)
