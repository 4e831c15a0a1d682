"""Each vision tower against transformers, and the checkpoints that can serve only text."""

import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from tests.harness.cache import Attention, cache_for
from tests.harness.engine import job
from tests.harness.memory import peak_bytes
from tests.harness.vision_checkpoints import (
    IMAGE_TOKEN,
    VISION_FAMILIES,
    Reference,
    prompt_with,
    random_images,
    tiny_vision_checkpoint,
)
from tests.harness.weights import refill
from tests.workers.models.test_loader import edit_config, edit_weights
from trunkline.doctor.architecture import check_architecture
from trunkline.shared.settings import Settings
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.attention.forward_batch import ImageInputs
from trunkline.workers.device.traits import HOST
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.models.loader import load_model
from trunkline.workers.parallel.group import Group
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return cache(lambda family: tiny_vision_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def copied(checkpoints, tmp_path):
    return lambda family: shutil.copytree(checkpoints(family), tmp_path / family)


def load(folder, group=None, *, sees=True, **settings):
    group = group or Group.single()
    return load_model(folder, ModelSettings(**settings), HOST, PlainKernels(), group, sees=sees)


def encode(tower, family):
    return tower.encode([torch.from_numpy(image) for image in random_images(family)])


def test_a_wide_text_model_does_not_inflate_the_memory_that_is_set_aside(copied):
    """Its merger has a row for every four patches, and the rest is the KV cache's."""
    folder, shape = copied("qwen2_5_vl"), (1, 128, 256)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_config(folder, text_config=text | {"hidden_size": 1024, "head_dim": 16})
    tower = load(folder, load_format="dummy").tower
    image = torch.zeros(*shape, 3, dtype=torch.uint8)
    peak = peak_bytes(lambda: tower.encode([image]))
    assert peak < tower.patches(shape) * tower.patch_bytes < 3 * peak


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_batch_of_odd_images_gives_transformers_features(checkpoints, family):
    tower, images = load(checkpoints(family)).tower, random_images(family)
    expected = Reference(checkpoints(family), family).features(images)
    torch.testing.assert_close(encode(tower, family), expected, atol=1e-4, rtol=0)
    shapes = [image.shape[:3] for image in images]
    for shape in shapes:
        tower.check(shape)
    assert (sum(map(tower.outputs, shapes)), tower.width) == expected.shape
    assert tower.image_token == IMAGE_TOKEN
    assert tower.two_way == {"gemma3": "all", "gemma4_moe": "windowed"}.get(family, "none")


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_mrope_turns_each_pair_as_transformers_does(checkpoints, family):
    (model, _, _, tower), images = load(checkpoints(family)), random_images(family)
    tokens, placed = prompt_with(images, tower.outputs)
    positions = np.tile(np.arange(len(tokens)), (3, 1))
    for image in placed:
        first = positions[0, image.start]
        positions[:, image.start : image.end] = first + tower.mrope.positions(image.shape)
        positions[:, image.end :] -= image.end - image.start - tower.mrope.extent(image.shape)
    rows = torch.from_numpy(positions[[*tower.mrope.axes] * 2].T.copy())
    ours = model.attention_layers[0].rope.gather(0, rows)

    theirs, ids = Reference(checkpoints(family), family).model.model, torch.tensor(tokens)[None]
    grids = torch.tensor([image.shape for image in placed]) // torch.tensor([1, 4, 4])
    indices, _ = theirs.get_rope_index(ids, (ids == IMAGE_TOKEN).int(), image_grid_thw=grids)
    halves = [each[0].chunk(2, 1)[0] for each in theirs.language_model.rotary_emb(ours, indices)]
    torch.testing.assert_close(ours, torch.cat(halves, dim=1))


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma4"])
@torch.inference_mode()
def test_the_text_model_reads_outputs_deepstack_and_per_layer_inputs(checkpoints, family):
    (model, _, _, tower), images = load(checkpoints(family)), random_images(family)
    tokens, _ = prompt_with(images, tower.outputs)
    specs = [layer.cache for layer in model.attention_layers]
    kv_cache, limits = cache_for(specs, model.dtype, Limits(1, 17, 256, 256, 1, 256))
    scheduler = Scheduler(limits)
    scheduler.add(Request(0, "gateway", 0, job(tokens), tokens))
    batch = Attention(model.attention_layers, kv_cache).begin(scheduler.schedule())
    own = batch.tokens == IMAGE_TOKEN
    given = ImageInputs(encode(tower, family), (own.cumsum(0) * own - 1).int())
    ours = model.logits(model.forward(replace(batch, images=given)))

    flat = torch.arange(len(tokens))[None]  # MRoPE is the runner's to apply
    expected = Reference(checkpoints(family), family).logits(tokens, images, position_ids=flat)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "shape", "wanted"),
    [
        ("idefics3", (2, 26, 52), "square tiles with a side of 24"),
        ("idefics3", (0, 26, 26), "not 0 of 26 x 26"),
        ("qwen3_5", (1, 16, 12), "multiples of 8"),
        ("qwen3_5", (2, 16, 16), "one tile"),
        ("gemma4", (1, 12, 1032), "up to 1024"),
    ],
)
def test_a_shape_that_it_cannot_take_is_refused(checkpoints, family, shape, wanted):
    with pytest.raises(ValueError, match=wanted):
        load(checkpoints(family)).tower.check(shape)


