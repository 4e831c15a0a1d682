"""Seeded pictures, and each family's image processor in small: its configs, tokens and template."""

import base64
import json
import random
import tempfile
from contextlib import contextmanager
from io import BytesIO
from types import SimpleNamespace

from PIL import Image
from tokenizers import Tokenizer

from tests.harness.mesh import ToyProcess
from tests.harness.server import Server
from tests.harness.toy_worker import Toy
from trunkline.shared.checkpoint import resolve, tokenizer_fingerprint

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
_ROWS = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
_IDEFICS = {
    "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", *_ROWS],
    "written": "<image>",
    "images": {"size": {"longest_edge": 80}, "max_image_size": {"longest_edge": 32}},
    "processor": {"image_seq_len": 4},
}
# By `model_type`. The first token is the image token, and a template writes `written` for an image.
PROCESSORS = {
    "qwen2_5_vl": {
        "tokens": _QWEN_TOKENS,
        "written": "<|vision_start|><|image_pad|><|vision_end|>",
        "images": {"patch_size": 4, "min_pixels": 256, "max_pixels": 4096},
    },
    "qwen3_5": {
        "tokens": _QWEN_TOKENS,
        "written": "<|vision_start|><|image_pad|><|vision_end|>",
        "images": {"patch_size": 4, "size": {"shortest_edge": 1024, "longest_edge": 9000}},
    },
    "gemma3": {
        "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "written": "<start_of_image>",
        "images": {"size": {"height": 32, "width": 32}, "resample": 2, "do_pan_and_scan": None},
        "processor": {"image_seq_length": 4},
    },
    "gemma4": {
        "tokens": ["<|image|>", "<|image>", "<image|>"],
        "written": "<|image|>",
        "images": {"patch_size": 4, "pooling_kernel_size": 3, "max_soft_tokens": 70},
    },
    "mistral3": {
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "written": "[IMG]",
        "images": {"patch_size": 4, "size": {"longest_edge": 60}},
        "processor": {"patch_size": 4, "spatial_merge_size": 2},
    },
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
}
PROCESSORS["qwen3_vl"] = PROCESSORS["qwen3_5"]

# Like SmolVLM's first template, it takes only lists of parts.
TEMPLATE = """\
{% for message in messages %}<|start|>{{ message.role }}
{% for part in message.content %}{% if part.type == 'image' %}IMAGE
{%- elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}<|end|>
{% endfor %}{% if add_generation_prompt %}<|start|>assistant
{% endif %}"""


def write_processor(folder, model_type, template=TEMPLATE, **changes):
    """Into a folder that has a tokenizer, which gains the family's tokens after its own.

    `changes` are to the image processor's config. Returns the image token's id.
    """
    family, path = PROCESSORS[model_type], str(folder / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.add_special_tokens(family["tokens"])
    tokenizer.save(path)
    (folder / "chat_template.jinja").write_text(template.replace("IMAGE", family["written"]))
    (folder / "preprocessor_config.json").write_text(json.dumps(family["images"] | changes))
    (folder / "processor_config.json").write_text(json.dumps(family.get("processor", {})))
    image_token = tokenizer.token_to_id(family["tokens"][0])
    if not (config := folder / "config.json").exists():  # enough for a gateway
        fields = {"model_type": model_type, "image_token_id": image_token}
        config.write_text(json.dumps(fields | {"vision_config": {"patch_size": 4}}))
    return image_token


def picture(height, width, seed=0):
    return Image.frombytes(
        "RGB", (width, height), random.Random(seed).randbytes(3 * height * width)
    )


def saved(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    """Of a file's bytes, or of an image as a PNG."""
    file = image if isinstance(image, bytes) else saved(image)
    return "data:image/png;base64," + base64.b64encode(file).decode()


def image_part(image):
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


@contextmanager
def seeing_gateway():
    """An image is one tile of 64 tokens. `worker.jobs()` are those that the gateway has sent."""
    model, keys = resolve(SMOLVLM, None, weights=False), ("key-a", "key-b")
    flags = ["--mm-processor-kwargs", '{"size": {"longest_edge": 512}}', "--api-key", *keys]
    flags += ["--limit-mm-per-prompt.image", 4, "--allowed-media-domains", "127.0.0.1"]
    flags += ["--max-image-memory-mb", 80, "--background-lease-seconds", 2]
    with tempfile.TemporaryDirectory() as folder:
        traits = dict(tokenizer=tokenizer_fingerprint(model), images=True)
        worker = ToyProcess(Toy(f"ipc://{folder}/worker", journal=f"{folder}/jobs", **traits))
        try:
            with Server(model, *flags, "--worker-urls", worker.url, command="gateway") as server:
                yield SimpleNamespace(server=server, url=server.url, worker=worker, keys=keys)
        finally:
            worker.kill()
