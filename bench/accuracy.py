"""Compares our bfloat16 logits, and transformers' own, with transformers' float32.

Each config is cut to a few layers of every kind that it has, and gets seeded weights. Ours come
from the engine: a prompt in several chunks, and then decoding steps. Rounding sends a few tokens to
other experts than float32 does: these are `rerouted`, and `worst_same_experts` leaves them out.
"""

import argparse
import gc
import json
import re
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from trunkline.bench.client import Json
from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Job
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.settings import Settings
from trunkline.shared.settings.engine import EngineSettings
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.build import build_engine, build_grammars, build_rank
from trunkline.workers.features.routed_experts import RoutedExperts
from trunkline.workers.parallel.group import Group
from trunkline.workers.runner.interface import Runner
from trunkline.workers.scheduler.plan import Ints, Plan

LAYERS, EXPERTS, VOCABULARY = 4, 32, 4096
PROMPT, DECODED, STEP_TOKENS = 200, 40, 128
MOST = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS) | {
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": VOCABULARY,
    "num_kv_shared_layers": LAYERS // 2,
    # So that the prompt is longer than these.
    "sliding_window": 128,
    "attention_chunk_size": 128,
    "index_topk": 128,
    "floor_scale": 64,
    "first_k_dense_replace": 1,
    "num_dense_layers": 1,
    # Of transformers' Mamba, whose memory grows with it.
    "chunk_size": 32,
    "mamba_chunk_size": 32,
}
LLAMA_4_EXPERTS = 8  # each has 126 million weights
# Text models that transformers builds only inside others, and the ones that they equal.
SAME_TEXT = {"kimi_k2": "deepseek_v3", "qwen3_vl_text": "qwen3", "qwen3_vl_moe_text": "qwen3_moe"}


class Result(NamedTuple):
    logits: Tensor  # [positions, vocabulary]
    routes: dict[int, Tensor]  # by layer: [positions, top_k]


