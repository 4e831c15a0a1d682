"""Launch lines in the forms that SGLang's and vLLM's docs, recipes and model cards give."""

import pytest

from tests.harness.flags import changes, reading
from trunkline.flags.given import UsageError

YARN = '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}'
STRETCHED = {
    "context_length": 131072,
    "json_model_override_args": {
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 32768,
        }
    },
}
NGRAM, NEXTN = {"speculative_algorithm": "NGRAM"}, {"speculative_algorithm": "NEXTN"}
DRAFT = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": "d"}
STEPS, PATH = "speculative_num_steps", "speculative_draft_model_path"
EAGLE = {"speculative_algorithm": "EAGLE"}
HEAD = {"speculative_algorithm": "EAGLE3", PATH: "org/head"}

GROUPS = {"tp_size": 8, "dp_attention_size": 4}
WHOLE_EXPERTS = {"enable_expert_parallel": True}
SECOND_NODE = {"tp_size": 16, "nnodes": 2, "node_rank": 1, "dist_init_addr": "h:5000"}
SGLANG = [
    ("--host 0.0.0.0 --port 8000 --trust-remote-code", {"host": "0.0.0.0", "port": 8000}),
    ("--tp 2 --dp 3 --enable-p2p-check", {"tp_size": 2, "dp_size": 3}),
    ("--mem-frac 0.7 --disable-radix", {"mem_fraction_static": 0.7, "disable_radix_cache": True}),
    ("--dtype half --log-level WARNING", {"dtype": "float16", "log_level": "warning"}),
    (
        "--attention-backend fa3 --enable-torch-compile --cuda-graph-bs 1 2 4 --random-seed 1",
        {"seed": 1},
    ),
    ("--tp 8 --dp 4 --enable-dp-attention --moe-a2a-backend deepep", GROUPS),
    ("--tp 8 --enable-dp-attention", {"tp_size": 8}),
    (
        "--tp 8 --dp 4 --enable-dp-attention --chunked-prefill-size 8K --max-running-requests 2",
        GROUPS | {"chunked_prefill_size": 2048, "max_running_requests": 1},
    ),
    ("--enable-priority-scheduling --schedule-low-priority-values-first", {}),
    ("--nnodes 1 --node-rank 0 --load-format auto", {}),
    ("--tp 16 --nnodes 2 --node-rank 1 --dist-init-addr h:5000", SECOND_NODE),
    (
        "--reasoning-parser deepseek-r1 --tool-call-parser qwen25",
        {"reasoning_parser": "deepseek-r1", "tool_call_parser": "qwen25"},
    ),
    (
        f"""--json-model-override-args '{{"rope_scaling":{YARN}}}' --context-length 131072""",
        STRETCHED,
    ),
    (
        "--quantization fp8 --kv-cache-dtype fp8_e5m2",
        {"quantization": "fp8", "kv_cache_dtype": "fp8_e5m2"},
    ),
    ("--tokenizer-path t --download-dir d", {"tokenizer_path": "t", "download_dir": "d"}),
    (
        "--speculative-algorithm NGRAM --speculative-num-draft-tokens 16 "
        "--speculative-ngram-max-match-window-size 12 --speculative-ngram-max-bfs-breadth 10",
        NGRAM | {STEPS: 15},
    ),
    (
        "--speculative-algorithm STANDALONE --speculative-draft-model-path d "
        "--speculative-num-steps 3 --speculative-eagle-topk 2 --speculative-num-draft-tokens 7",
        DRAFT | {STEPS: 3},
    ),
    ("--speculative-algorithm EAGLE --speculative-num-steps 1", NEXTN | {STEPS: 1}),
    ("--speculative-algo EAGLE --speculative-draft-model-path m", NEXTN),
    ("--speculative-algo NEXTN --speculative-draft-model-path org/V3-NextN", NEXTN),
    ("--speculative-algorithm EAGLE3 --speculative-draft-model-path org/head", HEAD),
    (
        "--speculative-algorithm EAGLE --speculative-draft-model-path org/head "
        "--speculative-num-steps 5 --speculative-eagle-topk 8 --speculative-num-draft-tokens 64 "
        "--speculative-token-map f.pt --speculative-accept-threshold-acc 1",
        HEAD | EAGLE | {STEPS: 5},
    ),
    ("--speculative-algorithm EAGLE3", {}),
    (
        "--enable-lora --lora-paths a=p b=q --max-loras-per-batch 2 --lora-backend csgmv "
        "--max-lora-rank 256 --lora-target-modules q_proj v_proj",
        {
            "enable_lora": True,
            "lora_paths": ("a=p", "b=q"),
            "max_loras_per_batch": 2,
            "max_lora_rank": 256,
        },
    ),
    (
        "--page-size 64 --enable-hierarchical-cache --hicache-ratio 3 --hicache-size 0 "
        "--hicache-io-backend kernel --hicache-write-policy write_through "
        "--hicache-storage-backend file --hicache-storage-prefetch-policy timeout",
        {"enable_hierarchical_cache": True, "hicache_ratio": 3},
    ),
    (
        "--disaggregation-mode decode --port 30001 --base-gpu-id 1 "
        "--disaggregation-ib-device mlx5_0 --disaggregation-transfer-backend nixl",
        {"disaggregation_mode": "decode", "port": 30001, "base_gpu_id": 1},
    ),
    (
        "--pd-disaggregation --prefill http://127.0.0.1:30000 8998 --decode http://127.0.0.1:30001",
        {"worker_urls": ("tcp://127.0.0.1:30000", "tcp://127.0.0.1:30001")},
    ),
]

