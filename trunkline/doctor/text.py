"""Whether a server would start with the models' tokenizers, the chat template and the parsers."""

import tempfile
from pathlib import Path

from trunkline.doctor.finding import Finding
from trunkline.gateway.images.processors.registry import UnknownProcessor, read_processor
from trunkline.gateway.pooling.template import Template
from trunkline.gateway.prompt.builder import PromptBuilder
from trunkline.gateway.prompt.files import read_model_files
from trunkline.shared.child import StartupError
from trunkline.shared.draft_folder import draft_folder
from trunkline.shared.pooling import read_pooling
from trunkline.shared.settings import Settings
from trunkline.supervision.model_folder import model_folder
from trunkline.workers.build_pooling import label_ids
from trunkline.workers.features.speculation.build import check_tokens


def check_text(settings: Settings) -> Finding:
    unseen = None
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = model_folder(settings, Path(scratch), weights=False)
            files = read_model_files(folder, settings.api.chat_template)
            if pooling := read_pooling(folder, settings):
                label_ids(pooling, folder)
                Template(files, pooling, settings)
            draft = draft_folder(settings, weights=False)
            if draft and not settings.speculation.has_head:
                check_tokens(draft, folder)
            if settings.media.max_images:
                try:
                    read_processor(
                        Path(folder), files.tokenizer, settings.media.mm_processor_kwargs or {}
                    )
                except UnknownProcessor as error:
                    unseen = error
        PromptBuilder(files, settings).close()
    except StartupError as error:
        return Finding("FAILED", "tokenizer", str(error))
    if settings.checkpoint.skip_tokenizer_init:
        return Finding("ok", "tokenizer", "none, so only token ids")
    fact = f"{files.tokenizer.get_vocab_size():,} tokens"
    if pooling:
        return Finding("ok", "tokenizer", fact)
    if not files.templates:
        advice = "For chats, serve the model's instruction-tuned version, or give --chat-template."
        return Finding("warning", "tokenizer", f"{fact}, and no chat template", advice)
    if unseen:
        advice = "Text works. --language-model-only says that it is all you need."
        return Finding("warning", "tokenizer", f"{fact}, and no images: {unseen}", advice)
    return Finding("ok", "tokenizer", f"{fact}, with a chat template")
