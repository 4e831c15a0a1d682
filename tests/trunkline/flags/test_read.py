"""Flags and variables become settings."""

import json
import shlex
from collections import Counter

import msgspec
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness.flags import changes, read, reading
from trunkline.cli import launch_settings
from trunkline.flags import foreign
from trunkline.flags.given import Shape, UsageError
from trunkline.flags.translate import TRANSLATIONS
from trunkline.flags.values import shape, value_name
from trunkline.shared.settings import Settings
from trunkline.shared.settings.declare import declared, public_values

OURS = [flag for item in declared(Settings) for flag in (item.flag, *item.declaration.aliases)]
THEIRS = [
    *foreign.IGNORED_SWITCHES,
    *foreign.IGNORED_OPTIONS,
    *foreign.IGNORED_LISTS,
    *foreign.LIMITED,
    *foreign.SPELLINGS,
    *(set(TRANSLATIONS) - {"--served-model-name"}),
]
SAMPLES = {"tool_server": "host:1", "speculative_algorithm": "NGRAM"}
COMPANIONS = {
    "speculative_draft_model_path": "--speculative-algorithm STANDALONE",
    "prefill_workers": "--decode-workers 1",
    "decode_workers": "--prefill-workers 1",
}


def test_no_flags_give_the_declared_defaults():
    assert changes("m") == {"model_path": "m"}
    assert (read("m").server.host, read("m").server.port) == ("127.0.0.1", 30000)


def test_no_two_flags_share_a_name_and_every_spelling_has_its_flag():
    assert [flag for flag, count in Counter(OURS + THEIRS).items() if count > 1] == []
    assert set(foreign.SPELLINGS.values()) <= {*OURS, *THEIRS}


def _sample(item):
    name = value_name(item)
    if item.name in SAMPLES:
        return SAMPLES[item.name]
    if name.startswith("{"):
        return name[1:-1].split(",")[-1]
    if name == "JSON":
        return {"top_k": 1}
    return {"": bool, "N": int, "X": float, "TEXT": str}[name](item.declaration.minimum or 1)


def test_every_setting_is_set_alike_by_each_name_as_a_flag_a_variable_and_in_a_file(tmp_path):
    file = tmp_path / "config.yaml"
    for item in declared(Settings):
        value = _sample(item)
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        words = [] if shape(item) is Shape.SWITCH else [text]
        rest = COMPANIONS.get(item.name, "") + ("" if item.name == "model_path" else " m")
        for flag in (item.flag, *item.declaration.aliases):
            file.write_text(yaml.safe_dump({flag[2:]: value}))
            for result in (
                read(f"{rest} {shlex.join([flag, *words])}"),
                read(rest, **{"TRUNKLINE" + flag[1:].upper().replace("-", "_"): text}),
                read(f"{rest} --config {file}"),
            ):
                found = vars(vars(result)[item.group])[item.name]
                assert found == ((value,) if shape(item) is Shape.LIST else value), flag


def test_a_flag_wins_over_its_variable_and_that_over_the_file(tmp_path):
    (file := tmp_path / "c.yaml").write_text("model: f\nport: 1\ntp: 2\ndp: 2\napi-key: [f, g]\n")
    variables = {"TRUNKLINE_CONFIG": str(file), "TRUNKLINE_PORT": "2", "TRUNKLINE_TP_SIZE": "4"}
    assert changes("m --port 3 --api-key k", **variables) == {
        "model_path": "m",
        "port": 3,
        "tp_size": 4,
        "dp_size": 2,
        "api_key": ("k",),
    }
    assert read("m", TRUNKLINE_TP="2", TRUNKLINE_TP_SIZE="4").model.tp_size == 4


