"""Flags and values of SGLang and vLLM that set nothing here, or are spelt otherwise.

A flag is ignored only if that cannot change what may be answered, or to whom. Any flag that is
neither here, nor ours, nor in `translate.py` is refused.
"""

from typing import NamedTuple

IGNORED_SWITCHES = """
    --async-scheduling --collect-tokens-histogram --disable-cascade-attn
    --disable-chunked-prefix-cache --disable-cuda-graph-padding --disable-custom-all-reduce
    --disable-fastapi-docs --disable-frontend-multiprocessing --disable-hybrid-kv-cache-manager
    --disable-hybrid-swa-memory --disable-log-requests
    --disable-outlines-disk-cache --disable-overlap-schedule --disable-piecewise-cuda-graph
    --disable-shared-experts-fusion --disable-uvicorn-access-log --enable-auto-tool-choice
    --enable-cache-report --enable-chunked-prefill --enable-dbo --enable-dp-lm-head
    --enable-dynamic-batch-tokenizer --enable-eplb --enable-flashinfer-allreduce-fusion
    --enable-flashinfer-mla --enable-metrics --enable-metrics-for-all-schedulers
    --enable-mixed-chunk --enable-mscclpp --enable-multimodal --enable-nccl-nvls --enable-p2p-check
    --enable-piecewise-cuda-graph --enable-prompt-tokens-details --enable-reasoning
    --enable-request-id-headers --enable-request-time-stats-logging --enable-server-load-tracking
    --enable-single-batch-overlap --enable-symm-mem --enable-tokenizer-batch-encode
    --enable-torch-compile --enable-torch-symm-mem --enable-trace --enable-two-batch-overlap
    --fully-sharded-loras --pd-disaggregation --prefill-round-robin-balance
    --show-time-cost --skip-server-warmup --sleep-on-idle --trust-remote-code --use-tqdm-on-load
    --enable-weights-cpu-backup --use-v2-block-manager --weight-loader-disable-mmap
""".split()  # noqa: SIM905

IGNORED_OPTIONS = """
    --all2all-backend --attention-backend --attention-config --block-size --code-revision
    --compilation-config --cuda-graph-max-bs --cuda-graph-max-bs-decode --decode-attention-backend
    --decode-log-interval --deepep-mode --detokenizer-worker-num --disable-access-log-for-endpoints
    --disaggregation-ib-device --disaggregation-transport --dist-timeout
    --ep-num-redundant-experts --eplb-config --fp8-gemm-backend
    --grammar-backend --guided-decoding-backend --hicache-io-backend --hicache-mem-layout
    --hicache-storage-backend-extra-config --hicache-storage-prefetch-policy --hicache-write-policy
    --kv-offloading-backend --log-level-http --log-requests-level
    --long-prefill-token-threshold --lora-backend --lora-dtype --lora-eviction-policy
    --max-cudagraph-capture-size --max-log-len --max-lora-chunk-size
    --max-num-partial-prefills --max-parallel-loading-workers --max-prefill-tokens
    --max-seq-len-to-capture --model-loader-extra-config --moe-a2a-backend
    --moe-backend --moe-dense-tp-size --moe-runner-backend --nccl-port --ngram-prompt-lookup-max
    --ngram-prompt-lookup-min --num-continuous-decode-steps --num-scheduler-steps
    --optimization-level --page-size --performance-mode --piecewise-cuda-graph-max-tokens
    --prefill-attention-backend --prefix-caching-hash-algo --radix-eviction-policy
    --safetensors-load-strategy --sampling-backend --schedule-conservativeness --schedule-policy
    --scheduler-recv-interval --scheduling-policy --speculative-accept-threshold-acc
    --speculative-accept-threshold-single --speculative-attention-mode
    --speculative-draft-attention-backend --speculative-draft-load-format
    --speculative-draft-model-quantization --speculative-moe-a2a-backend
    --speculative-moe-runner-backend
    --speculative-draft-model-revision --speculative-draft-tensor-parallel-size
    --speculative-eagle-topk --speculative-ngram-branch-length --speculative-ngram-capacity
    --speculative-ngram-match-type --speculative-ngram-max-bfs-breadth
    --speculative-ngram-max-match-window-size --speculative-ngram-min-bfs-breadth
    --speculative-ngram-min-match-window-size --speculative-token-map --stream-interval --swap-space
    --torch-compile-max-bs --triton-attention-num-kv-splits --uvicorn-log-level
    --weight-transfer-config
""".split()  # noqa: SIM905

