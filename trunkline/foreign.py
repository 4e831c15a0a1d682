"""What launch lines written for SGLang or vLLM hold that has no meaning here.

A flag belongs in this list only if ignoring it cannot change an answer or who may get one. Every
other unknown flag is refused.
"""

IGNORED_SWITCHES = (
    "--async-scheduling",
    "--disable-custom-all-reduce",
    "--disable-cuda-graph-padding",
    "--disable-log-requests",
    "--disable-log-stats",
    "--disable-overlap-schedule",
    "--disable-piecewise-cuda-graph",
    "--disable-uvicorn-access-log",
    "--enable-auto-tool-choice",
    "--enable-cache-report",
    "--enable-chunked-prefill",
    "--enable-metrics",
    "--enable-mixed-chunk",
    "--enable-p2p-check",
    "--enable-prefix-caching",
    "--enable-prompt-tokens-details",
    "--enable-request-id-headers",
    "--enable-torch-compile",
    "--skip-server-warmup",
    "--trust-remote-code",
)

IGNORED_OPTIONS = (
    "--attention-backend",
    "--block-size",
    "--compilation-config",
    "--cuda-graph-max-bs",
    "--decode-log-interval",
    "--detokenizer-worker-num",
    "--distributed-executor-backend",
    "--grammar-backend",
    "--guided-decoding-backend",
    "--log-level-http",
    "--max-prefill-tokens",
    "--max-seq-len-to-capture",
    "--nccl-port",
    "--num-continuous-decode-steps",
    "--page-size",
    "--sampling-backend",
    "--schedule-conservativeness",
    "--schedule-policy",
    "--stream-interval",
    "--swap-space",
    "--torch-compile-max-bs",
    "--uvicorn-log-level",
)

# Their spellings of our choices, by setting.
SYNONYMS = {
    ("dtype", "half"): "float16",
    ("dtype", "float"): "float32",
    ("log_level", "warn"): "warning",
    ("log_level", "critical"): "error",
}