@pytest.mark.parametrize(
    ("line", "environment"),
    [
        ("--api-key a b", {}),
        ("--api-key a --api-key=b", {}),
        ("""--api-key '["a", "b"]'""", {}),
        ("", {"TRUNKLINE_API_KEY": "a, b"}),
        ("", {"TRUNKLINE_API_KEY": '["a","b"]\r'}),
    ],
)
def test_lists(line, environment):
    assert read(f"m {line}", **environment).server.api_key == ("a", "b")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m --Max_Model_Len=32K", {"context_length": 32768}),
        ("m \u2014max-model-len 1.5k", {"context_length": 1500}),
        ("m --max-model-len -1", {}),
        ("m --max-model-len auto", {}),
        ("m --dp 2.0 '--host=h\r'", {"dp_size": 2, "host": "h"}),
        ("--enforce-eager m", {"disable_cuda_graph": True}),
        ("--enforce-eager False m", {}),
        ("m --enforce-eager --no-enforce-eager", {}),
        ("m --enable-prefix-caching=false", {"disable_radix_cache": True}),
        ("--served-model-name a m", {"served_model_name": "a"}),
        ("--served-model-name a b --model m", {"served_model_name": "a", "model_aliases": ("b",)}),
        ("m --served-model-name a --served-model-name b", {"served_model_name": "b"}),
        ("--api-key a -- m", {"api_key": ("a",)}),
        ("m --chat-template '- {{ a }}'", {"chat_template": "- {{ a }}"}),
        ("m --chunked-prefill-size -1", {"chunked_prefill_size": -1}),
        ("m --tool-call-parser Hermes", {"tool_call_parser": "hermes"}),
        (
            "m --hf-overrides.a.b 1 --hf-overrides.a.c=x --rope-theta 5e5",
            {"json_model_override_args": {"a": {"b": 1, "c": "x"}, "rope_theta": 5e5}},
        ),
    ],
)
def test_forms_of_a_flag(line, expected):
    assert changes(line) == {"model_path": "m"} | expected


@pytest.mark.parametrize(
    "flags", ["--ep-size 4", "--ep 4", "--expert-parallel-size 4", "--enable-expert-parallel"]
)
def test_each_name_for_expert_parallelism(flags):
    assert read(f"m --tp 4 {flags}").model.ep_groups == 4


def test_the_variables_that_kubernetes_injects_are_not_ours():
    injected = {
        "TRUNKLINE_PORT": "tcp://10.0.0.1:80",
        "TRUNKLINE_SERVICE_HOST": "10.0.0.1",
        "TRUNKLINE_SERVICE_PORT_HTTP": "80",
        "TRUNKLINE_PORT_80_TCP_ADDR": "10.0.0.1",
        "TRUNKLINE_WORKERS_PORT": "tcp://10.0.0.2:80",
    }
    assert reading("m", **injected) == reading("m")


def test_a_misspelt_variable_gets_a_warning():
    assert reading("m", TRUNKLINE_APIKEY="hush", TRUNKLINE_BUILD_ID="7").warnings == [
        "TRUNKLINE_APIKEY sets nothing; did you mean TRUNKLINE_API_KEY?"
    ]


def test_vllms_key_variable_is_one_key_unless_any_is_given():
    assert reading("m", VLLM_API_KEY="a,b\r") == reading("m --api-key a,b")
    assert reading("m", VLLM_API_KEY="") == reading("m")
    assert reading("m --api-key own", VLLM_API_KEY="hush") == reading("m --api-key own")
    assert reading("m", TRUNKLINE_API_KEY="own", VLLM_API_KEY="hush") == reading("m --api-key own")


def test_openmps_variable_is_the_default_number_of_threads():
    assert reading("m", OMP_NUM_THREADS=" 3,1") == reading("m --cpu-threads 3")
    assert reading("m --cpu-threads 2", OMP_NUM_THREADS="3") == reading("m --cpu-threads 2")
    for useless in ("0", "auto"):
        found, (warning,) = reading("m", OMP_NUM_THREADS=useless)
        assert (found, "OMP_NUM_THREADS" in warning) == (read("m"), True)


def test_credentials_without_origins_get_a_warning():
    assert "without --allowed-origins" in reading("m --allow-credentials").warnings[0]
    assert not reading("m --allow-credentials --allowed-origins https://a.example").warnings


@pytest.mark.parametrize(("given", "most"), [(0, 0), (100, 100), (-1, 1024), (200000, 1024)])
def test_max_logprobs_takes_all_of_vllms_values(given, most):
    assert read(f"m --max-logprobs {given}").api.top_logprobs == most


