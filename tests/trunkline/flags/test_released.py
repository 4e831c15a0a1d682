"""Lines that a release accepted keep their meaning."""

import re
import subprocess
import sys

import pytest

from tests.harness.flags import changes, reading
from trunkline.flags.given import Shape
from trunkline.flags.names import find

# Every name and alias that `serve` accepted in commit f4253b3.
SWITCHES = """
    --async-scheduling --collect-tokens-histogram --constrained-json-disable-any-whitespace
    --disable-cascade-attn --disable-chunked-prefix-cache --disable-cuda-graph
    --disable-cuda-graph-padding --disable-custom-all-reduce --disable-fastapi-docs
    --disable-frontend-multiprocessing --disable-hybrid-kv-cache-manager --disable-hybrid-swa-memory
    --disable-log-requests --disable-log-stats --disable-outlines-disk-cache
    --disable-overlap-schedule --disable-piecewise-cuda-graph --disable-radix --disable-radix-cache
    --disable-shared-experts-fusion --disable-uvicorn-access-log --enable-auto-tool-choice
    --enable-cache-report --enable-chunked-prefill --enable-dbo --enable-dp-attention
    --enable-dp-lm-head --enable-dynamic-batch-tokenizer --enable-ep-moe --enable-eplb
    --enable-expert-parallel --enable-flashinfer-allreduce-fusion --enable-flashinfer-mla
    --enable-hierarchical-cache --enable-lmcache --enable-log-requests --enable-lora
    --enable-metrics --enable-metrics-for-all-schedulers --enable-mixed-chunk --enable-mscclpp
    --enable-nccl-nvls --enable-p2p-check --enable-piecewise-cuda-graph --enable-prefix-caching
    --enable-priority-scheduling --enable-prompt-tokens-details --enable-reasoning
    --enable-request-id-headers --enable-request-time-stats-logging --enable-server-load-tracking
    --enable-single-batch-overlap --enable-symm-mem --enable-tokenizer-batch-encode
    --enable-torch-compile --enable-torch-symm-mem --enable-trace --enable-two-batch-overlap
    --enforce-eager --escape-special-tokens --fully-sharded-loras --isolate-cache-by-key
    --language-model-only --log-requests --no-enable-prefix-caching --pd-disaggregation
    --prefill-round-robin-balance --schedule-low-priority-values-first --show-time-cost
    --skip-server-warmup --sleep-on-idle --trust-remote --trust-remote-code --use-tqdm-on-load
    --use-v2-block-manager --weight-loader-disable-mmap
""".split()  # noqa: SIM905

