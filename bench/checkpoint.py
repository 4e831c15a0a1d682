"""Write a seeded random checkpoint with a real architecture's shape.

Speed does not depend on what a dense model has learnt (a sparse one's routing does), so an
offline GPU host can benchmark with these. Every server under test must load the same folder.
"""

import argparse
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trunkline.bench.client import Json
from trunkline.shared.checkpoint import resolve

if TYPE_CHECKING:
    from torch import Tensor

TOKENIZER = "HuggingFaceTB/SmolLM3-3B"
TOKENIZER_FILES = ("tokenizer*.json", "special_tokens_map.json", "chat_template.jinja")
GPTQ: Json = {
    "quant_method": "gptq",
    "checkpoint_format": "gptq_v2",
    "bits": 4,
    "group_size": 128,
    "sym": False,
    "desc_act": False,
}
COMMON: Json = {
    "vocab_size": 128256,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "bos_token_id": 128000,
    "eos_token_id": 128012,
}
SHAPES: dict[str, Json] = {
    # Qwen3-0.6B's layers, with the 128k vocabulary of the benchmark's tokenizer.
    "0.6b": {
        **COMMON,
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "tie_word_embeddings": True,
    },
    # Llama-3.1-8B.
    "8b": {
        **COMMON,
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "tie_word_embeddings": False,
    },
    # 12 of Qwen3-30B-A3B's 48 layers.
    "moe": {
        **COMMON,
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    # Qwen3.5-9B's layers, which are the class's defaults.
    "hybrid": {
        **COMMON,
        "model_type": "qwen3_5_text",
        "hidden_size": 4096,
        "head_dim": 256,
        "num_key_value_heads": 4,
    },
    # 12 of Gemma-4-31B's 60 layers.
    "gemma": {
        **COMMON,
        "model_type": "gemma4_text",
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_hidden_layers": 12,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    },
    # For the chaos run on a CPU, where sampling from the whole vocabulary would take all the time.
    "tiny": {
        **COMMON,
        "vocab_size": 2256,
        "bos_token_id": 2000,
        "eos_token_id": 2012,
        "model_type": "llama",
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "tie_word_embeddings": False,
    },
}

# What `--tower` adds to `hybrid`. Qwen3.5-9B's tower has its class's default sizes.
VISION_TOKENS = {  # by their fields in config.json
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
MROPE: Json = {
    "rope_type": "default",
    "rope_theta": 10_000_000,
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
    "mrope_interleaved": True,
}
PROCESSOR: Json = {
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
VISION_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def as_published(name: str, shape: Sequence[int]) -> list[tuple[str, tuple[int, ...]]]:
    """transformers stacks a layer's experts in memory; checkpoints store them one by one."""
    prefix, _, last = name.rpartition(".")
    if not prefix.endswith(".experts"):
        return [(name, tuple(shape))]
    parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
    size = (shape[1] // len(parts), shape[2])
    return [(f"{prefix}.{e}.{part}.weight", size) for e in range(shape[0]) for part in parts]


def shrink_tokenizer(folder: Path, size: int) -> None:
    """Keep a byte-level BPE's commonest tokens, and all its added tokens after them."""
    path, config_path = folder / "tokenizer.json", folder / "tokenizer_config.json"
    tokenizer, config = json.loads(path.read_bytes()), json.loads(config_path.read_bytes())
    model, added = tokenizer["model"], tokenizer["added_tokens"]
    vocabulary = {
        text: index for text, index in model["vocab"].items() if index < size - len(added)
    }
    model["vocab"] = vocabulary
    model["merges"] = [m for m in model["merges"] if {*m, "".join(m)} <= vocabulary.keys()]
    for index, token in enumerate(added, len(vocabulary)):
        token["id"] = index
    config.pop("added_tokens_decoder", None)  # a second copy of the old ids
    path.write_text(json.dumps(tokenizer))
    config_path.write_text(json.dumps(config))


def add_processor(folder: Path) -> dict[str, int]:
    """The tokenizer's last added tokens become those of images. Returns their fields."""
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    spare = added[-len(VISION_TOKENS) :]
    for path in folder.glob("tokenizer*.json"):
        text = path.read_text()
        for token, name in zip(spare, VISION_TOKENS.values(), strict=True):
            text = text.replace(token["content"], name)
        path.write_text(text)
    (folder / "chat_template.jinja").write_text(VISION_TEMPLATE)
    images = PROCESSOR | {"image_processor_type": "Qwen2VLImageProcessorFast"}
    videos = PROCESSOR | {"video_processor_type": "Qwen3VLVideoProcessor"}  # which peers load too
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(videos))
    return {field: token["id"] for field, token in zip(VISION_TOKENS, spare, strict=True)}


def as_gptq(layer: str, matrix: "Tensor") -> dict[str, "Tensor"]:
    """Rounded to the nearest of 16 even steps in each group, and laid out as `GPTQ` says."""
    import torch

    def in_words(codes: "Tensor") -> "Tensor":
        shifts = torch.arange(0, 32, 4, device=codes.device)
        return torch.sum(codes.long().unflatten(1, (-1, 8)) << shifts, 2).int()

    groups = matrix.unflatten(1, (-1, GPTQ["group_size"]))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = ((high - low) / 15).half()
    zeros = (-low / scales).round().clamp(0, 15)
    codes = (groups / scales + zeros).round().clamp(0, 15).flatten(1)
    stored = {
        "qweight": in_words(codes).T,
        "qzeros": in_words(zeros[..., 0].T),
        "scales": scales[..., 0].T,
        "g_idx": torch.arange(matrix.shape[1], dtype=torch.int32) // GPTQ["group_size"],
    }
    return {f"{layer}.{suffix}": each.contiguous().cpu() for suffix, each in stored.items()}


def write_checkpoint(
    shape: Json, tokenizer_folder: str, out: Path, *, gptq: bool = False, tower: Json | None = None
) -> None:
    """`tower` has the fields of a Qwen3.5 tower that are not its defaults."""
    # Imported here so that the commands that only read SHAPES start quickly.
    import torch
    import transformers
    from safetensors.torch import save_file

    out.mkdir(parents=True, exist_ok=True)
    for pattern in TOKENIZER_FILES:
        for file in Path(tokenizer_folder).glob(pattern):
            shutil.copyfile(file, out / file.name)
    if shape["vocab_size"] < COMMON["vocab_size"]:
        shrink_tokenizer(out, shape["vocab_size"])

    fields, kind = shape, transformers.AutoModelForCausalLM
    if tower is not None:
        vision = {"out_hidden_size": shape["hidden_size"], "deepstack_visual_indexes": []} | tower
        text = shape | {"rope_parameters": {**MROPE}}
        fields = {"model_type": "qwen3_5", "text_config": text, "vision_config": vision}
        fields, kind = fields | add_processor(out), transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(**fields, dtype="bfloat16")
    with torch.device("meta"):
        skeleton = kind.from_config(config)
    config.architectures = [type(skeleton).__name__]

    device = "cuda" if torch.cuda.is_available() else "cpu"
    rng = torch.Generator(device).manual_seed(0)
    stored = skeleton.state_dict()
    weights = {  # such as Gemma's scale for each layer
        name: torch.ones(each.shape, dtype=torch.bfloat16)
        for name, each in skeleton.named_buffers()
        if name in stored
    }
    for stacked, parameter in skeleton.named_parameters():
        for name, size in as_published(stacked, parameter.shape):
            noise = torch.randn(size, generator=rng, device=device) * 0.02
            if gptq and name.endswith("_proj.weight"):
                weights |= as_gptq(name.removesuffix(".weight"), noise)
            else:
                weights[name] = (noise + 1 if "norm" in name else noise).bfloat16().cpu()

    if gptq:
        config.quantization_config = GPTQ
    config.save_pretrained(out)
    (out / "generation_config.json").write_text(json.dumps({"eos_token_id": shape["eos_token_id"]}))
    save_file(weights, out / "model.safetensors", metadata={"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.checkpoint", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default=TOKENIZER, help="a Hub name or a folder")
    parser.add_argument("--gptq", action="store_true", help="4-bit projections, in groups of 128")
    parser.add_argument("--tower", action="store_true", help="`hybrid` with its vision tower")
    args = parser.parse_args()
    if args.tower and args.shape != "hybrid":
        parser.error("only hybrid has a --tower")
    if args.gptq and SHAPES[args.shape]["hidden_size"] % GPTQ["group_size"]:
        parser.error(f"{args.shape} is too narrow for --gptq's groups")
    tokenizer = args.tokenizer
    if not Path(tokenizer).is_dir():
        tokenizer = resolve(tokenizer, None, weights=False)
    tower: Json | None = {} if args.tower else None
    write_checkpoint(SHAPES[args.shape], tokenizer, args.folder, gptq=args.gptq, tower=tower)


if __name__ == "__main__":
    main()