class Recorded:
    """A runner that keeps the logits of each position of its one request."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.last_tokens = runner.last_tokens
        self.seen: dict[int, Tensor] = {}

    @property
    def hidden(self) -> Tensor:
        return self._runner.hidden

    def forward(self, plan: Plan) -> None:
        self._positions = plan.positions.copy()
        self._runner.forward(plan)

    def logits(self, tokens: Ints) -> Tensor:
        logits = self._runner.logits(tokens)
        self.seen |= zip(self._positions[tokens].tolist(), logits.clone(), strict=True)
        return logits


def cut_layers(fields: Json) -> Json:
    """The fields that list layers, for the first of each kind and then the earliest others."""
    kinds = fields.get("layer_types") or fields.get("layers_block_type") or [None] * LAYERS
    kinds = fields.get("indexer_types") or kinds
    firsts = [kinds.index(kind) for kind in kinds]
    kept = sorted([*dict.fromkeys([*firsts, *range(len(kinds))])][:LAYERS])
    if fields.get("num_kv_shared_layers"):  # one of each kind that stores, and one that reads
        kept = [*dict.fromkeys(firsts)] * 2
    lists = "layer_types", "layers_block_type", "mlp_layer_types", "no_rope_layers", "indexer_types"
    cut: Json = {name: [fields[name][at] for at in kept] for name in lists if fields.get(name)}
    if sparse := fields.get("moe_layers"):
        cut["moe_layers"] = [new for new, old in enumerate(kept) if old in sparse]
    if own := {int(at): each for at, each in (fields.get("per_layer_config") or {}).items()}:
        cut["per_layer_config"] = {new: own[old] for new, old in enumerate(kept) if old in own}
    return cut | {"num_hidden_layers": len(kept)}


def cut_config(folder: Path) -> Any:
    written = json.loads((folder / "config.json").read_bytes())
    fields = written.get("text_config", written)
    for name in ("quantization_config", "auto_map"):
        fields.pop(name, None)
    if "rotary_dim" in fields:  # MiniMax-M2's, which some releases of transformers ignore
        fields["partial_rotary_factor"] = fields["rotary_dim"] / fields["head_dim"]
    fields["model_type"] = SAME_TEXT.get(fields["model_type"], fields["model_type"])
    fields = transformers.AutoConfig.for_model(**fields).to_dict()
    fields |= cut_layers(fields)
    if fields["model_type"] == "llama4_text":
        fields["num_local_experts"] = min(fields["num_local_experts"], LLAMA_4_EXPERTS)
    fields |= {name: min(fields[name], most) for name, most in MOST.items() if fields.get(name)}
    fields |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    if fields.get("attn_logit_softcapping"):  # which some releases skip in other attention
        fields["attn_implementation"] = "eager"
    if "time_step_min" in fields:  # meant for initializing, but some releases clamp steps to it
        fields["time_step_min"] = 1e-9
    return transformers.AutoConfig.for_model(**fields)


def seeded_model(config: Any, device: torch.device) -> Any:
    """Activations stay near unit size, and some recurrent heads remember the whole prompt."""
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="eager"
        )
    for name, tensor in model.named_parameters():
        noise = torch.randn(tensor.shape, device=device)
        if tensor.ndim > 1:
            noise *= tensor.shape[-1] ** -0.5
        elif name.endswith(("A_log", "dt_bias")):
            noise -= 2
        else:
            noise = tensor + 0.1 * noise
        # Gemma 4 leaves it to these weights to scale its scores and its router's logits.
        if config.model_type == "gemma4_text" and name.endswith(("k_norm.weight", "router.scale")):
            noise *= len(noise) ** (-0.5 if "norm" in name else 0.5)
        tensor.data.copy_(noise.bfloat16())
    return model.eval()


@torch.inference_mode()
def served(
    folder: str, device: torch.device, prompt: Ints, *, sparse: bool
) -> tuple[list[int], Result]:
    """The tokens that the model read, and what it made of each."""
    length, routes = PROMPT + DECODED + 1, bytearray()
    engine_settings = EngineSettings(
        chunked_prefill_size=STEP_TOKENS, max_running_requests=2, max_total_tokens=1 << 17
    )
    model_settings = ModelSettings(
        dtype="bfloat16", context_length=length, enable_return_routed_experts=sparse
    )
    settings = Settings(model=model_settings, engine=engine_settings)
    launch = WorkerLaunch(settings, folder, 0, "", device=str(device))
    rank, tokens = build_rank(launch, Group.single()), prompt.tolist()
    rank = replace(rank, runner=(recorded := Recorded(rank.runner)))
    with closing(build_engine(rank, build_grammars(launch, rank))) as engine:
        sampling = Sampling(DECODED + 1, seed=0, prompt_logprobs=True)
        job = Job(prompt.tobytes(), PROMPT, sampling, routes_from=0 if sparse else None)
        engine.submit("gateway", 0, job)
        while len(tokens) < length:
            for output in engine.step().values():
                if output.refused:
                    raise SystemExit(f"The engine refused the prompt: {output.refused[0]}")
                tokens += np.frombuffer(output.tokens, np.int32).tolist()
                routes += b"".join(each.ids for each in output.routes.values())
    result = Result(torch.stack([recorded.seen[at] for at in range(length - 1)]), {})
    for feature in rank.features:
        if isinstance(feature, RoutedExperts):
            ids = torch.frombuffer(routes, dtype=torch.int16).view(-1, *feature.shape)
            result.routes.update(enumerate(ids.to(device).unbind(1)))
    return tokens[:-1], result


def reference(model: Any, tokens: list[int]) -> Result:
    """Llama 4 has no routes here, since transformers gives its experts no ids."""
    routes: dict[int, Tensor] = {}

    def note(layer: int, _: object, inputs: tuple[Tensor, ...]) -> None:
        if len(inputs) > 1:
            routes[layer] = inputs[1]

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if found := re.search(r"\.(\d+)\.(\w+\.)?experts$", name):
                hooks.enter_context(module.register_forward_pre_hook(partial(note, int(found[1]))))
        inputs = torch.tensor([tokens], device=model.device)
        return Result(model(inputs, use_cache=False).logits[0], routes)


def distances(result: Result, exact: Result) -> Json:
    """Each position's error, as a share of its logits' size."""
    errors = (result.logits.float() - exact.logits).norm(dim=1) / exact.logits.norm(dim=1)
    figures = {
        "prompt": errors[:PROMPT].median(),
        "decode": errors[PROMPT:].median(),
        "mean": errors.mean(),
        "worst": errors.max(),
    }
    if exact.routes:
        ids, exact_ids = (
            torch.stack([each.routes[layer] for layer in exact.routes], 1).sort().values
            for each in (result, exact)
        )
        rerouted = (ids != exact_ids).flatten(1).any(1)
        figures |= {"rerouted": rerouted.sum(), "worst_same_experts": (errors * ~rerouted).max()}
    return {name: round(value.item(), 5) for name, value in figures.items()}


@torch.no_grad()
def compare(folder: Path, device: torch.device) -> Json:
    config = cut_config(folder)
    model = seeded_model(config, device)
    prompt = np.random.default_rng(0).integers(config.vocab_size, size=PROMPT, dtype=np.int32)
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        tokens, ours = served(saved, device, prompt, sparse=bool(reference(model, [0]).routes))
    theirs, exact = reference(model, tokens), reference(model.float(), tokens)
    return {"ours": distances(ours, exact), "transformers": distances(theirs, exact)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="each holds a config.json")
    parser.add_argument("--device", default="cuda:0", type=torch.device)
    args = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False  # which a float32 convolution would use
    transformers.logging.disable_progress_bar()
    for folder in args.folders:
        began = time.monotonic()
        figures = compare(folder, args.device)
        seconds = round(time.monotonic() - began, 1)
        print(json.dumps({"model": folder.name} | figures | {"seconds": seconds}), flush=True)
        gc.collect()  # the engine and its graphs


if __name__ == "__main__":
    main()
