"""Renders a conversation with the model's chat template, as transformers would."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from jinja2 import Template, TemplateSyntaxError
from jinja2.runtime import Context
from msgspec.structs import replace

from trunkline.gateway.errors import ApiError
from trunkline.gateway.images.marks import HIDDEN, has_mark, split_at_marks, without_marks
from trunkline.gateway.images.processors.base import Processor
from trunkline.gateway.prompt.arguments import whole_object
from trunkline.gateway.prompt.probes import (
    PROBE_TOOLS,
    Capabilities,
    Notation,
    learn_capabilities,
    learn_notation,
    sample_with_tools,
)
from trunkline.gateway.prompt.sandbox import Sandbox
from trunkline.gateway.request import Conversation, Message, PastCall, Tool
from trunkline.shared.child import StartupError

_CUT_HERE = "TRUNKLINE0FINAL0MESSAGE0ENDS"
_MAX_MENDED = 65536  # characters of a cut-off call; mending takes Python for each value
_OWN_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt"})


class ChatTemplate:
    def __init__(
        self,
        sources: dict[str, str],
        named_tokens: dict[str, str],
        defaults: dict[str, Any] | None = None,
        processor: Processor | None = None,
    ) -> None:
        """`defaults` are the operator's values of the template's variables."""
        sandbox = Sandbox()
        self._processor = processor
        self._variables = {**sandbox.globals, **named_tokens}
        used = {name: sources[name] for name in ("default", "tool_use") if name in sources}
        try:
            self._templates = {name: sandbox.from_string(text) for name, text in used.items()}
        except TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template has an error on line {error.lineno}: {error.message} "
                "Pass a sound one with --chat-template."
            ) from None
        self.source = used.get("tool_use", used.get("default"))
        # By whether there are tools, which may choose another template, or another part of it.
        self._notations: dict[bool, Notation] = {}
        self._capabilities: dict[bool, Capabilities] = {}
        for tools in ((), PROBE_TOOLS):
            base = Conversation((), tools, template_kwargs=defaults or {})
            self._notations[bool(tools)] = learn_notation(
                lambda n: partial(self._render, n), base, with_images=processor is not None
            )
            self._capabilities[bool(tools)] = learn_capabilities(self.render, base)
        self.sample = sample_with_tools(self.render, base)

    def capabilities(self, conversation: Conversation) -> Capabilities:
        return self._capabilities[bool(conversation.tools)]

    def render(self, conversation: Conversation) -> str:
        """Each image's mark stands where the template has put its placeholder."""
        return self._render(self._notations[bool(conversation.tools)], conversation)

    def _render(self, notation: Notation, conversation: Conversation) -> str:
        if own := _OWN_VARIABLES.intersection(conversation.template_kwargs):
            raise ApiError(
                f"`chat_template_kwargs` cannot set `{min(own)}`; it is a field of the request.",
                param="chat_template_kwargs",
            )
        messages = [_message(message, notation) for message in conversation.messages]
        if not messages:
            raise ApiError("`messages` must hold at least one message.", param="messages")
        continues = conversation.continue_final_message
        if continues:
            messages[-1]["content"] = f"{conversation.messages[-1].content}{_CUT_HERE} "
        processor = self._processor
        if processor and not any(has_mark(each.content) for each in conversation.messages):
            processor = None
        marks = _divide(messages, notation, processor) if processor or notation.only_parts else []
        variables = {
            **self._variables,
            "documents": None,
            **conversation.template_kwargs,
            "messages": messages,
            "tools": [_tool(tool, notation) for tool in conversation.tools] or None,
            "add_generation_prompt": conversation.add_generation_prompt and not continues,
        }
        template = self._choose(conversation)
        if processor:
            given = ["messages", "tools", *conversation.template_kwargs]
            text = _run_with_images(template, variables, given, processor.placeholder, marks)
        else:
            text = _run(template, variables)
        return _cut(text) if continues else text

    def _choose(self, conversation: Conversation) -> Template:
        template = self._templates.get("tool_use") if conversation.tools else None
        if template := template or self._templates.get("default"):
            return template
        raise ApiError(
            "This model has no chat template. Use /v1/completions, or start the server with "
            "--chat-template.",
            param="messages",
        )


def _message(message: Message, notation: Notation) -> dict[str, Any]:
    # Templates silently drop a role that they do not know.
    as_system = message.role == "developer" and not notation.developer
    role = "system" if as_system else message.role
    fields: dict[str, Any] = {"role": role, "content": message.content}
    if message.reasoning is not None:
        fields["reasoning_content"] = fields["thinking"] = message.reasoning
    if message.calls:
        fields["tool_calls"] = [_call(call, notation) for call in message.calls]
        if notation.null_content:
            fields["content"] = None
    if message.call_id is not None:
        fields["tool_call_id"] = message.call_id
    if message.name is not None:
        fields["name"] = message.name
    return fields


