import asyncio
from types import SimpleNamespace

import pytest

from tests.harness.pictures import TEMPLATE, write_processor
from tests.harness.tokenizer import write_byte_tokenizer
from trunkline.gateway.api.openai.chat import read_request
from trunkline.gateway.images.vision import Vision
from trunkline.gateway.prompt.builder import PromptBuilder
from trunkline.gateway.prompt.files import read_model_files
from trunkline.gateway.request import Caller
from trunkline.shared.settings import Settings
from trunkline.shared.settings.api import ApiSettings
from trunkline.shared.settings.media import MediaSettings


class Gateway:
    """What the core does with a chat request's images, without a pool."""

    def __init__(self, folder, escape=False, **media):
        api = ApiSettings(escape_special_tokens=escape)
        settings, files = Settings(media=MediaSettings(**media), api=api), read_model_files(folder)
        self.folder, self.tokenizer = folder, files.tokenizer
        self.vision = Vision(settings.media, folder, files.tokenizer)
        self.builder = PromptBuilder(files, settings, self.vision.processor)

    def ask(self, messages, tenant="a", limit=10**5, **fields):
        """`messages` may also be one user message's parts. The caller may close its `images`."""
        if "role" not in messages[0]:
            messages = [{"role": "user", "content": messages}]
        request = read_request({"messages": messages, **fields}, Caller("test", tenant))[1]
        return asyncio.run(self._prepare(request, limit))

    async def _prepare(self, request, limit):
        _, images = self.vision.open(request, workers_see=True)
        layouts = await images.measure(limit) if images else []
        prompt = await self.builder.build(
            request, request.prompts[0], limit, b"", with_boundaries=True, layouts=layouts
        )
        placed, pixels = await images.decode(prompt.images) if images else ((), {})
        decoded = [SimpleNamespace(digest=each.digest, rgb=pixels[each.digest]) for each in placed]
        ids = prompt.ids().tolist()
        text = self.tokenizer.decode(ids, skip_special_tokens=False)
        return SimpleNamespace(
            prompt=prompt, ids=ids, text=text, layouts=layouts, decoded=decoded, images=images
        )


@pytest.fixture
def gateway(tmp_path_factory):
    made = []

    def make(model_type="qwen3_5", template=TEMPLATE, config=None, **settings):
        folder = write_byte_tokenizer(tmp_path_factory.mktemp("processor"))
        write_processor(folder, model_type, template, **config or {})
        made.append(Gateway(folder, **settings))
        return made[-1]

    yield make
    for one in made:
        one.vision.close()
        one.builder.close()