@pytest.mark.parametrize(
    ("line", "environment", "message"),
    [
        ("", {}, "name a model"),
        ("a --model-path b", {}, "given twice"),
        ("a b", {}, "too many arguments"),
        ("m --port", {}, "--port needs a value"),
        ("m --port 65536", {}, "--port must be at most 65535, not '65536'"),
        ("m --dp-size 0", {}, "--dp-size must be at least 1"),
        ("m --tp 3 --ep 2", {}, "--ep-size 2 must divide --tp-size 3"),
        ("m --tp 4 --ep 2 --enable-expert-parallel", {}, "contradicts --ep-size"),
        ("m --dp-size two", {}, "--dp-size must be a whole number"),
        ("m --max-model-len 32.000", {}, "--max-model-len must be a whole number"),
        ("m --drain-timeout nan", {}, "--drain-timeout must be a finite number"),
        ("m --max-total-tokens 1" + "0" * 30, {}, "finite number below"),
        ("m --device tpu", {}, "--device must be one of auto, cuda, cpu"),
        ("m --tensor-paralel-size 2", {}, r"did you mean --tensor-parallel-size\?"),
        ("m --gpu-mem 0.5", {}, r"did you mean --gpu-memory-utilization\?"),
        ("m --middleware x --zzz", {}, "no flag --middleware, and no flag --zzz$"),
        ("m --gpu-id-step 2", {}, "--gpu-id-step '2' is not supported: choose GPUs with"),
        ("m --load-format gguf", {}, "safetensors"),
        ("m --enable-priority-scheduling", {}, "negate your requests' `priority`"),
        ("m --is-embedding --task generate", {}, "--runner pooling contradicts --task generate"),
        ("m --hf-overrides {a:1}", {}, "must be a JSON object.*double quotes"),
        ("m --hf-overrides [1]", {}, "must be a JSON object"),
        ("m --hf-overrides." + "a." * 40 + "a 1", {}, "at most 32 deep"),
        ("m --port.x 1", {}, "has no fields"),
        ("m --override-generation-config.top_p 7", {}, "top_p in .* from 0 to 1"),
        ("m --override-generation-config.beams 7", {}, "has 'beams'"),
        ("m '\r' --port 1", {}, "Windows line ends"),
        ("m", {"TRUNKLINE_LOG_REQUESTS": "maybe"}, "TRUNKLINE_LOG_REQUESTS must be true or false"),
        ("m", {"TRUNKLINE_API_KEY": ""}, "TRUNKLINE_API_KEY must be set to something"),
        ("m", {"TRUNKLINE_API_KEY": "a,"}, "TRUNKLINE_API_KEY must be set to something"),
        ("m --api-key ''", {}, "--api-key must be set to something"),
        ("m --api-key []", {}, "--api-key must be set to something"),
    ],
)
def test_a_wrong_value_is_refused_by_name(line, environment, message):
    with pytest.raises(UsageError, match=message):
        read(line, **environment)


@pytest.mark.parametrize(
    "flags",
    ["--apikey hush", "--apikey=hush", "--api-key '[\"hush'", "--api-key a -hushhush", "hush"],
)
def test_errors_do_not_repeat_keys(flags):
    with pytest.raises(UsageError) as error:
        read(f"m {flags}")
    assert "hush" not in str(error.value)


def test_public_values_hold_no_secret():
    settings = read("m --api-key hush --admin-api-key hush --gateway-secret-key hush")
    assert "hush" not in str(public_values(settings))


_VALUES = ["", "0", "1", "-1", "1e999", "true", "eagle", "a=b", "\ud800", "{}", "[]", '[{"a": 1}]']
_VALUES += ['{"method": 1, "num_speculative_tokens": []}', '{"model": "x"}', '{"a": 1e999}', "{"]
_WORDS = st.tuples(
    st.sampled_from(OURS + THEIRS) | st.sampled_from(list(TRANSLATIONS)),
    st.lists(st.sampled_from(_VALUES), max_size=2),
)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(_WORDS, max_size=2))
def test_any_line_is_refused_or_can_be_handed_to_a_child(flags):
    try:
        found = launch_settings("serve", ["m", *(w for f, v in flags for w in (f, *v))], {})
    except UsageError:
        return
    encoded = msgspec.msgpack.encode(found.settings)
    assert msgspec.msgpack.decode(encoded, type=Settings) == found.settings