def _divide(
    messages: list[dict[str, Any]], notation: Notation, processor: Processor | None
) -> list[str]:
    """Make parts of each content that needs them. Returns the marks of the images among those.

    Where a template would drop or refuse an image's part, the image stays in the text.
    """
    marks: list[str] = []
    for message in messages:
        if (content := message["content"]) is None:
            continue
        first, images = split_at_marks(content)
        if images and message["role"] in notation.image_roles:
            parts = [{"type": "text", "text": first}]
            for mark, text in images:
                parts += {"type": "image"}, {"type": "text", "text": text}
                marks.append(mark)
            message["content"] = [part for part in parts if part.get("text") != ""]
        else:
            before, after = processor.around if processor else ("", "")
            text = first + "".join(before + mark + after + text for mark, text in images)
            message["content"] = [{"type": "text", "text": text}] if notation.only_parts else text
    return marks


def _run_with_images(
    template: Template,
    variables: dict[str, Any],
    given: list[str],
    placeholder: str,
    marks: list[str],
) -> str:
    """With those in the `given` variables hidden, each placeholder is the template's own."""

    def hide(value: Any) -> Any:
        if isinstance(value, str):
            return value.replace(placeholder, HIDDEN)
        if isinstance(value, list):
            return [hide(item) for item in value]
        if isinstance(value, dict):
            return {hide(key): hide(item) for key, item in value.items()}
        return value

    try:
        hidden = variables | {name: hide(variables[name]) for name in given}
    except RecursionError:
        raise ApiError("A past call's arguments are nested too deeply.", param="messages") from None
    first, *rest = _run(template, hidden).split(placeholder)
    if len(rest) != len(marks):
        raise ApiError(
            f"The model's chat template wrote {placeholder} {len(rest):,} times for "
            f"{len(marks):,} images.",
            param="messages",
        )
    text = first + "".join(mark + after for mark, after in zip(marks, rest, strict=True))
    return text.replace(HIDDEN, placeholder)


def _call(call: PastCall, notation: Notation) -> dict[str, Any]:
    arguments: Any = call.arguments.strip() or "{}"
    if not notation.argument_text:
        # A cut-off call stays the text that it was, so that the conversation can go on.
        with suppress(msgspec.MsgspecError, RecursionError):
            arguments = msgspec.json.decode(arguments)
    if notation.argument_object and not isinstance(arguments, dict):
        arguments = {}
        with suppress(msgspec.MsgspecError, RecursionError):
            arguments = msgspec.json.decode(whole_object(call.arguments[:_MAX_MENDED]))
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _tool(tool: Tool, notation: Notation) -> dict[str, Any]:
    if notation.whole_tools:
        parameters = dict(tool.parameters or {"type": "object"})
        parameters.setdefault("properties", {})
        tool = replace(tool, description=tool.description or "", parameters=parameters)
    if notation.default_text and tool.parameters:
        tool = replace(tool, parameters=_with_defaults_as_text(tool.parameters))
    function: dict[str, Any] = {"name": tool.name}
    if tool.description is not None:
        function["description"] = tool.description
    if tool.parameters is not None:
        function["parameters"] = tool.parameters
    return {"type": "function", "function": function}


def _with_defaults_as_text(parameters: dict[str, Any]) -> dict[str, Any]:
    def written(schema: Any) -> Any:
        match schema:
            case {"default": str()}:
                return schema
            case {"default": value, "enum": _} | {"default": value, "oneOf": _}:
                return schema | {"default": json.dumps(value, ensure_ascii=False)}
        return schema

    if not isinstance(properties := parameters.get("properties"), dict):
        return parameters
    return parameters | {"properties": {name: written(each) for name, each in properties.items()}}


def _run(template: Template, variables: dict[str, Any]) -> str:
    try:
        # `Template.render` would copy the variables twice more, through a slow ChainMap.
        context = Context(template.environment, variables, template.name, template.blocks)
        return "".join(template.root_render_func(context))
    except Exception as error:  # a template is a program, and may fail in any way
        raise ApiError(
            f"The model's chat template refused these messages: {without_marks(str(error))[:500]}",
            param="messages",
        ) from None


def _cut(text: str) -> str:
    head, found, tail = text.rpartition(_CUT_HERE)
    if not found:
        raise ApiError(
            "The chat template does not render the final message, so it cannot be continued.",
            param="continue_final_message",
        )
    # A template that trimmed the space after the mark would have trimmed the message's own.
    return head if tail.startswith(" ") else head.rstrip()
