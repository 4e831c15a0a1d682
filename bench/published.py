"""Judges each folder of configs, and serves a tiny seeded model of each that the doctor accepts.

transformers names the tensors as it would publish them, and reads them back as the reference.
"""

import argparse
import copy
import json
import math
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from bench.packed import quantized
from trunkline.bench.client import Json
from trunkline.doctor.architecture import check_architecture
from trunkline.doctor.finding import Finding, first_line
from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Job
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.settings import Settings
from trunkline.shared.settings.engine import EngineSettings
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.build import build_engine, build_grammars, build_rank
from trunkline.workers.parallel.group import Group

LAYERS, VOCABULARY, PROMPT, ANSWER = 8, 256, 40, 12
MOST_GAP = 0.002  # in a log-probability: a seeded model may repeat one token whatever is wrong

# The most that each of these fields keeps. Heads keep their sizes, and so their RoPE.
_MOST = {
    "vocab_size vocab_size_per_layer_input": VOCABULARY,
    "num_hidden_layers": LAYERS,
    "hidden_size": 128,
    "intermediate_size intermediate_size_mlp dense_intermediate_size": 160,
    "moe_intermediate_size shared_intermediate_size share_expert_dim": 32,
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size moe_latent_size": 96,
    "q_lora_rank kv_lora_rank": 64,
    "num_attention_heads swa_num_attention_heads linear_num_value_heads": 4,
    "num_key_value_heads swa_num_key_value_heads linear_num_key_heads n_groups": 2,
    "num_global_key_value_heads": 1,
    "mamba_num_heads": 4,
    "num_experts num_local_experts n_routed_experts": 16,
    "num_experts_per_tok experts_per_token top_k_experts": 4,
    # So that a short prompt passes them.
    "sliding_window sliding_window_size index_topk": 24,
    "attention_chunk_size chunk_size": 32,
}
_TOWER = {
    "depth num_hidden_layers": 1,
    "intermediate_size position_embedding_size out_hidden_size": 16,
    "projector_input_dim projector_output_dim vision_output_dim": 16,
}
_ONCE_A_LAYER = ("layers_block_type", "hybrid_override_pattern")  # may stand for the count itself


def shrunk(published: Json) -> Json:
    config = copy.deepcopy(published)
    text = config.get("text_config") or config
    layers = text.get("num_hidden_layers") or max(len(text.get(key, ())) for key in _ONCE_A_LAYER)
    grouped = text.get("num_key_value_heads") != text.get("num_attention_heads")
    for name, value in text.items():
        if (isinstance(value, list) and len(value) == layers) or name in _ONCE_A_LAYER:
            text[name] = value and value[:LAYERS]
    _lower(text, _MOST)
    if not grouped:
        text["num_key_value_heads"] = text["num_attention_heads"]
    for fields in (config, text):
        if fields.get("pad_token_id"):  # the one id that must lie in the vocabulary
            fields["pad_token_id"] = 0
    return config


def _lower(fields: Json, most: dict[str, int]) -> None:
    for names, value in most.items():
        fields |= {name: min(fields[name], value) for name in names.split() if fields.get(name)}


def _without_quantization(config: Json) -> Json:
    return {
        name: _without_quantization(value) if name == "text_config" else copy.deepcopy(value)
        for name, value in config.items()
        if name not in ("quantization_config", "auto_map")
    }


def _reference_kind(config: Json) -> tuple[Any, Any]:
    """transformers' class, and its config with any tower cut to one thin layer."""
    kind = getattr(transformers, config["architectures"][0], None)
    if kind is None:  # the publisher's own code spells it otherwise
        config_kind = transformers.CONFIG_MAPPING[config["model_type"]]
        kind = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[config_kind]
    parsed = kind.config_class.from_dict(_without_quantization(config))
    if tower := getattr(parsed, "vision_config", None):
        fields = vars(tower)
        heads = fields.get("num_attention_heads") or fields["num_heads"]
        _lower(fields, _TOWER | {"hidden_size": 4 * heads})
    if (limits := getattr(parsed, "time_step_limit", None)) and limits[1] > torch.finfo().max:
        parsed.time_step_limit = limits[0], math.inf  # transformers fails on a 1e308
    return kind, parsed


def _seeded(kind: Any, config: Any, folder: Path, *, plain: bool) -> dict[str, Tensor]:
    """Activations stay near unit size, and every number is exact in bfloat16."""
    torch.manual_seed(0)
    model = kind._from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape)
        if tensor.ndim > 1 and not name.endswith("bias"):
            noise *= tensor.shape[-1] ** -0.5
        elif name.endswith(("A_log", "dt_bias")):
            noise -= 2
        else:
            noise = tensor + 0.1 * noise
        tensor.copy_(noise.bfloat16())
    # In these three, what transformers saves is not what was published.
    stacked = plain and config.model_type == "qwen3_5_moe"
    model.save_pretrained(folder, save_original_format=not stacked)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        transposed = config.model_type == "qwen3_vl_moe" and ".experts." in name
        own = name.replace("language_model.model.blocks.", "language_model.model.layers.")  # Kimi
        tensors[own] = (tensor.mT if transposed else tensor).clone()
    return tensors