VLLM = [
    ("--tensor-parallel-size 2 --data_parallel_size=3 -pp 1", {"tp_size": 2, "dp_size": 3}),
    ("-tp 16 --nnodes 2 --node-rank 1 --master-addr h --master-port 5000 --headless", SECOND_NODE),
    ("-dp 4 -tp 2 --enable-expert-parallel", GROUPS | WHOLE_EXPERTS),
    ("-dp 4 -tp 2 --ep-size 2 --enable-expert-parallel", GROUPS | WHOLE_EXPERTS),
    ("-dp 4 --enable-expert-parallel --dp-attention-size 1", {"dp_size": 4} | WHOLE_EXPERTS),
    (
        "-dp 8 -tp 2 --data-parallel-size-local 4 --data-parallel-start-rank 4 --headless "
        "--data-parallel-address h --data-parallel-rpc-port 5000",
        SECOND_NODE | {"dp_attention_size": 8},
    ),
    ("-n 2 -r 0 --master-addr ::1", {"nnodes": 2, "dist_init_addr": "[::1]:29501"}),
    ("-tp 8 --enable-expert-parallel", {"tp_size": 8, "enable_expert_parallel": True}),
    (
        "--gpu-memory-utilization 0.90 --max-num-seqs 512 --max-num-batched-tokens 8192",
        {"mem_fraction_static": 0.9, "max_running_requests": 512, "chunked_prefill_size": 8192},
    ),
    (
        "--enable-auto-tool-choice --tool-call-parser hermes --enable-reasoning "
        "--reasoning-parser deepseek_r1",
        {"tool_call_parser": "hermes", "reasoning_parser": "deepseek_r1"},
    ),
    ("--tokenizer_mode mistral --config_format mistral --load_format mistral", {}),
    ("-O3 -cc.mode=3 --enable-chunked-prefill false --seed 42 --enable-multimodal", {"seed": 42}),
    ("--limit-mm-per-prompt.image 4", {"limit_mm_per_prompt": {"image": 4}}),
    ("--limit-mm-per-prompt image=4,video=0", {"limit_mm_per_prompt": {"image": 4, "video": 0}}),
    ("--no-enable-log-requests --no-async-scheduling --swap-space 16", {}),
    ("--task generate", {"task": "generate"}),
    ("--task embedding", {"task": "embed"}),
    ("--runner pooling --convert classify", {"runner": "pooling", "task": "classify"}),
    ("--is-embedding --convert none", {"runner": "pooling"}),
    ("--served-model-name a b c", {"served_model_name": "a", "model_aliases": ("b", "c")}),
    (f"--rope-scaling '{YARN}' --max-model-len 131072", STRETCHED),
    (f"""--hf-overrides '{{"rope_scaling":{YARN}}}' --max-model-len 128K""", STRETCHED),
    (
        """--default-chat-template-kwargs '{"enable_thinking": false}'""",
        {"default_chat_template_kwargs": {"enable_thinking": False}},
    ),
    (
        """--generation-config vllm --override-generation-config '{"temperature": 0.5}'""",
        {"sampling_defaults": "openai", "override_generation_config": {"temperature": 0.5}},
    ),
    (
        "--structured-outputs-config.backend xgrammar "
        "--structured-outputs-config.disable_any_whitespace True",
        {"constrained_json_disable_any_whitespace": True},
    ),
    ("-q fp8 --kv-cache-dtype fp8", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    (
        """--speculative-config '{"method": "ngram", "num_speculative_tokens": 5, """
        """"prompt_lookup_max": 4}'""",
        NGRAM | {STEPS: 5},
    ),
    ("""--speculative_config '{"model": "d", "num_speculative_tokens": 5}'""", DRAFT | {STEPS: 5}),
    (
        "--speculative-config.method mtp --speculative-config.num_speculative_tokens 1",
        NEXTN | {STEPS: 1},
    ),
    ("--speculative_model d --num_speculative_tokens 5 --use-v2-block-manager", DRAFT | {STEPS: 5}),
    ("--speculative-model [ngram] --ngram-prompt-lookup-max 4", NGRAM),
    ("""--speculative-config '{"method": "eagle3", "model": "org/head"}'""", HEAD),
    ("""--speculative-config '{"method": "qwen3_next_mtp"}'""", NEXTN),
    ("""--speculative-config '{"method": "eagle"}'""", NEXTN),
    (
        """--speculative-config '{"model": "a-speculator.eagle3"}'""",
        HEAD | {PATH: "a-speculator.eagle3"},
    ),
    (
        """--speculative-config '{"model": "org/EAGLE-8B", "num_speculative_tokens": 2}'""",
        EAGLE | {PATH: "org/EAGLE-8B", STEPS: 2},
    ),
    (
        """--enable-lora --lora-modules a=p '{"name": "b", "path": "q"}' --max-loras 4""",
        {
            "enable_lora": True,
            "lora_paths": ("a=p", '{"name": "b", "path": "q"}'),
            "max_loras_per_batch": 4,
        },
    ),
    ("--kv-offloading-size 40", {"enable_hierarchical_cache": True, "hicache_size": 40}),
    (
        """--kv-transfer-config '{"kv_connector":"LMCacheConnectorV1","kv_role":"kv_both"}'""",
        {"enable_hierarchical_cache": True},
    ),
    (
        """--kv-transfer-config '{"kv_connector":"P2pNcclConnector","kv_role":"kv_producer"}'""",
        {"disaggregation_mode": "prefill"},
    ),
]


@pytest.mark.parametrize(
    ("line", "expected"),
    [(f"--model-path m {flags}", expected) for flags, expected in SGLANG]
    + [(f"m {flags}", expected) for flags, expected in VLLM],
)
def test_a_launch_line_carries_over(line, expected):
    assert changes(line) == {"model_path": "m"} | expected


def test_what_is_dropped_is_named_with_its_reason():
    line = "m --swap-space 4 --trust-remote --speculative-config.method medusa --tp 2"
    assert reading(line).warnings == [
        "Ignoring what only tunes another server: --swap-space, --trust-remote",
        "Ignoring --speculative-config: the method 'medusa' is not supported; try ngram",
    ]
    [copies] = reading("m --tp 8 --dp 3 --enable-dp-attention").warnings
    assert copies == "Ignoring --dp: with --enable-dp-attention it must divide --tp-size"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-dp 4 --data-parallel-size-local 3", "equally many ranks"),
        ("-dp 4 --data-parallel-size-local 0", "equally many ranks"),
        ("-dp 4 --data-parallel-size-local x", "must be a whole number"),
        ("--headless", "use `trunkline worker`"),
        ("--tp 3 --dp-attention-size 2", "must divide --tp-size 3"),
        ("--tp 2 --dp 2 --pp 2 --enable-dp-attention", "--pp-size does not work with data-par"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(flags, words):
    with pytest.raises(UsageError, match=words):
        reading(f"m {flags}")
