"""Ids and pixels against transformers' processors, with their PIL back end."""

import importlib
import json
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.harness.pictures import PROCESSORS, image_part, picture
from trunkline.doctor.text import check_text
from trunkline.gateway.images.processors.registry import read_processor
from trunkline.gateway.images.vision import Vision
from trunkline.shared.child import StartupError
from trunkline.shared.settings import Settings
from trunkline.shared.settings.media import MediaSettings
from trunkline.shared.settings.model import ModelSettings

# The folder and the prefix of its image processor, and of its processor.
NAMES = {
    "qwen2_5_vl": ("qwen2_vl", "Qwen2VL", "qwen2_5_vl", "Qwen2_5_VL"),
    "qwen3_5": ("qwen2_vl", "Qwen2VL", "qwen3_vl", "Qwen3VL"),
    "gemma3": ("gemma3", "Gemma3") * 2,
    "gemma4": ("gemma4", "Gemma4") * 2,
    "mistral3": ("pixtral", "Pixtral") * 2,
    "idefics3": ("idefics3", "Idefics3") * 2,
    "smolvlm": ("smolvlm", "SmolVLM") * 2,
}
CASES = [
    *((name, {}) for name in NAMES),
    ("idefics3", {"do_image_splitting": False}),
    ("idefics3", {"size": {"longest_edge": 31}, "resample": 3}),
    ("idefics3", {"size": {"longest_edge": 150}}),  # with rows that the tokenizer has no token for
    ("mistral3", {"size": {"height": 90, "width": 70}}),
]


def module(folder, kind):
    return importlib.import_module(f"transformers.models.{folder}.{kind}_{folder}")


class Reference:
    """Most processors cannot be built without torchvision, so this calls their parts."""

    def __init__(self, model_type, changes, monkeypatch):
        folder, prefix, outer_folder, outer_prefix = NAMES[model_type]
        self.pil, family = module(folder, "image_processing_pil"), PROCESSORS[model_type]
        if folder == "pixtral":
            monkeypatch.setitem(sys.modules, self.pil.__name__.replace("_pil", ""), self.pil)
            changes = changes | {"patch_size": 8}  # as its processor passes it
        self.images = getattr(self.pil, f"{prefix}ImageProcessorPil")(**family["images"] | changes)
        self.outer = getattr(module(outer_folder, "processing"), f"{outer_prefix}Processor")
        token, opening, closing, *_ = family["tokens"]
        self.state = SimpleNamespace(
            image_processor=self.images,
            image_token=token,
            **dict.fromkeys(["boi_token", "image_break_token", "fake_image_token"], opening),
            **dict.fromkeys(["eoi_token", "image_end_token", "global_image_tag"], closing),
            global_image_token=closing,
            **family.get("processor", {}),
        )
        self.options = {"return_row_col_info": True} if folder in ("idefics3", "smolvlm") else {}
        if folder == "gemma3":
            with monkeypatch.context() as patch:
                patch.setattr(self.outer.__base__, "__init__", lambda *_, **__: None)
                self.state.boi_token_id = 0
                self.state = self.outer(self.images, self.state, **family["processor"])

    def run(self, image):
        """The text for its placeholder, and its pixels as the model takes them."""
        inputs = self.images(image, do_rescale=False, do_normalize=False, **self.options)
        return self.outer.replace_image_token(self.state, inputs, 0), inputs["pixel_values"]

    def arranged(self, rgb, shape):
        """Ours in that order."""
        tiles = np.frombuffer(rgb, np.uint8).reshape(*shape, 3).transpose(0, 3, 1, 2)
        if hasattr(self.images, "patchify"):
            return self.images.patchify(tiles[0], 4, 2, 2)[0]
        if hasattr(self.pil, "convert_image_to_patches"):
            patches = self.pil.convert_image_to_patches(tiles[0], 4)
            return np.pad(patches, ((0, 70 * 9 - len(patches)), (0, 0)))[None]
        return tiles[None] if self.options else tiles


