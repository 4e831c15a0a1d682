"""A real vision-language model gives transformers' text, however a request reaches it."""

import base64
import json
import os
import re
import signal

import anthropic
import httpx
import torch
import transformers
from PIL import Image, ImageDraw

from tests.harness.pictures import SMOLVLM, data_url, saved
from tests.harness.server import Server, wait_until

QUESTION, TOKENS = "Describe this image in detail.", 10
PROCESSOR = {"do_image_splitting": False}  # one tile, where the published config makes up to 17


def drawing():
    image = Image.new("RGB", (301, 203), "skyblue")
    ImageDraw.Draw(image).ellipse((90, 40, 210, 160), "red")
    return image


def reference(image):
    """The text, and the prompt's length."""
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[image], return_tensors="pt", **PROCESSOR)
    length = inputs["input_ids"].shape[1]
    answer = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, length:]
    return processor.decode(answer, skip_special_tokens=True), length


def encoded_images(server):
    text = httpx.get(f"{server.url}/metrics", timeout=60).text
    return sum(
        map(float, re.findall(r"^trunkline_worker_encoded_images_total\S+ (.*)", text, re.M))
    )


def test_three_dialects_two_gateways_the_cache_and_a_killed_worker():
    image, greedy = drawing(), {"model": "default", "temperature": 0}
    text = {"type": "text", "text": QUESTION}
    chat = [{"type": "image_url", "image_url": {"url": data_url(image)}}, text]
    chat = greedy | {"messages": [{"role": "user", "content": chat}], "max_tokens": TOKENS}
    flags = ["--device", "cpu", "--dtype", "float32", "--tokenizer-worker-num", 2]
    with Server(SMOLVLM, *flags, "--mm-processor-kwargs", json.dumps(PROCESSOR)) as server:
        expected, length = reference(image)
        one, other = server.gateway_urls()
        answer = server.openai(one).chat.completions.create(**chat)
        assert (answer.choices[0].message.content, answer.usage.prompt_tokens) == (expected, length)

        parts = [
            {"type": "input_image", "image_url": data_url(image)},
            text | {"type": "input_text"},
        ]
        answer = server.openai(other).responses.create(
            **greedy, input=[{"role": "user", "content": parts}], max_output_tokens=TOKENS
        )
        assert answer.output_text == expected
        assert answer.usage.input_tokens_details.cached_tokens == length - 1

        data = base64.b64encode(saved(image, "WEBP", lossless=True)).decode()
        source = {"type": "base64", "media_type": "image/webp", "data": data}
        answer = anthropic.Anthropic(base_url=one, api_key="-", max_retries=0).messages.create(
            model="default",
            messages=[{"role": "user", "content": [{"type": "image", "source": source}, text]}],
            max_tokens=TOKENS,
            extra_body={"temperature": 0},
        )
        assert answer.content[0].text == expected
        assert answer.usage.cache_read_input_tokens == length - 1
        assert encoded_images(server) == 1

        [worker], pieces = server.pids("worker"), []
        for chunk in server.openai(other).chat.completions.create(**chat, stream=True):
            if piece := chunk.choices[0].delta.content:
                if not pieces:
                    os.kill(worker, signal.SIGKILL)
                pieces.append(piece)
        assert "".join(pieces) == expected
        wait_until(lambda: server.pids("worker") not in ([], [worker]), "a new worker")
        answer = server.openai(one).chat.completions.create(**chat)
        assert answer.choices[0].message.content == expected
