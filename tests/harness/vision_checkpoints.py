"""Tiny seeded vision-language checkpoints, images for them, and what transformers makes of both.

Each has a tokenizer of single bytes, a template and a processor's config, so it can be served.
"""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.tokenizer import read_tokenizer, write_byte_tokenizer
from trunkline.protocol.images import Image


class VisionFamily(NamedTuple):
    kind: str  # the start of the names of transformers' classes
    text: str  # a family of `tiny_checkpoint`
    text_changes: dict
    config: dict
    processor: dict
    tokens: tuple[str, ...]  # special ones, the image token first
    placeholder: str
    shapes: tuple[tuple[int, int, int], ...]  # of images that it can take


TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}PLACEHOLDER{% endif %}"
    "{% endfor %}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
COLOURS = dict(image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.25])
LAYERS = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
# No multiple of 8 is between the MLP's layers, as in Qwen2.5-VL.
QWEN_LAYERS = dict(depth=3, hidden_size=32, intermediate_size=44, num_heads=2, out_hidden_size=64)
QWEN3_TOWER = dict(QWEN_LAYERS, patch_size=4, num_position_embeddings=36)
QWEN_PROCESSOR = dict(
    COLOURS,
    image_processor_type="Qwen2VLImageProcessor",
    patch_size=4,
    merge_size=2,
    size={"shortest_edge": 64, "longest_edge": 4096},
)
ANY_SHAPE = (1, 40, 56), (1, 8, 8), (1, 72, 8), (1, 24, 48)
IDEFICS3 = VisionFamily(
    "Idefics3",
    "llama",
    {},
    # Its tiles end inside a patch, as SmolVLM-2B's do.
    dict(vision_config=dict(LAYERS, image_size=26, patch_size=4), scale_factor=2),
    dict(
        COLOURS,
        image_processor_type="Idefics3ImageProcessor",
        size={"longest_edge": 52},
        max_image_size={"longest_edge": 26},
        image_seq_len=9,
    ),
    (
        "<image>",
        "<fake_token_around_image>",
        "<global-img>",
        *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
    ),
    "<image>",
    ((3, 26, 26), (1, 26, 26), (5, 26, 26)),
)


def _qwen(kind, text, tower, sections=None, **text_changes):
    if sections:
        text_changes["rope_scaling"] = {"rope_type": "default", "mrope_section": sections}
    text_changes["rope_theta"] = 100.0  # so that the slowest pairs turn too
    tokens = "<|image_pad|>", "<|vision_start|>", "<|vision_end|>"
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    config = {"vision_config": tower}
    return VisionFamily(
        kind, text, text_changes, config, QWEN_PROCESSOR, tokens, placeholder, ANY_SHAPE
    )


def _gemma4(text, text_changes, **tower):
    sizes = dict(num_key_value_heads=2, head_dim=16, patch_size=4, position_embedding_size=256)
    return VisionFamily(
        "Gemma4",
        text,
        text_changes,
        {"vision_config": LAYERS | sizes | tower},
        dict(image_processor_type="Gemma4ImageProcessor", patch_size=4, max_soft_tokens=70),
        ("<|image|>", "<|image>", "<image|>"),
        "<|image|>",
        ((1, 60, 84), (1, 12, 12), (1, 108, 12)),
    )