IGNORED_LISTS = """
    --bucket-e2e-request-latency --bucket-inter-token-latency --bucket-time-to-first-token
    --cuda-graph-bs --cuda-graph-sizes --cudagraph-capture-sizes --lora-target-modules --numa-node
""".split()  # noqa: SIM905


class Limited(NamedTuple):
    """A flag that is ignored with some values, and refused with any other."""

    harmless: tuple[str, ...]
    way_out: str


_SAFETENSORS = "weights and configs are read in Hugging Face's safetensors format"
LIMITED = {
    "--chat-template-content-format": Limited(("auto", "string"), "templates get plain text"),
    "--config-format": Limited(("auto", "hf", "mistral"), _SAFETENSORS),
    "--cpu-offload-gb": Limited(("0",), "use --tp-size or --quantization to make weights fit"),
    "--gpu-id-step": Limited(("1",), "choose GPUs with CUDA_VISIBLE_DEVICES"),
    "--response-role": Limited(("assistant",), "answers have the role `assistant`"),
    "--tokenizer-mode": Limited(("auto", "hf", "slow", "mistral"), "`tokenizer.json` is used"),
}

# Rarer names, short forms, and the abbreviations that SGLang's lines commonly have. Not any prefix
# will do: a later flag would change what it means.
SPELLINGS = {
    "-asc": "--tokenizer-worker-num",
    "-cc": "--compilation-config",
    "-dp": "--dp-size",
    "-dpa": "--data-parallel-address",
    "-dpl": "--data-parallel-size-local",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-n": "--nnodes",
    "-O": "--compilation-config",
    "-pp": "--pp-size",
    "-q": "--quantization",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-tp": "--tp-size",
    "--chunked-prefill": "--chunked-prefill-size",
    "--context-len": "--context-length",
    "--disable-radix": "--disable-radix-cache",
    "--data-parallel-backend": "--distributed-executor-backend",
    "--enable-ep-moe": "--enable-expert-parallel",
    "--enable-lmcache": "--enable-hierarchical-cache",
    "--max-running-request": "--max-running-requests",
    "--limit-mm-data-per-request": "--limit-mm-per-prompt",
    "--mem-frac": "--mem-fraction-static",
    "--mem-fraction": "--mem-fraction-static",
    "--nccl-init": "--dist-init-addr",
    "--policy": "--load-balance-method",
    "--preferred-sampling-params": "--override-generation-config",
    "--quant": "--quantization",
    "--shutdown-timeout": "--drain-timeout",
    "--trust-remote": "--trust-remote-code",
}

# Their spellings of our choices, by setting.
SYNONYMS = {
    ("disaggregation_transfer_backend", "mooncake"): "auto",
    ("disaggregation_transfer_backend", "nixl"): "auto",
    ("dtype", "half"): "float16",
    ("dtype", "fp16"): "float16",
    ("dtype", "bf16"): "bfloat16",
    ("dtype", "float"): "float32",
    ("load_format", "fastsafetensors"): "auto",
    ("load_format", "hf"): "auto",
    ("load_format", "mistral"): "auto",
    ("load_format", "runai_streamer"): "auto",
    ("log_level", "warn"): "warning",
    ("log_level", "critical"): "error",
    ("model_impl", "mindspore"): "auto",
    ("model_impl", "sglang"): "native",
    ("model_impl", "terratorch"): "auto",
    ("model_impl", "vllm"): "native",
    ("task", "embedding"): "embed",
}
UNSET = frozenset({("context_length", "auto"), ("context_length", "-1"), ("quantization", "none")})
PAIRS = ("--limit-mm-per-prompt",)  # JSON flags that vLLM once took as `image=4,video=0`
CASELESS = ("quantization", "reasoning_parser", "tool_call_parser")  # choices checked later
