"""Print an H100's physical limit for each workload, in output tokens per second.

Per output token: the slower of reading the weights once per step and doing the matrix work,
plus reading the KV cache (a shared prefix once per step) and attention for new prompt tokens.
Launches, norms, sampling and the host count as free, so no server reaches these figures.
"""

import argparse

from bench.checkpoint import SHAPES
from trunkline.bench.client import Json
from trunkline.bench.workloads import WORKLOADS, Workload

CARD = "H100 80GB HBM3"
BYTES_PER_S, FLOPS = 3.0e12, 798e12  # measured on that card: a copy and a bf16 matrix product
TEMPLATE_TOKENS, NEW_TEMPLATE_TOKENS = 54, 8
DENSE = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite")


def limit(config: Json, load: Workload) -> float | None:
    """For a dense model's `config.json`, in 16 bits; None where the formula does not apply."""
    dense = config.get("model_type") in DENSE and "quantization_config" not in config
    if not dense or load.turns > 1 or load.beside or load.picture_side:
        return None
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    query, key = heads * head_dim, config.get("num_key_value_heads", heads) * head_dim
    body = layers * hidden * (2 * query + 2 * key + 3 * config["intermediate_size"])
    head = hidden * config["vocab_size"]

    prefill = (load.prompt_tokens + NEW_TEMPLATE_TOKENS) / load.max_tokens
    weights = 2 * (body + head) / BYTES_PER_S / load.clients
    matmul = 2 * (body * (1 + prefill) + head) / FLOPS
    own = TEMPLATE_TOKENS + load.prompt_tokens + load.max_tokens / 2
    shared = load.shared_tokens * load.system_prompts / load.clients
    cache = (own + shared) * layers * key * 2 * 2 / BYTES_PER_S
    context = load.shared_tokens + load.prompt_tokens / 2
    attention = prefill * context * layers * query * 4 / FLOPS
    return float(round(1 / (max(weights, matmul) + cache + attention)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.limits", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["0.6b", "8b"])
    for shape in parser.parse_args().shapes:
        for name, load in WORKLOADS.items():
            if figure := limit(SHAPES[shape], load):
                print(f"{shape:5} {name:8} {figure:9,.0f}")


if __name__ == "__main__":
    main()
