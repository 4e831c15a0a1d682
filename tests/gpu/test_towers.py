"""Each vision tower on the GPU, against itself in float32 on the CPU."""

import pytest
import torch

from tests.harness.vision_checkpoints import VISION_FAMILIES, random_images, tiny_vision_checkpoint
from tests.workers.models.test_loader import edit_config
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.device.traits import HOST
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.models.loader import load_model
from trunkline.workers.parallel.group import Group


def tower_of(folder, device, kernels, **settings):
    settings = ModelSettings(**settings)
    return load_model(folder, settings, device, kernels, Group.single(), sees=True).tower


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_batch_is_encoded_without_waiting_for_the_device(tmp_path, device, family):
    from trunkline.workers.kernels.cuda import CudaKernels

    folder = tiny_vision_checkpoint(tmp_path, family)
    images = [torch.from_numpy(image) for image in random_images(family)]
    expected = tower_of(folder, HOST, PlainKernels()).encode(images)
    tower = tower_of(folder, device, CudaKernels(device), dtype="float16")
    tower.encode(images := [image.to(device) for image in images])  # which compiles its kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours = tower.encode(images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    errors = (ours.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < (0.06 if "gemma4" in family else 0.01)  # whose scores are not scaled


def test_a_real_size_needs_no_more_memory_than_it_says(tmp_path, device, allocated):
    from trunkline.workers.kernels.cuda import CudaKernels

    folder = tiny_vision_checkpoint(tmp_path, "qwen3_vl")
    edit_config(folder, vision_config={"depth": 2, "deepstack_visual_indexes": [0]})
    tower = tower_of(folder, device, CudaKernels(device), load_format="dummy")
    image = torch.randint(256, (1, 1024, 1024, 3), dtype=torch.uint8, device=device)
    tower.encode([image])  # cuBLAS keeps its workspace
    before = allocated()
    torch.cuda.reset_peak_memory_stats(device)
    assert tower.encode([image]).isfinite().all()
    peak = torch.cuda.max_memory_allocated(device) - before
    assert peak <= tower.patches(image.shape[:3]) * tower.patch_bytes
