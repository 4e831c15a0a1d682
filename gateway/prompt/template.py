"""Renders a conversation with the model's chat template, as transformers would."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from jinja2 import Template, TemplateSyntaxError
from jinja2.runtime import Context

from gateway.errors import ApiError
from gateway.prompt.arguments import whole_object
from gateway.prompt.sandbox import Sandbox
from gateway.request import Conversation, Message, PastCall, Tool
from shared.child import StartupError

_CUT_HERE = "TRUNKLINE0FINAL0MESSAGE0ENDS"
_MAX_MENDED = 65536  # characters of a cut-off call; mending takes Python for each value
_OWN_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt"})
# Such a template writes a call's arguments with `+`, so it needs them as JSON text.
_JOINS_ARGUMENTS = re.compile(
    r"""\+\s*\w+(\.function|\[.function.\])(\.arguments|\[.arguments.\])\s*\+"""
)
# Such a template writes them one by one, so it needs an object.
_LISTS_ARGUMENTS = re.compile(r"""arguments(['"]\])?\s*[|.]\s*(items|dictsort)\b""")
# Such a template writes the calls only of a message whose content is null.
_CALLS_NEED_NULL = re.compile(r"""assistant['"] and message\[.content.\] is none\s*-?%}""")


class ChatTemplate:
    def __init__(self, sources: dict[str, str], named_tokens: dict[str, str]) -> None:
        sandbox = Sandbox()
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
        self._knows_developer = bool(re.search("['\"]developer['\"]", self.source or ""))
        self._wants_argument_text = bool(_JOINS_ARGUMENTS.search(self.source or ""))
        self._wants_argument_object = bool(_LISTS_ARGUMENTS.search(self.source or ""))
        self._calls_need_null = bool(_CALLS_NEED_NULL.search(self.source or ""))

    def render(self, conversation: Conversation) -> str:
        if own := _OWN_VARIABLES.intersection(conversation.template_kwargs):
            raise ApiError(
                f"`chat_template_kwargs` cannot set `{min(own)}`; it is a field of the request.",
                param="chat_template_kwargs",
            )
        messages = [self._message(message) for message in conversation.messages]
        if not messages:
            raise ApiError("`messages` must hold at least one message.", param="messages")
        continues = conversation.continue_final_message
        if continues:
            messages[-1]["content"] = f"{conversation.messages[-1].content}{_CUT_HERE} "
        variables = {
            **self._variables,
            "documents": None,
            **conversation.template_kwargs,
            "messages": messages,
            "tools": [_tool(tool) for tool in conversation.tools] or None,
            "add_generation_prompt": conversation.add_generation_prompt and not continues,
        }
        text = _run(self._choose(conversation), variables)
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

    def _message(self, message: Message) -> dict[str, Any]:
        # Templates silently drop a role that they do not know.
        as_system = message.role == "developer" and not self._knows_developer
        role = "system" if as_system else message.role
        fields: dict[str, Any] = {"role": role, "content": message.content}
        if message.reasoning is not None:
            fields["reasoning_content"] = fields["thinking"] = message.reasoning
        if message.calls:
            fields["tool_calls"] = [self._call(call) for call in message.calls]
            if self._calls_need_null:
                fields["content"] = None
        if message.call_id is not None:
            fields["tool_call_id"] = message.call_id
        if message.name is not None:
            fields["name"] = message.name
        return fields

    def _call(self, call: PastCall) -> dict[str, Any]:
        arguments: Any = call.arguments.strip() or "{}"
        if not self._wants_argument_text:
            # A cut-off call stays the text that it was, so that the conversation can go on.
            with suppress(msgspec.MsgspecError, RecursionError):
                arguments = msgspec.json.decode(arguments)
        if self._wants_argument_object and not isinstance(arguments, dict):
            arguments = {}
            with suppress(msgspec.MsgspecError, RecursionError):
                arguments = msgspec.json.decode(whole_object(call.arguments[:_MAX_MENDED]))
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}


def _tool(tool: Tool) -> dict[str, Any]:
    function: dict[str, Any] = {"name": tool.name}
    if tool.description is not None:
        function["description"] = tool.description
    if tool.parameters is not None:
        function["parameters"] = tool.parameters
    return {"type": "function", "function": function}


def _run(template: Template, variables: dict[str, Any]) -> str:
    try:
        # `Template.render` would copy the variables twice more, through a slow ChainMap.
        context = Context(template.environment, variables, template.name, template.blocks)
        return "".join(template.root_render_func(context))
    except Exception as error:  # a template is a program, and may fail in any way
        raise ApiError(
            f"The model's chat template refused these messages: {str(error)[:500]}",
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
