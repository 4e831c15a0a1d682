"""The lower tiers on a GPU, where copies run beside the steps."""

import httpx
import numpy as np
import pytest
import torch

from tests.harness.cache import cache_for
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import Answer, open_engine
from tests.harness.engine_cases import Reference
from tests.harness.offload_cases import CACHE_TOKENS, CASES, FULL_PAGES, ask, prompts
from tests.harness.server import Server, wait_until
from tests.harness.tokenizer import write_byte_tokenizer
from trunkline.workers.kv_cache import mover as moving
from trunkline.workers.kv_cache.spec import CacheSpec
from trunkline.workers.scheduler.limits import Limits

SETTINGS = dict(max_total_tokens=CACHE_TOKENS, max_running_requests=8, chunked_prefill_size=64)


@pytest.mark.interpretable
def test_the_kernel_moves_whole_pages_and_nothing_else(device):
    from trunkline.workers.kv_cache.kernels import CudaPageOperators

    move_pages = CudaPageOperators().move
    cache = torch.randint(256, (3, 6, 9008), dtype=torch.uint8, device=device)
    rows = torch.zeros((2, 3 * 9008 + 32), dtype=torch.uint8, device=device)
    pages, expected = torch.tensor([0, 4, 2, 1, 5], dtype=torch.int32, device=device), cache.clone()
    move_pages(cache, rows[:, 32:], pages, 1, gather=True)
    assert torch.equal(rows[:, 32:], cache[:, [4, 2]].transpose(0, 1).flatten(1))
    assert not rows[:, :32].any()
    move_pages(cache, rows[:, 32:], pages, 3, gather=False)
    expected[:, [1, 5]] = expected[:, [4, 2]]
    assert torch.equal(cache, expected)


def gpu_cache(layers, pages, device):
    from trunkline.workers.kv_cache.kernels import CudaPageOperators

    specs, limits = [CacheSpec(8, 128)] * layers, Limits(1, pages, 16, 16, 0, 0)
    return cache_for(specs, torch.bfloat16, limits, device, CudaPageOperators())[0]


def test_copies_keep_their_place_among_the_steps(device, monkeypatch):
    monkeypatch.setattr(moving, "STAGING_BYTES", 2**20)
    whole = gpu_cache(4, 200, device)
    cache = whole.runs[0].view(torch.bfloat16)
    mover, contents = moving.PageMover(whole), torch.randn_like(cache[:, :100])
    buffer, pages = mover.host_buffer(150), np.arange(100, dtype=np.int32)
    slots = np.random.default_rng(0).permutation(150)[:100].astype(np.int32)
    assert buffer.is_pinned()
    torch.cuda._sleep(10**8)  # the step that writes the pages is late
    cache[:, :100] = contents
    mover.gather(pages, buffer, slots).precede_steps()
    cache.zero_()
    mover.scatter(pages + 100, buffer, slots).precede_steps()
    assert torch.equal(cache[:, 100:], contents)


def test_a_dropped_buffer_does_not_spoil_later_pinning(device):
    mover = moving.PageMover(gpu_cache(16, 2, device))
    assert all(mover.host_buffer(4).is_pinned() for _ in range(3))


@pytest.fixture(scope="module")
def model(device, tmp_path_factory):
    shape = dict(head_dim=128, dtype="bfloat16", max_position_embeddings=1024)
    tokenizer = write_byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), "qwen3", tokenizer=tokenizer, **shape)


def test_host_memory_and_the_folder_through_the_engine(model, device, tmp_path):
    reference = Reference(model, tolerance=0.2)
    settings = SETTINGS | dict(enable_hierarchical_cache=True, hicache_ratio=8)
    with open_engine(model, str(device), **settings) as engine:
        for case in CASES:
            case(engine, reference)
    settings |= dict(hicache_storage_dir=str(tmp_path), hicache_storage_timeout=60)
    texts = prompts(reference, "stored")
    for cached in (0, 16 * FULL_PAGES):
        with open_engine(model, str(device), **settings) as engine:
            assert ask(engine, reference, texts) == [cached] * len(texts)


def test_windows_come_back_from_the_host_and_the_folder(device, tmp_path):
    shape = dict(head_dim=128, dtype="bfloat16", swiglu_limit=7.0)
    model = tiny_checkpoint(tmp_path / "model", "gpt_oss", tokenizer=None, **shape)
    reference = Reference(model, tolerance=0.2)
    settings = SETTINGS | dict(hicache_storage_dir=str(tmp_path / "pages"), hicache_ratio=8)
    texts = prompts(reference, "windowed")
    for cached in (0, 16 * FULL_PAGES):
        with open_engine(model, str(device), hicache_storage_timeout=60, **settings) as engine:
            assert ask(engine, reference, texts) == [cached] * len(texts)
            assert ask(engine, reference, texts) == [16 * FULL_PAGES] * len(texts)


def test_two_ranks_each_move_their_share(model, device, tmp_path):
    reference = Reference(model, tolerance=0.2)
    texts = prompts(reference, "ranks")
    sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
    flags = "--device", device.type, "--tp-size", 2, "--tokenizer-worker-num", 1
    sizes = "--max-total-tokens", CACHE_TOKENS, "--chunked-prefill-size", 64, "--hicache-ratio", 8
    folder = "--hicache-storage-dir", tmp_path, "--hicache-storage-timeout", 60
    with Server(model, *flags, *sizes, *folder) as server:
        for source in ("nowhere", "host", "folder"):
            if source == "folder":
                httpx.post(f"{server.url}/flush_cache").raise_for_status()
                wait_until(lambda: len([*tmp_path.glob("*/*.page")]) == 2 * FULL_PAGES * len(texts))
            body = {"input_ids": texts, "sampling_params": sampling}
            replies = httpx.post(f"{server.url}/generate", json=body, timeout=120).json()
            for text, reply in zip(texts, replies, strict=True):
                reference.assert_greedy(text, Answer(reply["output_ids"]))
                assert reply["meta_info"]["cached_tokens"] == 16 * FULL_PAGES * (
                    source != "nowhere"
                )
