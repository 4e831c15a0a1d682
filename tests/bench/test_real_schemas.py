"""`bench.schemas` gives each instance the right verdict."""

import json
import sys

from bench import schemas
from tests.harness.structure import small_tokenizer

PAIR = {
    "properties": {"a": {"type": "integer"}, "b": {"type": "string", "format": "regex"}},
    "required": ["a", "b"],
}
INSTANCES = [
    ({"a": 1, "b": ""}, True, "valid_admitted"),
    ({"b": "", "a": 1}, True, "valid_restricted"),
    ({"a": 1, "b": "", "c": 1}, True, "valid_restricted"),
    ({"a": 10**30, "b": ""}, True, "valid_rejected"),
    ({"a": "1", "b": ""}, False, "invalid_rejected"),
    ({"a": 1, "b": "("}, False, "invalid_by_unchecked_format"),
]


def test_the_verdicts_are_counted_apart(tmp_path, monkeypatch, capsys):
    small_tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text("{}")
    tests = [{"data": data, "valid": valid} for data, valid, _ in INSTANCES]
    cases = [{"name": "pair", "schema": PAIR, "tests": tests}, {"name": "none", "schema": False}]
    (file := tmp_path / "schemas.jsonl").write_text("\n".join(map(json.dumps, cases)))
    monkeypatch.setattr(sys, "argv", ["schemas", str(file), "--model", str(tmp_path)])
    assert schemas.main() == 0
    record, verdicts = json.loads(capsys.readouterr().out), [each[2] for each in INSTANCES]
    assert record["instances"] == {"invalid_stopped": 0} | {v: verdicts.count(v) for v in verdicts}
    assert record["schemas_accepted_percent"] == record["valid_admitted_percent"] == 50