OPTIONS = """
    --admin-api-key --all2all-backend --api-server-count --attention-backend --attention-config
    --background-lease-seconds --base-gpu-id --block-size --chat-template
    --chat-template-content-format --chunked-prefill --chunked-prefill-size --code-revision
    --compilation-config --config --config-format --context-len --context-length --convert
    --cpu-offload-gb --cpu-threads --cuda-graph-max-bs --cuda-graph-max-bs-decode --data-dir
    --data-parallel-size --decode-attention-backend --decode-log-interval --decode-workers
    --deepep-mode --detokenizer-worker-num --device --disable-access-log-for-endpoints
    --disaggregation-bootstrap-port --disaggregation-ib-device --disaggregation-min-tokens
    --disaggregation-mode --disaggregation-timeout --disaggregation-transfer-backend
    --disaggregation-transport --dist-init-addr --dist-timeout --distributed-executor-backend
    --download-dir --dp --dp-size --drain-timeout --dtype --ep --ep-num-redundant-experts --ep-size
    --eplb-config --expert-parallel-size --failover-timeout --fp8-gemm-backend --gateway-secret-key
    --generation-config --gpu-id-step --gpu-memory-utilization --grammar-backend --grammar-cache-mb
    --grammar-timeout --guided-decoding-backend --heartbeat-timeout --hicache-io-backend
    --hicache-mem-layout --hicache-ratio --hicache-size --hicache-storage-backend
    --hicache-storage-backend-extra-config --hicache-storage-dir --hicache-storage-prefetch-policy
    --hicache-storage-size --hicache-storage-timeout --hicache-write-policy --host
    --keep-alive-timeout --kv-cache-dtype --kv-offloading-backend --kv-offloading-size
    --limit-mm-per-prompt --load-balance-method --load-format --log-format --log-level
    --log-level-http --log-requests-level --long-prefill-token-threshold --lora-backend --lora-dtype
    --lora-eviction-policy --max-cpu-loras --max-cudagraph-capture-size --max-loaded-loras
    --max-log-len --max-logprobs --max-lora-chunk-size --max-lora-rank --max-loras
    --max-loras-per-batch --max-model-len --max-num-batched-tokens --max-num-partial-prefills
    --max-num-seqs --max-parallel-loading-workers --max-prefill-tokens --max-queued-requests
    --max-queued-tokens --max-replay-tokens --max-request-crashes --max-running-request
    --max-running-requests --max-seq-len-to-capture --max-tool-calls --max-total-tokens --mem-frac
    --mem-fraction --mem-fraction-static --model --model-impl --model-loader-extra-config
    --model-path --moe-a2a-backend --moe-backend --moe-dense-tp-size --moe-runner-backend
    --nccl-port --ngram-prompt-lookup-max --ngram-prompt-lookup-min --nnodes --node-rank
    --num-continuous-decode-steps --num-scheduler-steps --num-speculative-tokens
    --optimization-level --otlp-traces-endpoint --page-size --performance-mode
    --piecewise-cuda-graph-max-tokens --pipeline-parallel-size --policy --port --pp --pp-size
    --prefill-attention-backend --prefill-workers --prefix-caching-hash-algo --quant --quantization
    --radix-eviction-policy --random-seed --ray-address --ray-gateway-nodes --reasoning-parser
    --request-timeout --response-role --revision --rope-theta --runner --safetensors-load-strategy
    --sampling-backend --sampling-defaults --schedule-conservativeness --schedule-policy
    --scheduler-recv-interval --scheduling-policy --seed --shutdown-timeout --speculative-algo
    --speculative-algorithm --speculative-attention-mode --speculative-draft-model
    --speculative-draft-model-path --speculative-draft-model-revision
    --speculative-draft-tensor-parallel-size --speculative-eagle-topk --speculative-model
    --speculative-ngram-branch-length --speculative-ngram-capacity --speculative-ngram-match-type
    --speculative-ngram-max-bfs-breadth --speculative-ngram-max-match-window-size
    --speculative-ngram-min-bfs-breadth --speculative-ngram-min-match-window-size
    --speculative-num-draft-tokens --speculative-num-steps --speculative-token-map --ssl-ca-certs
    --ssl-certfile --ssl-keyfile --ssl-keyfile-password --startup-timeout --step-timeout --store
    --store-max-mb --store-retention-days --stream-interval --swap-space --task
    --tensor-parallel-size --timeout-keep-alive --token-cache-mb --tokenizer --tokenizer-mode
    --tokenizer-path --tokenizer-worker-num --tool-call-parser --tool-result-characters
    --tool-timeout --torch-compile-max-bs --tp --tp-size --triton-attention-num-kv-splits
    --uvicorn-log-level --watchdog-timeout --worker-public-key --worker-secret-key -O -asc -cc -dp
    -pp -q -tp
""".split()  # noqa: SIM905

LISTS = """
    --allowed-lora-dirs --allowed-origins --api-key --bucket-e2e-request-latency
    --bucket-inter-token-latency --bucket-time-to-first-token --cuda-graph-bs --cuda-graph-sizes
    --cudagraph-capture-sizes --decode --gateway-public-keys --lora-modules --lora-paths
    --lora-target-modules --model-aliases --numa-node --prefill --served-model-name --tool-server
    --worker-urls
""".split()  # noqa: SIM905

OBJECTS = """
    --default-chat-template-kwargs --hf-overrides --json-model-override-args --kv-transfer-config
    --override-generation-config --preferred-sampling-params --rope-scaling --speculative-config
    --structured-outputs-config -sc
""".split()  # noqa: SIM905

BENCH = """
    --model --api-key --concurrency --rate --seconds --workload --input-tokens --output-tokens
    --extra-body --output --plot --processes --patience
""".split()  # noqa: SIM905

BATCH = "-i --input-file --input_file -o --output-file --output_file --url --concurrency".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("names", "shapes"),
    [
        (SWITCHES, {Shape.SWITCH}),
        ([f"--no-{name[2:]}" for name in SWITCHES if "--no-" not in name], {Shape.SWITCH}),
        (OPTIONS, set(Shape) - {Shape.SWITCH}),
        (LISTS, {Shape.LIST, Shape.NAMES}),
        (OBJECTS, {Shape.OBJECT}),
    ],
    ids=["switches", "negations", "options", "lists", "objects"],
)
def test_every_flag_is_known_and_takes_the_values_that_it_did(names, shapes):
    assert [name for name in names if not (flag := find(name)) or flag.shape not in shapes] == []


