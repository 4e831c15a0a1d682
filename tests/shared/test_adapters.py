"""What is read of an adapter before any worker sees it, and the flags that name adapters."""

import json

import pytest

from trunkline.shared.adapters import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    AdapterError,
    identify,
    parse_config,
    preload,
)
from trunkline.shared.child import StartupError
from trunkline.shared.settings import LoraSettings, Settings


@pytest.mark.parametrize(
    "fields",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"alora_invocation_tokens": [7]},
        {"peft_type": "IA3"},
        {"bias": "all"},
        {"init_lora_weights": "pissa_niter_4"},
        {"r": 0},
        {"lora_alpha": "much"},
        {"rank_pattern": {"q_proj": -1}},
    ],
)
def test_a_config_is_refused_by_its_field(fields):
    with pytest.raises(AdapterError, match=next(iter(fields))):
        parse_config(json.dumps(fields).encode())


@pytest.mark.parametrize("text", [b"", b"[]", b"\xff", b'{"a":' + b"[" * 100_000])
def test_a_config_that_is_not_an_object(text):
    with pytest.raises(AdapterError, match="not valid"):
        parse_config(text)


def test_a_broken_pattern():
    with pytest.raises(AdapterError, match="pattern"):
        parse_config(b'{"alpha_pattern": {"[": 1}}').scale("q_proj")


def test_pickled_weights_are_not_read(tmp_path):
    (tmp_path / CONFIG_FILE).write_text("{}")
    (tmp_path / "adapter_model.bin").touch()
    with pytest.raises(AdapterError, match="pickled"):
        identify("a", str(tmp_path))


def test_the_digest_follows_name_config_and_weights_but_not_the_folder(tmp_path):
    def digest(folder, name="a", config="{}", weights="w"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / CONFIG_FILE).write_text(config)
        (tmp_path / folder / WEIGHTS_FILE).write_text(weights)
        return identify(name, str(tmp_path / folder))[0].digest

    others = {digest("1", name="b"), digest("2", config='{"r": 4}'), digest("3", weights="x")}
    assert len(others | {digest("4"), digest("5")}) == 4


def test_every_spelling_of_the_flag():
    given = ("a=/x=y", "/b", '{"name": "c", "path": "/c"}', '{"lora_name": "d", "lora_path": "/d"}')
    settings = LoraSettings(lora_paths=given)
    assert settings.enabled and not LoraSettings().enabled
    assert settings.named_paths() == {"a": "/x=y", "/b": "/b", "c": "/c", "d": "/d"}
    for wrong in (("=/a",), ("a=",), ("{",), ('{"name": 1, "path": "/a"}',), ("a=/a", "a=/b")):
        with pytest.raises(ValueError, match="--lora-paths"):
            LoraSettings(lora_paths=wrong)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("default={}", "name of the base"), ("a={}", "has no"), ("a={}/absent", "neither a folder")],
)
def test_a_wrong_flag_stops_the_start(tmp_path, flag, cause):
    with pytest.raises(StartupError, match=cause):
        preload(Settings(lora=LoraSettings(lora_paths=(flag.format(tmp_path),))))
