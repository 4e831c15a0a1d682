"""Flags and variables become settings."""

import shlex
import subprocess
import sys
from collections import Counter

import pytest

from shared.settings import Settings
from shared.settings.declare import declared, public_values
from tests.harness.server import ROOT
from trunkline.cli import parse_flags, settings_from
from trunkline.flags import UsageError, is_list, value_name
from trunkline.foreign import IGNORED_OPTIONS, IGNORED_SWITCHES


def read(line, **environment):
    return settings_from(parse_flags(["serve", *shlex.split(line)]), environment)


def test_no_flags_give_the_declared_defaults():
    expected = public_values(Settings()) | {"model_path": "m"}
    assert public_values(read("m")) == expected
    assert (expected["host"], expected["port"]) == ("127.0.0.1", 30000)


def test_no_two_flags_share_a_name():
    ours = [flag for item in declared(Settings) for flag in (item.flag, *item.declaration.aliases)]
    counts = Counter([*ours, *IGNORED_OPTIONS, *IGNORED_SWITCHES])
    assert [flag for flag, count in counts.items() if count > 1] == []


def test_every_setting_is_set_alike_by_its_flag_its_aliases_and_its_variable():
    for item in declared(Settings):
        name, words = value_name(item), []
        if item.type is bool:
            value = True
        elif name.startswith("{"):
            value = name[1:-1].split(",")[-1]
        elif item.name == "tool_server":
            value = "host:1"
        else:
            value = {"N": int, "X": float, "TEXT": str}[name](item.declaration.minimum or 1)
        if item.type is not bool:
            words = [str(value)]
        model = {"TRUNKLINE_MODEL_PATH": "m"}
        results = [read("", **model | {item.variable: str(value)})]
        for flag in (item.flag, *item.declaration.aliases):
            results.append(read(shlex.join([flag, *words]), **model))
        for settings in results:
            found = vars(vars(settings)[item.group])[item.name]
            assert found == ((value,) if is_list(item) else value), item.flag


def test_a_flag_wins_over_its_variable():
    assert read("m --port 1", TRUNKLINE_PORT="2").server.port == 1


@pytest.mark.parametrize(
    ("line", "environment"),
    [
        ("--api-key a b", {}),
        ("--api-key a --api-key=b", {}),
        ("""--api-key '["a", "b"]'""", {}),
        ("", {"TRUNKLINE_API_KEY": "a, b"}),
        ("", {"TRUNKLINE_API_KEY": '["a","b"]'}),
    ],
)
def test_lists(line, environment):
    assert read(f"m {line}", **environment).server.api_key == ("a", "b")


def test_launch_lines_of_other_servers_carry_over():
    sglang = read(
        "--model-path m --tp 2 --dp 3 --dtype half --attention-backend fa3 --enable-metrics "
        "--mem-fraction-static 0.8 --log-level WARNING"
    )
    vllm = read(
        "m --tensor-parallel-size 2 --data_parallel_size=3 --dtype float16 --swap-space 4 "
        "--gpu-memory-utilization 0.8 --enable-auto-tool-choice --log-level warning"
    )
    assert sglang == vllm
    assert (vllm.model.tp_size, vllm.server.dp_size, vllm.model.dtype) == (2, 3, "float16")


@pytest.mark.parametrize(
    "flags", ["--ep-size 4", "--ep 4", "--expert-parallel-size 4", "--enable-expert-parallel"]
)
def test_each_name_for_expert_parallelism(flags):
    assert read(f"m --tp 4 {flags}").model.expert_teams == 4


def test_the_port_variable_that_kubernetes_injects_is_not_ours():
    assert read("m", TRUNKLINE_PORT="tcp://10.0.0.1:80").server.port == 30000


@pytest.mark.parametrize(
    ("line", "environment", "message"),
    [
        ("", {}, "name a model"),
        ("a --model-path b", {}, "given twice"),
        ("m --port 65536", {}, "--port must be at most 65535, not '65536'"),
        ("m --dp-size 0", {}, "--dp-size must be at least 1"),
        ("m --tp 3 --ep 2", {}, "--ep-size 2 must divide --tp-size 3"),
        ("m --tp 4 --ep 2 --enable-expert-parallel", {}, "contradicts --ep-size"),
        ("m --dp-size two", {}, "--dp-size must be a whole number"),
        ("m --drain-timeout nan", {}, "--drain-timeout must be a finite number"),
        ("m --max-total-tokens 1" + "0" * 30, {}, "finite number below"),
        ("m --device tpu", {}, "--device must be one of auto, cuda, cpu"),
        ("m --rope-scaling x", {}, "does not support --rope-scaling"),
        ("m --tokenizer x", {}, "does not support --tokenizer"),
        ("m", {"TRUNKLINE_LOG_REQUESTS": "maybe"}, "TRUNKLINE_LOG_REQUESTS must be true or false"),
        ("m", {"TRUNKLINE_API_KEY": ""}, "TRUNKLINE_API_KEY must be set to something"),
        ("m", {"TRUNKLINE_API_KEY": "a,"}, "TRUNKLINE_API_KEY must be set to something"),
        ("m --api-key ''", {}, "--api-key must be set to something"),
    ],
)
def test_a_wrong_value_is_refused_by_name(line, environment, message):
    with pytest.raises(UsageError, match=message):
        read(line, **environment)


@pytest.mark.parametrize("line", ["m --apikey hush", "m --apikey=hush", "m --api-key '[\"hush'"])
def test_errors_do_not_repeat_keys(line):
    with pytest.raises(UsageError) as error:
        read(line)
    assert "hush" not in str(error.value)


def test_public_values_hold_no_secret():
    settings = read("m --api-key hush --admin-api-key hush --gateway-secret-key hush")
    assert "hush" not in str(public_values(settings))


def test_help_lists_every_flag_and_the_command_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "trunkline", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert all(item.flag in result.stdout for item in declared(Settings))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "trunkline.cli" in imported
    assert not imported & {"torch", "numpy", "ray", "huggingface_hub", "starlette", "zmq"}
