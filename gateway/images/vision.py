"""Whether this model takes images, and what becomes of a request's if it does not."""

import logging
from pathlib import Path

from msgspec.structs import replace
from tokenizers import Tokenizer

from trunkline.gateway.errors import ApiError
from trunkline.gateway.images.loader import ImageLoader
from trunkline.gateway.images.marks import MARK
from trunkline.gateway.images.processors.registry import UnknownProcessor, read_processor
from trunkline.gateway.images.request_images import RequestImages
from trunkline.gateway.limits.budget import Budget
from trunkline.gateway.request import UNREADABLE, Conversation, Request
from trunkline.shared.settings.media import MediaSettings

log = logging.getLogger(__name__)


class Vision:
    def __init__(self, settings: MediaSettings, folder: Path | None, tokenizer: Tokenizer) -> None:
        self.processor = None
        self._reason = "the model has no vision tower"
        if not settings.max_images:
            self._reason = "it runs with --language-model-only, or a limit of 0 images"
        elif folder:
            try:
                overrides = settings.mm_processor_kwargs or {}
                self.processor = read_processor(folder, tokenizer, overrides)
            except UnknownProcessor as error:
                self._reason = str(error)
                log.warning("Serving only text: %s", error)
        self._memory = Budget(settings.max_image_memory_mb << 20)
        self._loader = ImageLoader(settings, self.processor) if self.processor else None

    def close(self) -> None:
        if self._loader:
            self._loader.close()

    def open(self, request: Request, workers_see: bool) -> tuple[Request, RequestImages | None]:
        if not request.images:
            return request, None
        if self._loader and workers_see:
            return request, RequestImages(request, self._loader, self._memory)
        return self._without_images(request), None

    def _without_images(self, request: Request) -> Request:
        """Those that tools returned give way to a note. Any other is refused."""
        if asked := next((each for each in request.images if not each.returned), None):
            reason = "its workers have loaded no vision tower" if self._loader else self._reason
            raise ApiError(
                f"`{asked.field}` is an image. This server takes text only, and no images: "
                f"{reason}.",
                param=asked.param or asked.field,
                code="unsupported_value",
            )
        [conversation] = request.prompts
        assert isinstance(conversation, Conversation)
        messages = (
            replace(each, content=MARK.sub(UNREADABLE, each.content))
            if each.role == "tool"
            else each
            for each in conversation.messages
        )
        prompts = (replace(conversation, messages=tuple(messages)),)
        return replace(request, prompts=prompts, images=())
