"""Pages pass between two processes on the GPU, and the receiver outlives the sender."""

import os
import signal
import tempfile

import torch

from bench.kv_transfer import (
    TRANSPORTS,
    decoder,
    make_launch,
    measure,
    prefiller,
    random_prompt,
    resumed,
)
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.tokenizer import write_byte_tokenizer
from trunkline.workers.build import build_rank
from trunkline.workers.parallel.group import Group

SHAPE = dict(head_dim=128, dtype="bfloat16", max_position_embeddings=4096)
TOKENS = 16 * 100 + 5


@torch.inference_mode()
def test_each_transport_carries_the_pages_and_a_killed_sender_costs_none(
    device, tmp_path, monkeypatch
):
    """One test, since most of its time is the start of the second process."""
    from trunkline.workers.features.kv_transfer import cuda_ipc

    tokenizer = write_byte_tokenizer(tmp_path)
    folder = tiny_checkpoint(tmp_path / "model", "qwen3", tokenizer=tokenizer, **SHAPE)
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"disable_cuda_graph": True, "chunked_prefill_size": 100}
        launch = make_launch(str(folder), str(device), 4096, scratch, **settings)
        with prefiller(launch) as sender:
            rank = build_rank(launch, Group.single())
            prompts = (random_prompt(TOKENS, rank.vocab_size) for _ in range(100))
            for transport in TRANSPORTS:
                with decoder(launch, rank, transport) as side:
                    measure(sender, side, transport, [next(prompts), next(prompts)])  # checksums
                    assert side.engine.load().transferred_pages == 200
                    assert side.engine.load().computed_tokens == 2 * 6

            unpack = cuda_ipc.CudaIpcSink.unpack

            def unpack_from_the_dead(sink, chunk, pages):
                os.kill(sender.process.pid, signal.SIGKILL)
                os.waitid(os.P_PID, sender.process.pid, os.WEXITED | os.WNOWAIT)
                return unpack(sink, chunk, pages)

            monkeypatch.setattr(cuda_ipc.CudaIpcSink, "unpack", unpack_from_the_dead)
            with decoder(launch, rank, "cuda_ipc") as side:
                prompt = next(prompts)
                side.run(resumed(prompt, sender.prefill(prompt), "cuda_ipc"))
                load = side.engine.load()
                assert (load.transferred_pages, load.failed_transfers) == (0, 1)
                assert load.computed_tokens == TOKENS + 1
                torch.cuda.synchronize()
                side.engine.scheduler.pool.audit()
