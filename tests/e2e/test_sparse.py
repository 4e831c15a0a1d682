"""A mixture of experts with real weights, served on the CPU, against transformers in float32."""

import gc

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.harness.server import Server

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LENGTH = 16
CHAT = [
    {"role": "system", "content": "Be brief."},  # the template's own would hold today's date
    {"role": "user", "content": "Why is the sky blue?"},
]


def reference_text():
    torch.set_num_threads(1)  # on busy cores, threads spend their time waiting for each other
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    (tokens,) = model.generate(**prompt, max_new_tokens=LENGTH, do_sample=False)
    return tokenizer.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_granite_moe_gives_the_greedy_text_of_transformers():
    expected = reference_text()
    gc.collect()  # each copy of the weights takes 5 GiB
    with Server(GRANITE, "--device", "cpu", "--context-length", 256) as server:
        reply = server.client.chat.completions.create(
            model=GRANITE, messages=CHAT, temperature=0, max_tokens=LENGTH
        )
    assert reply.usage.completion_tokens == LENGTH
    assert reply.choices[0].message.content == expected
