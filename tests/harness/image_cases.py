"""What the engine must do with images on any device, checked against transformers in float32."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from tests.harness import engine_cases, vision_checkpoints
from tests.harness.engine import generate, job
from tests.harness.vision_checkpoints import IMAGE_TOKEN, VISION_FAMILIES
from trunkline.protocol.images import Image
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.device.traits import HOST
from trunkline.workers.features.images.feature import Images
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.models.loader import load_model
from trunkline.workers.parallel.group import Group

# Within an image, Idefics3 has tokens after each tile, and Mistral 3 after each row.
MARKED = "idefics3", "smolvlm", "mistral3"


class Prompt(NamedTuple):
    tokens: list
    images: tuple
    arrays: list

    def job(self, max_tokens=6, **options):
        """An answer that held the image token would be more than transformers can follow."""
        options = {"logprobs": 1, "logit_bias": {IMAGE_TOKEN: -100.0}} | options
        return replace(job(self.tokens, max_tokens, **options), images=self.images)


class Seeing(engine_cases.Reference):
    """Writes prompts for a family's checkpoint, and checks an engine's answers to them."""

    def __init__(self, folder, family, tolerance=2e-4):
        self.folder, self.family, self.tolerance = folder, family, tolerance
        self.whole = vision_checkpoints.Reference(folder, family)
        self.pixels = {}
        settings = ModelSettings(load_format="dummy")
        loaded = load_model(folder, settings, HOST, PlainKernels(), Group.single(), sees=True)
        self._tower = loaded.tower

    def compose(self, *parts):
        """A number is so much text, and a name a picture of the shape that its length picks."""
        tokens, images, arrays, shapes = [], [], [], VISION_FAMILIES[self.family].shapes
        for part in parts:
            if isinstance(part, int):
                tokens += np.random.default_rng(part).integers(256, size=part).tolist()
                continue
            shape = shapes[(len(part) - 1) % len(shapes)]
            rng = np.random.default_rng([*part.encode()])
            arrays.append(array := rng.integers(256, size=(*shape, 3), dtype=np.uint8))
            digest = hashlib.sha256(repr(shape).encode() + array.tobytes()).digest()
            self.pixels[digest] = array.tobytes()
            own = [IMAGE_TOKEN] * self._tower.outputs(shape)
            if self.family in MARKED and len(own) > 4:
                own[4:4] = [7, 8]
            images.append(Image(digest, shape, len(tokens), len(tokens) + len(own)))
            tokens += own
        return Prompt(tokens, tuple(images), arrays)

    def logits(self, tokens):
        if self._arrays:
            return self.whole.logits(tokens, self._arrays)
        return self.whole.model(input_ids=torch.tensor([tokens])).logits[0].detach()

    def check(self, prompt, answer, length=6):
        def without_images(scores, _):
            scores[IMAGE_TOKEN] -= 100
            return scores

        assert len(answer.tokens) == length, answer.end
        self._arrays = prompt.arrays
        self.assert_greedy(prompt.tokens, answer, without_images)

    def ask(self, engine, prompts, length=6, **options):
        """Checked answers. Afterwards the engine holds no pixels."""
        answers = generate(engine, [each.job(length, **options) for each in prompts], self.pixels)
        for prompt, answer in zip(prompts, answers, strict=True):
            self.check(prompt, answer, length)
        assert images_of(engine).pixels.total == 0
        return answers


def images_of(engine):
    return next(each for each in engine.features if isinstance(each, Images))


def chunks_hits_and_a_preemption(engine, seeing):
    """The engine's steps are small."""
    first = seeing.compose(5, "a", 3, "bb", 2, "ccc", 7)
    seeing.ask(engine, [first, seeing.compose(30), seeing.compose(1, "dddd", 1)])

    engine.flush_cache()
    cut = first.images[-1].start - 1
    jobs = [replace(first.job(), boundaries=(cut,))]
    seeing.check(first, *generate(engine, jobs, seeing.pixels))
    same, other = seeing.ask(engine, [first, seeing.compose(5, "a", 3, "bb", 2, "xxx", 7)])
    assert same.cached_tokens >= cut and not same.wanted
    assert first.images[0].end <= other.cached_tokens <= first.images[-1].start

    # Within an image, and within the answer. The second time, nothing is left in any cache.
    for name, flush in (("e", False), ("f", True)):
        prompt = seeing.compose(2, name, 1, name + "g", 3)
        places = [len(prompt.tokens) + 2, prompt.images[0].start + 1]

        def preempt(places=places, flush=flush):
            rows = engine.scheduler.rows
            for row in list(rows.requests):
                if places and rows.computed[row] > places[-1]:
                    places.pop()
                    engine.scheduler._preempt(row)
                    if flush:
                        engine.flush_cache()

        seeing.check(prompt, *generate(engine, [prompt.job()], seeing.pixels, preempt))
        assert not places
