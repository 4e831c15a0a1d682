"""Teaches a tiny model to write vowels, by policy gradient against two workers.

Run it where Trunkline is installed. It needs no GPU and no download.
"""

import json
import socket
import string
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import urlopen

import torch
from tokenizers import Tokenizer, decoders, models
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

import trunkline

LETTERS = string.ascii_lowercase
PROMPTS = [[LETTERS.index(letter) for letter in word] for word in ("sing", "talk", "yell", "purr")]
SAMPLES, TOKENS = 8, 8  # for each prompt, and in each sample


def write_model(folder: Path) -> None:
    """A random Llama whose tokens are letters."""
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(LETTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = LlamaConfig(
        vocab_size=len(LETTERS),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


class Pool:
    """A server's workers, as a trainer sees them."""

    def __init__(self, url: str) -> None:
        self.url = url

    def call(self, path: str, **body: object) -> Any:
        try:
            with urlopen(self.url + path, json.dumps(body).encode()) as reply:
                return json.load(reply)
        except HTTPError as error:
            raise RuntimeError(json.load(error)["error"]["message"]) from None

    def join(self) -> None:
        """Make a torch.distributed group of this process and every rank of every worker."""
        with urlopen(self.url + "/get_world_size") as reply:
            size = 1 + json.load(reply)["world_size"]
        dist: Any = torch.distributed  # whose classes are not all typed
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        store = dist.TCPStore(
            host, port, size, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        for prefix in ("weight_update_group", "weight_update_group/", "cpu/"):
            store = dist.PrefixStore(prefix, store)
        place = {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": size}
        with ThreadPoolExecutor() as thread:
            joined = thread.submit(self.call, "/init_weights_update_group", backend="gloo", **place)
            self.group = dist.ProcessGroupGloo(store, 0, size)
            joined.result()

    def send(self, tensors: Mapping[str, Tensor], version: str) -> None:
        with ThreadPoolExecutor() as thread:
            updated = thread.submit(
                self.call,
                "/update_weights_from_distributed",
                names=[*tensors],
                dtypes=[str(tensor.dtype) for tensor in tensors.values()],
                shapes=[tensor.shape for tensor in tensors.values()],
                weight_version=version,
            )
            try:
                for tensor in tensors.values():
                    self.group.broadcast(tensor, 0).wait()
            finally:
                updated.result()  # which has the cause, if the workers left the group


def train(url: str, folder: Path, steps: int) -> Iterator[tuple[float, float]]:
    """Each step's mean reward, and how far the server's logprobs are from the trainer's."""
    model, pool = AutoModelForCausalLM.from_pretrained(folder), Pool(url)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    prompts = torch.tensor(PROMPTS).repeat_interleave(SAMPLES, 0)
    pool.join()
    for step in range(steps):
        pool.send(model.state_dict(), f"step-{step}")
        sampling = {"n": SAMPLES, "max_new_tokens": TOKENS, "temperature": 1, "seed": step}
        answers = pool.call(
            "/generate", input_ids=PROMPTS, sampling_params=sampling, return_logprob=True
        )
        infos = [answer["meta_info"] for answer in answers]
        assert {info["weight_version"] for info in infos} == {f"step-{step}"}
        served = torch.tensor([[p for p, *_ in info["output_token_logprobs"]] for info in infos])
        written = torch.tensor([answer["output_ids"] for answer in answers])
        vowels = [sum(map(answer["text"].count, "aeiou")) / TOKENS for answer in answers]

        logits = model(torch.cat([prompts, written], 1)).logits[:, -TOKENS - 1 : -1]
        logprobs = logits.log_softmax(-1).gather(-1, written[..., None])[..., 0]
        rewards = torch.tensor(vowels).view(-1, SAMPLES)
        advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
        optimizer.zero_grad()
        (-advantages * logprobs.sum(1)).mean().backward()
        optimizer.step()
        yield rewards.mean().item(), (logprobs - served).abs().max().item()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_model(Path(name))
        with trunkline.Server(name, dp_size=2, device="cpu") as server:
            for reward, gap in train(server.url, Path(name), 20):
                print(f"reward {reward:.2f}, logprobs within {gap:.0e}")