DEEPSTACK = dict(QWEN3_TOWER, deepstack_visual_indexes=[0, 1])
WINDOWS = dict(QWEN_LAYERS, patch_size=4, window_size=16, fullatt_block_indexes=[1])
VISION_FAMILIES = {
    "idefics3": IDEFICS3,
    "smolvlm": IDEFICS3._replace(kind="SmolVLM"),
    "qwen2_5_vl": _qwen("Qwen2_5_VL", "qwen2", WINDOWS, [2, 3, 3]),
    "qwen3_vl": _qwen("Qwen3VL", "qwen3", DEEPSTACK, [8, 5, 3]),
    "qwen3_vl_moe": _qwen("Qwen3VLMoe", "qwen3_moe", DEEPSTACK, [6, 5, 5]),
    "qwen3_5": _qwen("Qwen3_5", "qwen3_5", QWEN3_TOWER),
    "qwen3_5_moe": _qwen("Qwen3_5Moe", "qwen3_5_moe", QWEN3_TOWER),
    "gemma3": VisionFamily(
        "Gemma3",
        "gemma3",
        {"final_logit_softcapping": None},
        dict(vision_config=dict(LAYERS, image_size=48, patch_size=4), mm_tokens_per_image=36),
        dict(
            COLOURS,
            image_processor_type="Gemma3ImageProcessor",
            size={"height": 48, "width": 48},
            image_seq_length=36,
        ),
        ("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
        "<start_of_image>",
        ((1, 48, 48),) * 2,
    ),
    # As the small models, and as the large ones.
    "gemma4": _gemma4("gemma4", {}, use_clipped_linears=True),
    "gemma4_moe": _gemma4(
        "gemma4_moe", {"use_bidirectional_attention": "vision"}, standardize=True
    ),
    "mistral3": VisionFamily(
        "Mistral3",
        "mistral",
        {"sliding_window": None},
        dict(vision_config=dict(LAYERS, model_type="pixtral", patch_size=4, hidden_act="silu")),
        dict(
            COLOURS,
            image_processor_type="PixtralImageProcessor",
            size={"longest_edge": 64},
            patch_size=4,
            spatial_merge_size=2,
        ),
        ("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
        "[IMG]",
        ANY_SHAPE,
    ),
}
IMAGE_TOKEN, END_TOKEN = 258, 257
PAD_TOKEN = 3


def tiny_vision_checkpoint(folder, family, *, seed=0, **text_changes) -> Path:
    """`text_changes` override fields of the text model's config."""
    own, folder = VISION_FAMILIES[family], Path(folder)
    changes = own.text_changes | {"eos_token_id": END_TOKEN} | text_changes
    tiny_checkpoint(folder, own.text, tokenizer=None, seed=seed, **changes)
    text = transformers.AutoModelForCausalLM.from_pretrained(folder)
    fields = text.config.to_dict() | {"pad_token_id": PAD_TOKEN}
    if "VL" in own.kind and own.kind.startswith("Qwen"):
        del fields["model_type"]
    config = getattr(transformers, f"{own.kind}Config")(
        text_config=fields, tie_word_embeddings=False, **json.loads(json.dumps(own.config))
    )
    config.image_token_id = IMAGE_TOKEN
    whole = _model_class(family)(config)
    _randomize(whole, torch.Generator().manual_seed(seed))
    decoder = whole.model.text_model if own.text == "llama" else whole.model.language_model
    decoder.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.to(text.dtype).save_pretrained(folder)

    write_byte_tokenizer(folder, TEMPLATE.replace("PLACEHOLDER", own.placeholder))
    tokenizer = read_tokenizer(folder)
    tokenizer.add_special_tokens([*own.tokens])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "preprocessor_config.json").write_text(json.dumps(own.processor))
    return folder


def random_images(family, seed=0):
    """uint8 [tiles, height, width, 3] each, as a gateway would leave them."""
    rng, shapes = np.random.default_rng(seed), VISION_FAMILIES[family].shapes
    return [rng.integers(256, size=(*shape, 3), dtype=np.uint8) for shape in shapes]


def prompt_with(images, outputs):
    """Some text around each image's tokens, and the images' places. `outputs` is a tower's."""
    tokens, placed, rng = [], [], np.random.default_rng(0)
    for image in images:
        tokens += rng.integers(256, size=5).tolist()
        shape, start = image.shape[:3], len(tokens)
        tokens += [IMAGE_TOKEN] * outputs(shape)
        digest = hashlib.sha256(repr(shape).encode() + image.tobytes()).digest()
        placed.append(Image(digest, shape, start, len(tokens)))
    return np.array(tokens + rng.integers(256, size=7).tolist(), np.int32), placed


class Reference:
    """transformers' whole model, behind its own image processor."""

    def __init__(self, folder, family):
        self.model = _model_class(family).from_pretrained(folder, dtype=torch.float32)
        self._family = VISION_FAMILIES[family]

    @torch.inference_mode()
    def features(self, images):
        """[outputs, width]"""
        out = self.model.model.get_image_features(**self._inputs(images), return_dict=True)
        layers = [out.pooler_output, *(out.get("deepstack_features") or ())]
        return torch.cat([torch.cat([*each]) for each in layers], dim=1)

    @torch.inference_mode()
    def logits(self, tokens, images, **options):
        """[tokens, vocabulary]"""
        ids, inputs = torch.as_tensor(tokens).long()[None], self._inputs(images)
        if self._family.kind == "Gemma3":
            inputs["token_type_ids"] = (ids == IMAGE_TOKEN).long()
        elif self._family.kind.startswith(("Gemma", "Qwen")):
            inputs["mm_token_type_ids"] = (ids == IMAGE_TOKEN).long()
        return self.model(input_ids=ids, use_cache=False, **inputs, **options).logits[0]

    def _inputs(self, images):
        fields = self._family.processor | {"do_resize": False, "do_image_splitting": False}
        processor = getattr(transformers, f"{fields['image_processor_type']}Pil")(**fields)
        tiles = [tile for image in images for tile in image]
        inputs = processor(tiles, input_data_format="channels_last", return_tensors="pt")
        names = "pixel_values", "image_grid_thw", "image_position_ids", "image_sizes"
        return {name: inputs[name] for name in names if name in inputs}


def _model_class(family):
    return getattr(transformers, f"{VISION_FAMILIES[family].kind}ForConditionalGeneration")


def _randomize(model, rng):
    """Activations stay near unit size, and clamps cut some of them."""
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=rng)
        if name.endswith(("_min", "_max")):
            tensor.copy_((1.5 + 0.2 * noise) * (1 if name.endswith("_max") else -1))
        elif tensor.ndim > 1:
            tensor.copy_(noise * tensor[0].numel() ** -0.5)
        else:
            tensor.copy_(0.3 * noise + (not name.endswith("bias")))
