"""Keeps special-token text in a conversation from becoming special tokens.

A mark goes after every character that can open a special token. The tokenizer looks for added
tokens first and finds none; its normalizer then removes the marks, and the text is tokenized as
ordinary text. Marking the opener, not the token, holds even if a template edits the text.
"""

import json
from typing import Any

import msgspec
from msgspec.structs import replace
from tokenizers import Tokenizer, normalizers

from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Conversation, Message, PastCall
from trunkline.shared.child import StartupError

MARK = "\U0001d0f5\U0001d0f3"  # printable, so that `repr` and `tojson` leave it as it is


class Escaper:
    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder().values()
        special = [token for token in added if token.special]
        if unsafe := [t.content for t in special if t.normalized or len(t.content) < 2]:
            raise StartupError(
                f"--escape-special-tokens cannot hide the token {unsafe[0]!r}; drop the flag."
            )
        self._openers = {token.content[0] for token in special}
        # Templates look for markup such as </think> in what the model itself wrote.
        self._markup = {self._value(t.content): t.content for t in added if not t.special}
        own = [tokenizer.normalizer] if tokenizer.normalizer else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(MARK, ""), *own])

    def escape(self, conversation: Conversation) -> Conversation:
        value = self._value
        return replace(
            conversation,
            messages=tuple(map(self._message, conversation.messages)),
            tools=tuple(
                replace(
                    tool,
                    name=value(tool.name),
                    description=value(tool.description),
                    parameters=value(tool.parameters),
                )
                for tool in conversation.tools
            ),
            template_kwargs=value(conversation.template_kwargs),
        )

    def _message(self, message: Message) -> Message:
        value = self._value
        content = value(message.content)
        if message.role == "assistant" and MARK in content:
            for marked, markup in self._markup.items():
                content = content.replace(marked, markup)
        calls = tuple(
            PastCall(value(call.id), value(call.name), self._arguments(call.arguments))
            for call in message.calls
        )
        reasoning, call_id, name = value([message.reasoning, message.call_id, message.name])
        return Message(message.role, content, reasoning, calls, call_id, name)

    def _arguments(self, text: str) -> str:
        """Marks go inside the JSON's strings, where an opener may be spelled as an escape."""
        try:
            return json.dumps(self._value(msgspec.json.decode(text)), ensure_ascii=False)
        except msgspec.MsgspecError:
            return self._mark(text)
        except RecursionError:
            raise ApiError(
                "A past call's arguments are nested too deeply.", param="messages"
            ) from None

    def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._mark(value)
        if isinstance(value, list):
            return [self._value(item) for item in value]
        if isinstance(value, dict):
            return {self._value(key): self._value(item) for key, item in value.items()}
        return value

    def _mark(self, text: str) -> str:
        for opener in self._openers:  # `translate` would hold the GIL for seconds on a long text
            text = text.replace(opener, opener + MARK)
        return text
