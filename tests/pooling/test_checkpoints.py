"""What a checkpoint's files and the flags make of it, and what is refused at the start."""

import pytest

from tests.harness.flags import read, reading
from tests.harness.pooling import served, tiny_encoder, write_json, write_modules
from trunkline.doctor.command import examine
from trunkline.gateway.pool.pool import Pool
from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Job, Load, Refusal, Texts, Welcome, WorkerInfo
from trunkline.shared.child import StartupError
from trunkline.shared.metrics import GatewayMetrics
from trunkline.shared.pooling import read_pooling
from trunkline.shared.settings.pool import PoolSettings
from trunkline.workers.pooling.engine import PoolingEngine, Shape

MEAN = ("Pooling", {"pooling_mode": "mean"})


def task(folder, architecture, flags="", **config):
    write_json(folder, "config.json", {"architectures": [architecture], **config})
    return str(read_pooling(folder, read(f"m {flags}")) or "generate")


@pytest.mark.parametrize(
    ("architecture", "flags", "expected"),
    [
        ("LlamaForCausalLM", "", "generate"),
        ("GPT2LMHeadModel", "", "generate"),
        ("BertLMHeadModel", "", "generate"),
        ("RobertaForCausalLM", "", "generate"),
        ("ModernBertDecoderForCausalLM", "", "generate"),
        ("Gemma3ForConditionalGeneration", "", "generate"),
        ("LlamaForCausalLM", "--is-embedding", "embed by lasttoken"),
        ("LlamaForCausalLM", "--convert embed", "embed by lasttoken"),
        ("Qwen3ForCausalLM", "--task score", "classify by lasttoken"),
        ("Qwen2ForRewardModel", "", "classify by lasttoken"),
        ("CamembertModel", "", "embed by mean"),
        ("BertForSequenceClassification", "--is-embedding", "classify by cls"),
        ("BertForSequenceClassification", "--task embed", "embed by mean"),
        ("BertForTokenClassification", "", "token_classify"),
    ],
)
def test_the_task_follows_the_architecture_and_the_flags(tmp_path, architecture, flags, expected):
    assert task(tmp_path, architecture, flags) == expected


def test_modules_make_a_language_model_an_embedder_but_not_a_reranker(tmp_path):
    write_modules(tmp_path, ("LogitScore", {"true_token_id": 1}))
    assert task(tmp_path, "Qwen3ForCausalLM") == "generate"
    write_modules(tmp_path, MEAN)
    modules = tmp_path / "modules.json"
    modules.write_text(modules.read_text(), "utf-8-sig")
    assert task(tmp_path, "Qwen3ForCausalLM") == "embed by mean"
    assert task(tmp_path, "Qwen3ForCausalLM", "--task generate") == "generate"
    assert task(tmp_path, "Qwen2ForCausalLM", is_causal=False) == "generate"  # gte-Qwen2


@pytest.mark.parametrize(
    ("architecture", "flags", "words"),
    [
        ("BertModel", "--tp-size 2", "--tp-size does not work with an encoder"),
        ("BertModel", "--quantization fp8", "--quantization does not work with an encoder"),
        ("BertModel", "--task classify", "needs a classifier"),
        ("BertModel", """--pooler-config '{"step_tag_id": 1}'""", "step_tag_id"),
        ("Qwen2ForRewardModel", "--speculative-algorithm NGRAM", "--speculative-algorithm"),
        ("Qwen2ForRewardModel", "--enable-lora", "--enable-lora"),
        ("Qwen2ForRewardModel", "--prefill-workers 1 --decode-workers 1", "--prefill-workers"),
        ("Qwen2ForRewardModel", "--enable-hierarchical-cache", "--enable-hierarchical-cache"),
        ("LlamaForCausalLM", "--allow-auto-truncate", "only for pooling models"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, architecture, flags, words):
    with pytest.raises(StartupError, match=words):
        task(tmp_path, architecture, flags)


@pytest.mark.parametrize(
    ("modules", "words"),
    [
        ([("Pooling", None)], "there is no 1_Pooling/config.json"),
        ([("Pooling", {"pooling_mode": "median"})], "median"),
        ([MEAN, ("LSTM", {"layers": 1})], "models.LSTM"),
        ([("Normalize", None), MEAN], "one Pooling, and then"),
    ],
)
def test_modules_that_cannot_be_followed_are_refused(tmp_path, modules, words):
    write_modules(tmp_path, *modules)
    with pytest.raises(StartupError, match=words):
        task(tmp_path, "BertModel")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", None),
        ("--context-length 131", "positions end at 130"),
        ("--enable-lora", "--enable-lora"),
        ("""--hf-overrides '{"position_embedding_type": "alibi"}'""", "alibi"),
        ("""--hf-overrides '{"architectures": ["BertForTokenClassification"]}'""", "classifier"),
        ("""--is-embedding --hf-overrides '{"architectures": ["MPNetModel"]}'""", "MPNetModel"),
    ],
)
def test_the_doctor_builds_the_model_as_a_worker_would(tmp_path, flags, words):
    tiny_encoder(tmp_path, num_hidden_layers=1)
    findings = [*examine(reading(f"{tmp_path} --device cpu --port 0 {flags}"))]
    failures = [str(each) for each in findings if each.level == "FAILED"]
    if words:
        assert len(failures) == 1 and words in failures[0]
    else:
        assert not failures
        assert any("embed by mean, 64 numbers from up to 130" in str(x) for x in findings)


def test_dummy_weights_need_only_the_configs(tmp_path):
    tiny_encoder(tmp_path, "ModernBert", "ForSequenceClassification")
    (tmp_path / "model.safetensors").unlink()
    with served(tmp_path, "--load-format dummy") as server:
        assert sum(server.post("/classify", input="a")["data"][0]["probs"]) == pytest.approx(1)


def packed(*numbers):
    return b"".join(each.to_bytes(4, "little", signed=True) for each in numbers)


@pytest.mark.parametrize(
    ("tokens", "texts"),
    [
        (packed(1), None),
        (packed(1, 2), Texts(packed(1))),
        (packed(1), Texts(packed(2, -1))),
        (packed(-1), Texts(packed(1))),
        (packed(1)[:3], Texts(packed(1))),
        (packed(1) * 9, Texts(packed(9))),
        (packed(1) * 2049, Texts(packed(1) * 2049)),
        (packed(1), Texts(packed(1), packed(1, 1))),
    ],
    ids=range(8),
)
def test_a_worker_refuses_a_malformed_job(tokens, texts):
    class NoSteps:
        load = launch = flush_cache = audit = lambda self: None

    engine = PoolingEngine(NoSteps(), Shape(10, 8, 4, False), overlap=False)
    engine.submit("gateway", 0, Job(tokens, 1, Sampling(0, 0), texts=texts))
    assert [each.reason for each in engine.step()["gateway"].refused] == [Refusal.INVALID]


def test_a_gateway_takes_only_workers_of_its_own_task():
    def objection(ours, theirs):
        pool = Pool(PoolSettings(), (), 0, "", GatewayMetrics(), pooling=ours)
        info = WorkerInfo("", "", 10, 8, 16, 0, 1, lark=True, pooling=theirs)
        return pool.objection(Welcome("id", info, Load(), shares=True, rollouts=True))

    assert objection("embed by mean", "embed by mean") is None
    assert "its task is 'generate'" in objection("embed by mean", "")
    assert "this gateway's is 'generate'" in objection("", "embed by cls")