def _save(tensors: dict[str, Tensor], folder: Path) -> None:
    tensors = {name: each.contiguous() for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


@torch.inference_mode()
def _served(folder: Path, prompt: list[int]) -> tuple[list[int], list[float]]:
    engine_settings = EngineSettings(
        chunked_prefill_size=32, max_running_requests=1, max_total_tokens=256
    )
    settings = Settings(model=ModelSettings(context_length=64), engine=engine_settings)
    launch = WorkerLaunch(settings, str(folder), 0, "", device="cpu")
    rank, tokens, logprobs = build_rank(launch, Group.single()), list[int](), list[float]()
    with closing(build_engine(rank, build_grammars(launch, rank))) as engine:
        sampling = Sampling(ANSWER, seed=0, temperature=0, logprobs=0)
        engine.submit("gateway", 0, Job(np.array(prompt, np.int32).tobytes(), PROMPT, sampling))
        while len(tokens) < ANSWER:
            for output in engine.step().values():
                if output.refused:
                    raise ValueError(f"the engine refused the prompt: {output.refused[0]}")
                tokens += np.frombuffer(output.tokens, np.int32).tolist()
                logprobs += [each.value for each in output.logprobs.values()]
    return tokens, logprobs


def compare(source: Path, scratch: Path) -> tuple[bool, str]:
    """Whether the greedy tokens and their log-probabilities are those of transformers."""
    config = shrunk(json.loads((source / "config.json").read_bytes()))
    ours, theirs = scratch / "model", scratch / "dequantized"
    ours.mkdir()
    (ours / "config.json").write_text(json.dumps(config))
    declared = (config.get("text_config", {}) | config).get("quantization_config") or {}
    if (beside := source / "hf_quant_config.json").is_file():
        (ours / beside.name).write_bytes(beside.read_bytes())
        declared = declared or json.loads(beside.read_bytes())["quantization"]

    kind, parsed = _reference_kind(config)
    tensors = _seeded(kind, copy.deepcopy(parsed), theirs, plain=not declared)
    _save(stored := quantized(tensors, declared), ours)
    _save(tensors, theirs)
    packed = sum(each.numel() > 1 and each.dtype != torch.bfloat16 for each in stored.values())
    if declared and not packed:
        raise ValueError("no layer of the tiny model came to be quantized")

    prompt = np.random.default_rng(0).integers(VOCABULARY, size=PROMPT).tolist()
    tokens, logprobs = _served(ours, prompt)
    model, report = kind.from_pretrained(
        theirs, config=parsed, dtype=torch.float32, output_loading_info=True
    )
    if any(report.values()):
        raise ValueError(f"transformers does not read what it wrote: {report}")
    with torch.inference_mode():
        logits = model(torch.tensor([prompt + tokens]), use_cache=False).logits[0, PROMPT - 1 : -1]
    best = logits.log_softmax(1).max(1)
    same = int((best.indices == torch.tensor(tokens)).sum())
    gap = float((best.values - torch.tensor(logprobs)).abs().max())
    fact = f"{same} of {ANSWER} tokens are transformers', and log-probabilities within {gap:.1g}"
    return same == ANSWER and gap < MOST_GAP, fact


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="has a folder with a config.json for each model")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of those folders' names")
    arguments, counts, began = parser.parse_args(), Counter[str](), time.monotonic()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    for source in sorted(file.parent for file in arguments.folder.glob("*/config.json")):
        if not any(part in source.name for part in arguments.only):
            continue
        finding, model = check_architecture(Settings(model=ModelSettings(model_path=str(source))))
        print(source.name, str(finding).replace(str(source), "It"), sep="\n", flush=True)
        counts.update(configs=1, ok=model is not None)
        if model is None:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            try:
                agrees, fact = compare(source, Path(scratch))
            except Exception as error:  # of either side; the other models still count
                agrees, fact = False, f"{type(error).__name__}: {first_line(error)}"
        print(Finding("ok" if agrees else "FAILED", "greedy text", fact), flush=True)
        counts.update(agree=agrees)
    print(
        f"Of {counts['configs']} configs, {counts['ok']} are ok, and {counts['agree']} of those "
        f"give transformers' greedy text ({time.monotonic() - began:.0f} s)."
    )
    raise SystemExit(counts["agree"] < counts["ok"] or not counts["configs"])


if __name__ == "__main__":
    main()
