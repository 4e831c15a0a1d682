import json
import logging

from trunkline.shared.logs import JsonFormatter, TextFormatter

AWKWARD = 'one\n12:00:00 gateway-0: forged\x1b[2J\u2028"\ud800'


def record():
    return logging.makeLogRecord(
        {"msg": "Saw %s", "args": (AWKWARD,), "levelno": 30, "levelname": "WARNING"}
        | {"fields": {"status": 200}}
    )


def test_a_text_message_stays_on_one_line():
    line = TextFormatter("gateway-0").format(record())
    assert len(line.splitlines()) == 1
    assert "\x1b" not in line
    assert "gateway-0: warning: Saw one\\n12:00:00" in line
    assert line.endswith(" status=200")


def test_a_json_message_is_one_object():
    entry = json.loads(JsonFormatter("gateway-0").format(record()))
    assert entry["message"] == "Saw " + AWKWARD.replace("\ud800", "\\ud800")
    assert (entry["level"], entry["process"], entry["status"]) == ("warning", "gateway-0", 200)


def test_a_fields_text_cannot_pose_as_another_field():
    posing = logging.makeLogRecord({"levelno": 20, "fields": {"model": 'a" status=200'}})
    assert TextFormatter("gateway-0").format(posing).endswith(r' model="a\" status=200"')