@pytest.mark.parametrize(
    ("command", "names"),
    [
        *(("bench", BENCH), ("batch", BATCH), ("run-batch", BATCH), ("keys", ["--help"])),
        *((name, ["--tp-size"]) for name in ("serve", "gateway", "worker", "doctor")),
    ],
)
def test_every_command_offers_the_flags_that_it_did(command, names):
    text = subprocess.check_output(
        [sys.executable, "-m", "trunkline", command, "--help"], text=True
    )
    assert set(names) - set(re.findall(r"-[\w-]+", text)) == set()


@pytest.mark.parametrize(
    ("line", "environment", "expected"),
    [
        ("m --disable-radix-cache --enable-prefix-caching", {}, {"disable_radix_cache": True}),
        (
            "m --enable-prefix-caching",
            {"TRUNKLINE_DISABLE_RADIX_CACHE": "1"},
            {"disable_radix_cache": True},
        ),
        ("m --log-requests", {"TRUNKLINE_LOG_REQUESTS": "all"}, {"log_requests": True}),
        ("m --api-key k", {"TRUNKLINE_API_KEY": '["'}, {"api_key": ("k",)}),
        ("m", {"TRUNKLINE_API_KEY": "{a, b\n"}, {"api_key": ("{a", "b")}),
        ("m --admin-api-key \u2013k", {}, {"admin_api_key": "\u2013k"}),
        ("m --chat-template '--x={{ a }}'", {}, {"chat_template": "--x={{ a }}"}),
        ("m --model other --model m", {}, {}),
    ],
)
def test_a_line_reads_as_it_did(line, environment, expected):
    assert changes(line, **environment) == {"model_path": "m", **expected}


HEAD = """-sc '{"method": "eagle3", "model": "h"}'"""
EAGLE3 = {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": "h"}


@pytest.mark.parametrize(
    ("flags", "expected", "warning"),
    [
        ("--speculative-algorithm EAGLE3 --speculative-draft-model-path ''", {}, "name a head"),
        (f"{HEAD} -sc.num_speculative_tokens 0", EAGLE3, "num_speculative_tokens in -sc"),
        (f"{HEAD} --speculative-algorithm NGRAM", {"speculative_algorithm": "NGRAM"}, "no model"),
        ("--max-logprobs all", {}, "--max-logprobs must be a whole number"),
        ("--model-impl other", {}, "--model-impl must be one of"),
    ],
)
def test_a_value_that_was_ignored_is_not_refused_now(flags, expected, warning):
    assert changes(f"m {flags}") == {"model_path": "m", **expected}
    assert warning in " ".join(reading(f"m {flags}").warnings)


@pytest.mark.parametrize(
    ("value", "images"),
    [
        *((each, 4) for each in ("IMAGE=4", '{"image": "4"}', '{"image": {"count": 4.0}}')),
        ('{"image": null}', 999),
        *((each, 0) for each in ("", "image=-1", "{image:4}", "[]", '{"image": true}')),
    ],
)
def test_a_limit_on_images_that_cannot_be_read_admits_none(value, images):
    settings, warnings = reading(f"m --limit-mm-per-prompt '{value}'")
    assert settings.media.max_images == images
    assert ["only text is served" in each for each in warnings] == [True] * (not images)


def test_a_folder_named_like_a_truth_may_follow_a_switch(tmp_path, monkeypatch):
    (tmp_path / "1").mkdir()
    monkeypatch.chdir(tmp_path)
    assert changes("--log-requests 1") == {"model_path": "1", "log_requests": True}
    assert changes("m --log-requests 1") == {"model_path": "m", "log_requests": True}


@pytest.mark.parametrize(
    ("value", "meant"),
    [("transformers",) * 2, ("sglang", "native"), ("vllm", "native"), ("terratorch", None)],
)
def test_the_other_servers_values_of_model_impl_are_read(value, meant):
    assert changes(f"m --model-impl {value}").get("model_impl") == meant


def test_nextn_drafts_natively_whatever_model_impl_says():
    assert "model_impl" not in changes("m --model-impl transformers --speculative-algorithm NEXTN")
