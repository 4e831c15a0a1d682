"""Sleep, and tensors of another process, under captured graphs."""

import multiprocessing

import msgspec
import pytest
import torch
from safetensors.torch import load_file

from tests.gpu.test_refill import SETTINGS, write
from tests.harness.engine import open_engine
from tests.harness.rollouts import described, run, scores, send
from trunkline.protocol.rollouts import MEMORIES, Check, Shared, SharedTensor
from trunkline.workers.features.rollouts.tasks import Become, Fill


@pytest.fixture
def models(device, tmp_path):
    """A folder, another one, and the scores of the latter."""
    old, new = (write(tmp_path / str(seed), None, seed) for seed in (0, 1))
    with open_engine(new, str(device), **SETTINGS) as engine:
        return old, new, scores(engine, 14)


def test_sleep_frees_the_card_and_graphs_run_on_weights_sent_meanwhile(device, models):
    pytest.importorskip("torch_memory_saver")
    old, new, expected = models
    settings = SETTINGS | dict(max_total_tokens=2**18, enable_sleep_mode=True)
    with open_engine(old, str(device), **settings) as engine:
        before, cache = scores(engine, 14), sum(run.nbytes for run in engine.cache.runs)
        for sent in ({}, load_file(new / "model.safetensors")):
            engine.flush_cache()
            free = torch.cuda.mem_get_info(device)[0]
            assert not run(engine, Become(MEMORIES)).error
            assert torch.cuda.mem_get_info(device)[0] - free > 0.95 * cache
            assert not run(engine, Become(("kv_cache",))).error
            assert not (sent and send(engine, sent))
            assert not run(engine, Become(())).error
            assert torch.allclose(scores(engine, 14), expected if sent else before, atol=0.05)


def test_weights_that_gave_nan_leave_none_in_the_cache(device, models):
    old, new, expected = models
    with open_engine(old, str(device), **SETTINGS) as engine:
        for pages in engine.cache.runs:
            pages.fill_(255)
        assert not send(engine, load_file(new / "model.safetensors"))
        assert not any(pages.any() for pages in engine.cache.runs)
        assert torch.allclose(scores(engine, 14), expected, atol=0.05)


def test_without_the_flag_sleep_is_refused_by_name(device, models):
    with open_engine(models[0], str(device), **SETTINGS) as engine:
        assert "--enable-sleep-mode" in run(engine, Become(MEMORIES)).error


def trainer(folder, device, pipe):
    from bench.rollouts import ipc_handle

    tensors = load_file(folder / "model.safetensors", device)
    pipe.send_bytes(msgspec.json.encode([*map(ipc_handle, tensors.values())]))
    pipe.recv_bytes()


def test_tensors_shared_by_another_process(device, models):
    old, new, expected = models
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=trainer, args=(new, str(device), theirs), daemon=True)
    process.start()
    theirs.close()
    handles = msgspec.json.decode(ours.recv_bytes(), type=tuple[dict[str, SharedTensor], ...])
    origin = Shared(described(load_file(new / "model.safetensors")), handles)
    with open_engine(old, str(device), **SETTINGS) as engine:
        assert not (run(engine, Check(origin)).error or run(engine, Fill(origin, "", False)).error)
        ours.send_bytes(b"done")
        process.join()
        assert torch.allclose(scores(engine, 14), expected, atol=0.05)
