"""GPT-2, which has no file of ours, through a real server."""

from concurrent.futures import ThreadPoolExecutor

import openai
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.harness.server import Server

GPT2 = "openai-community/gpt2"
PROMPTS = ["The capital of France is", "def add(a, b):", "Once upon a time, by the sea, there " * 4]


def test_it_gives_the_text_of_transformers():
    server = Server(GPT2, "--device", "cpu", "--chunked-prefill-size", 16)
    with server, ThreadPoolExecutor() as threads:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")

        def complete(prompt):
            options = dict(model=GPT2, prompt=prompt, max_tokens=16, temperature=0)
            return client.completions.create(**options).choices[0].text

        texts = list(threads.map(complete, PROMPTS))
        assert server.log().count("GPT2LMHeadModel runs through transformers' modelling code") == 1
    tokenizer, model = (
        AutoTokenizer.from_pretrained(GPT2),
        AutoModelForCausalLM.from_pretrained(GPT2),
    )
    for prompt, text in zip(PROMPTS, texts, strict=True):
        given = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**given, max_new_tokens=16, do_sample=False)[0]
        assert text == tokenizer.decode(tokens[-16:], clean_up_tokenization_spaces=False)