@pytest.mark.parametrize(("model_type", "changes"), CASES)
def test_ids_and_pixels_equal_transformers(gateway, monkeypatch, model_type, changes):
    ours, theirs = gateway(model_type, config=changes), Reference(model_type, changes, monkeypatch)
    rng, processor = random.Random(model_type), ours.vision.processor
    sizes = [(1, 1), (1, 59), (58, 1), (32, 32), (3, 170), (64, 64), (81, 80), (20, 12)]
    sizes += [(rng.randint(4, 200), rng.randint(4, 200)) for _ in range(24)]
    images = [picture(*size, seed=k) for k, size in enumerate(sizes)]
    parts = [
        part for image in images for part in (image_part(image), {"type": "text", "text": "\n"})
    ]
    got = ours.ask(parts)

    expected, (before, after) = "<|start|>user\n", processor.around
    for image, layout, decoded in zip(images, got.layouts, got.decoded, strict=True):
        text, pixels = theirs.run(image)
        expected += f"{before}{text}{after}\n"
        assert np.array_equal(theirs.arranged(decoded.rgb, layout.shape), pixels), image.size
    assert got.ids == ours.tokenizer.encode(f"{expected}<|end|>\n<|start|>assistant\n").ids

    token, unseen = ours.tokenizer.token_to_id(processor.image_token), list(got.ids)
    for k, (index, start, end) in enumerate(got.prompt.images):
        assert (index, got.ids[start], got.ids[end - 1]) == (k, token, token)
        assert got.ids[start:end].count(token) == got.layouts[k].text.count(processor.image_token)
        unseen[start:end] = [0] * (end - start)
    assert token not in unseen
    assert len({each.digest for each in got.decoded}) == len(images)


def test_sizes_equal_transformers_at_the_scale_of_real_checkpoints(gateway):
    qwen = {"patch_size": 16, "size": {"shortest_edge": 2**16, "longest_edge": 2**24}}
    qwen = gateway("qwen3_5", config=qwen).vision.processor
    gemma = gateway("gemma4", config={"patch_size": 16, "max_soft_tokens": 280}).vision.processor
    smol = {"size": {"longest_edge": 4200}, "max_image_size": {"longest_edge": 364}}
    ours, theirs = (
        gateway("idefics3", config=smol).vision.processor,
        module("idefics3", "image_processing_pil"),
    )
    qwen_size = module("qwen2_vl", "image_processing_pil").smart_resize
    gemma_size = module("gemma4", "image_processing_pil").get_aspect_ratio_preserving_size
    rng = random.Random(0)
    for _ in range(1000):
        size = [round(2 ** rng.uniform(6, 13)) for _ in "hw"]
        assert qwen.layout(*size).shape[1:] == qwen_size(*size, 32, 2**16, 2**24)
        assert gemma.layout(*size).shape[1:] == gemma_size(*size, 16, 280 * 9, 3)
        scaled = theirs.get_resize_output_image_size(SimpleNamespace(shape=size), 4200)
        keep_size = SimpleNamespace(resize=lambda _, size, resample: size)
        whole = theirs.Idefics3ImageProcessorPil.resize_for_vision_encoder(
            keep_size, SimpleNamespace(shape=scaled), 364
        )
        assert ours.layout(*size).shape[0] == whole.height * whole.width // 364**2 + 1


@pytest.mark.parametrize("model_type", NAMES)
def test_an_image_too_thin_for_transformers_costs_no_more_than_another(gateway, model_type):
    sizes = (1, 5000), (5000, 1), (300, 300)
    got = gateway(model_type).ask([image_part(picture(*size)) for size in sizes])
    wide, tall, square = (len(each.rgb) for each in got.decoded)
    assert 0 < wide == tall <= 1.2 * square


def test_the_operator_may_change_sizes_but_not_what_the_tower_fixes(gateway):
    small = gateway("qwen2_5_vl", mm_processor_kwargs={"max_pixels": 1024})
    assert small.ask([image_part(picture(200, 200))]).layouts[0].shape == (1, 32, 32)
    for wrong in ({"patch_size": 8}, {"max_pixels": 0}):
        with pytest.raises(StartupError, match=f"--mm-processor-kwargs.*{min(wrong)}"):
            gateway(mm_processor_kwargs=wrong)
        media = MediaSettings(mm_processor_kwargs=wrong)
        finding = check_text(Settings(ModelSettings(str(small.folder)), media=media))
        assert finding.level == "FAILED" and min(wrong) in finding.fact


