"""Writes a conversation, or a query and a document, as the model expects to read it."""

import re
from typing import Any

from jinja2 import TemplateSyntaxError

from trunkline.gateway.errors import ApiError
from trunkline.gateway.pooling.request import Pair
from trunkline.gateway.prompt.escape import Escaper
from trunkline.gateway.prompt.files import ModelFiles
from trunkline.gateway.prompt.sandbox import Sandbox
from trunkline.gateway.request import Conversation, Message
from trunkline.shared.child import StartupError
from trunkline.shared.pooling import PoolingConfig
from trunkline.shared.settings import Settings

# Qwen3-Reranker was trained on this prompt, which its first checkpoints have only in their README.
_QWEN_START = "<|im_start|>"
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {}\n<Query>: {}\n<Document>: {}"
)
_QWEN_END = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


class Template:
    def __init__(self, files: ModelFiles, config: PoolingConfig, settings: Settings) -> None:
        source, sandbox = files.templates.get("default", ""), Sandbox()
        try:
            self._template = sandbox.from_string(source) if source else None
        except TemplateSyntaxError as error:
            raise StartupError(f"The chat template has an error: {error.message}") from None
        own = settings.api.default_chat_template_kwargs or {}
        self._variables = {**files.named_tokens, **config.template_kwargs, **own}
        self._content_parts = config.content_parts
        self._escaper = Escaper(files.tokenizer) if settings.api.escape_special_tokens else None

        roles = set(re.findall(r"""["'](system|query|document)["']""", source))
        self._takes_system = "system" in roles
        by_template = {"query", "document"} <= roles or bool(settings.api.chat_template)
        named = "qwen3-reranker" in settings.model.model_path.lower()
        self._qwen = (
            not by_template
            and config.architecture.startswith("Qwen3")
            and (named or bool(config.label_tokens))
        )
        self.writes_pairs = by_template or self._qwen
        if len(config.labels) == 1 and config.label_tokens and not self.writes_pairs:
            raise StartupError(
                "To rerank, this language model needs a --chat-template that writes the messages "
                "whose roles are `query` and `document`."
            )

    def render(self, item: str | Pair | Conversation, prompt: str) -> str:
        if isinstance(item, Conversation):
            turns = [(message.role, message.content) for message in item.messages]
            return self._run(turns, {"add_generation_prompt": item.add_generation_prompt})
        if isinstance(item, str):
            return self._run([("system", prompt), ("user", item)][not prompt :], {})
        if not self._qwen:
            system = [("system", prompt)] if prompt and self._takes_system else []
            variables = {"instruction": prompt, "instruct": prompt} if prompt else {}
            return self._run([*system, *zip(("query", "document"), item, strict=True)], variables)
        if item.query.startswith(_QWEN_START) and not self._escaper:
            # vLLM's clients write the prompt themselves.
            return "".join(item) + ("" if _QWEN_START in item.document else _QWEN_END)
        parts = map(self._escape, (prompt or _QWEN_INSTRUCTION, *item))
        return _QWEN_PROMPT.format(*parts) + _QWEN_END

    def _run(self, turns: list[tuple[Any, str]], variables: dict[str, Any]) -> str:
        if self._template is None:
            raise ApiError("This model has no chat template; send `input`.", param="messages")
        texts = [(role, self._escape(text)) for role, text in turns]
        messages = [
            {"role": role, "content": [{"type": "text", "text": x}] if self._content_parts else x}
            for role, x in texts
        ]
        try:
            return self._template.render(self._variables | variables, messages=messages)
        except Exception as error:  # a template is a program, and may fail in any way
            raise ApiError(f"The model's chat template refused this: {str(error)[:500]}") from None

    def _escape(self, text: str) -> str:
        if self._escaper is None:
            return text
        return self._escaper.escape(Conversation((Message("user", text),))).messages[0].content