@pytest.mark.parametrize(
    ("family", "saved", "spelled"),
    [
        ("qwen2_5_vl", "visual.", "model.visual."),
        ("gemma3", "vision_tower.", "vision_tower.vision_model."),
        ("gemma3", "vision_tower.", "model.vision_tower.vision_model."),
        ("mistral3", "multi_modal_projector.", "model.multi_modal_projector."),
    ],
)
def test_other_releases_names_give_the_same_tower(checkpoints, copied, family, saved, spelled):
    def rename(weights):
        names = [name for name in weights if name.startswith(saved)]
        assert names
        for name in names:
            weights[spelled + name.removeprefix(saved)] = weights.pop(name)

    edit_weights(folder := copied(family), rename)
    expected = encode(load(checkpoints(family)).tower, family)
    assert torch.equal(encode(load(folder).tower, family), expected)


def test_qwen2_5_vls_published_config_is_flat_and_calls_its_rope_mrope(checkpoints, copied):
    path = copied("qwen2_5_vl") / "config.json"
    config = json.loads(path.read_bytes())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    text["rope_theta"] = rope["rope_theta"]
    text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    path.write_text(json.dumps(text | config))
    flat, nested = load(path.parent), load(checkpoints("qwen2_5_vl"))
    assert flat.tower.mrope == nested.tower.mrope
    assert torch.equal(flat.model.attention_layers[0].rope, nested.model.attention_layers[0].rope)


def test_a_nested_processor_config_comes_first(checkpoints, copied):
    folder = copied("qwen3_5")
    stored = json.loads((folder / "preprocessor_config.json").read_bytes())
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": stored}))
    (folder / "preprocessor_config.json").write_text(json.dumps(stored | {"image_mean": 0}))
    expected = encode(load(checkpoints("qwen3_5")).tower, "qwen3_5")
    assert torch.equal(encode(load(folder).tower, "qwen3_5"), expected)


def test_mistral_needs_no_processor_config(copied):
    path = (folder := copied("mistral3")) / "preprocessor_config.json"
    path.write_text(json.dumps({"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}))
    expected = encode(load(folder).tower, "mistral3")
    path.unlink()
    assert torch.equal(encode(load(folder).tower, "mistral3"), expected)


def test_fp8_and_other_ranks_leave_it_whole(checkpoints):
    folder = checkpoints("qwen2_5_vl")
    other = load(folder, Group(1, 2, HOST, ()), quantization="fp8", tp_size=2).tower
    assert torch.equal(encode(other, "qwen2_5_vl"), encode(load(folder).tower, "qwen2_5_vl"))


def test_a_quantized_tower_is_dequantized(copied):
    def quantize(weights):
        for name in [name for name in weights if ".mlp." in name and "visual.blocks" in name]:
            if name.endswith("weight"):
                weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
                weights[f"{name}_scale"] = torch.tensor(1 / 64)

    def dequantize(weights):
        for name in [name for name in weights if name.endswith("weight_scale")]:
            layer = name.removesuffix("_scale")
            weights[layer] = weights[layer].float() * weights.pop(name)

    edit_weights(folder := copied("qwen2_5_vl"), quantize)
    edit_config(folder, quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})
    ours = encode(load(folder).tower, "qwen2_5_vl")
    edit_weights(folder, dequantize)
    edit_config(folder, quantization_config=None)
    assert torch.equal(ours, encode(load(folder).tower, "qwen2_5_vl"))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma4"])
def test_dummy_weights_can_be_refilled_with_real_ones(checkpoints, family):
    loaded = load(checkpoints(family), load_format="dummy")
    assert encode(loaded.tower, family).std(0).min() > 0
    refill(loaded.parameters, checkpoints(family))
    expected = encode(load(checkpoints(family)).tower, family)
    assert torch.equal(encode(loaded.tower, family), expected)


def test_its_weights_count_only_if_it_is_loaded(checkpoints, caplog):
    folder = checkpoints("idefics3")
    stored = load_file(folder / "model.safetensors").items()
    own = sum(each.nbytes for name, each in stored if "text" not in name and "head" not in name)
    blind = load(folder, sees=False)
    assert blind.tower is None and "only text" not in caplog.text
    assert load(folder).parameters.nbytes - blind.parameters.nbytes == pytest.approx(own, abs=64)


def test_the_doctor_counts_it_or_says_why_not(copied):
    folder = copied("gemma4")
    settings = Settings(model=ModelSettings(model_path=str(folder)))
    finding, listed = check_architecture(settings)
    counted = listed.allocate(settings.model, Group.single(), None, sees=True).parameters.nbytes
    assert (finding.advice, counted) == ("", load(folder).parameters.nbytes)
    _changed(head_dim=6)(folder)
    assert "only text. Its vision tower is unusual" in check_architecture(settings)[0].advice


def _without_tensors(folder):
    edit_weights(folder, lambda weights: [weights.pop(n) for n in [*weights] if "visual" in n])


def _changed(**fields):
    def change(folder):
        tower = json.loads((folder / "config.json").read_bytes())["vision_config"]
        edit_config(folder, vision_config=tower | fields)

    return change


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_without_tensors, "has no tensor visual."),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "no preprocessor_config"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("[1"), "JSON object"),
        (_changed(hidden_act="mish"), "'mish'"),
        (_changed(num_heads=8), "not a multiple of 8"),
        (_changed(depth=2), "no use for, such as visual.blocks.2"),
    ],
)
def test_without_a_tower_that_it_can_follow_it_serves_text(copied, caplog, change, reason):
    blind = load(folder := copied("qwen3_5"), sees=False)
    change(folder)
    loaded = load(folder)
    assert loaded.tower is None and loaded.parameters.nbytes == blind.parameters.nbytes
    assert "only text" in caplog.text and reason in caplog.text