def test_newer_checkpoints_keep_both_configs_in_one_file(gateway):
    old = gateway("mistral3")
    inner = (path := old.folder / "preprocessor_config.json").read_text()
    path.unlink()
    outer = PROCESSORS["mistral3"]["processor"] | {"image_processor": json.loads(inner)}
    (old.folder / "processor_config.json").write_text(json.dumps(outer))
    assert Vision(MediaSettings(), old.folder, old.tokenizer).processor == old.vision.processor


QWEN_2_5 = {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14, "merge_size": 2}
QWEN_3 = {"size": {"longest_edge": 2**24, "shortest_edge": 2**16}, "patch_size": 16}
GEMMA_3 = {"size": {"height": 896, "width": 896}, "do_center_crop": None, "do_pan_and_scan": None}
GEMMA_4 = {"image_seq_length": 280, "max_soft_tokens": 280, "patch_size": 16, "resample": 3}
PIXTRAL = {"patch_size": {"height": 14, "width": 14}, "size": {"longest_edge": 1540}}
IDEFICS_3 = {"size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}}


@pytest.mark.parametrize(
    ("model_type", "inner", "outer", "shape", "tokens"),
    [
        ("qwen2_5_vl", QWEN_2_5, None, (1, 1092, 1932), 39 * 69),
        ("qwen2_5_vl", QWEN_2_5 | {"size": {"max_pixels": 1}}, None, (1, 1092, 1932), 39 * 69),
        ("qwen3_5", QWEN_3 | {"max_pixels": None}, None, (1, 1088, 1920), 34 * 60),
        ("gemma3", GEMMA_3, {"image_seq_length": 256}, (1, 896, 896), 256),
        ("gemma4", None, {"image_processor": GEMMA_4}, (1, 576, 1056), 12 * 22),
        ("mistral3", PIXTRAL, {"patch_size": 14, "spatial_merge_size": 2}, (1, 868, 1540), 31 * 55),
        ("mistral3", PIXTRAL, None, (1, 868, 1540), 31 * 55),
        ("mistral3", None, None, (1, 868, 1540), 31 * 55),
        ("idefics3", IDEFICS_3, {"image_seq_len": 169}, (13, 364, 364), 13 * 169),
    ],
)
def test_configs_as_they_are_published(gateway, model_type, inner, outer, shape, tokens):
    small = gateway(model_type)
    model = {"model_type": model_type, "vision_config": {"patch_size": 14, "image_size": 1540}}
    files = {"config": model, "preprocessor_config": inner, "processor_config": outer}
    for name, fields in files.items():
        (path := small.folder / f"{name}.json").unlink()
        if fields:
            path.write_text(json.dumps(fields))
    processor = read_processor(small.folder, small.tokenizer, {})
    layout = processor.layout(1080, 1920)
    assert (layout.shape, layout.text.count(processor.image_token)) == (shape, tokens)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("preprocessor_config.json", "{}", "no preprocessor_config.json"),
        ("preprocessor_config.json", "{oops", "not a JSON object"),
        ("preprocessor_config.json", '{"do_resize": false}', "`do_resize` is false"),
        ("preprocessor_config.json", '{"size": [3, 4]}', "size"),
        ("config.json", '{"model_type": "llama4", "vision_config": {"a": 1}}', "llama4"),
        (
            "config.json",
            '{"model_type": "gemma3", "vision_config": {"a": 1}}',
            "<image_soft_token>",
        ),
        (
            "config.json",
            '{"model_type": "qwen3_5", "vision_config": {"a": 1}, "image_token_id": 7}',
            "7 in config.json",
        ),
    ],
)
def test_a_config_that_cannot_be_followed_leaves_text(gateway, caplog, name, content, cause):
    sound = gateway()
    (sound.folder / name).write_text(content)
    vision = Vision(MediaSettings(), sound.folder, sound.tokenizer)
    assert vision.processor is None and cause in caplog.text
