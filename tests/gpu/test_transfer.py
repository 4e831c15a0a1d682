"""Copies to the device, while it is far behind the host."""

import numpy as np
import torch

from trunkline.workers.device.streams import Stream, launched
from trunkline.workers.device.transfer import Download, upload, upload_into

LONG = 10**9  # cycles
WORDS = 20_000


def test_an_upload_neither_waits_nor_needs_its_array_afterwards(device):
    array, into = np.zeros(WORDS, np.int32), torch.zeros(WORDS, dtype=torch.int32, device=device)
    spare = [upload(array, device) for _ in range(16)]  # so that no memory need be allocated
    torch.cuda.synchronize()
    del spare
    torch.cuda._sleep(LONG)
    slept, copies = launched(device), []
    for value in range(6):
        array[:] = value
        copies.append(upload(array, device))
    upload_into(into, array)
    array[:] = -1
    assert not slept.done
    assert [set(each) for each in Download(*copies, into).wait()] == [{n} for n in (*range(6), 5)]


def test_the_steps_wait_for_a_stream_that_they_join(device):
    stream, values = Stream(device), torch.zeros(4, device=device)
    before = torch.cuda.current_stream()
    with stream.fork():
        assert torch.cuda.current_stream() != before
        torch.cuda._sleep(LONG // 10)
        values += 1
    assert torch.cuda.current_stream() == before
    stream.join()
    assert values.tolist() == [1] * 4
