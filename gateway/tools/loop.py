"""Lets the model and the servers' tools take turns, as one generation."""

import asyncio
import logging

from msgspec.structs import replace

from gateway.core import Core
from gateway.errors import ApiError
from gateway.events import (
    CallArguments,
    CallOpened,
    CallSent,
    Ended,
    Event,
    ServerCallOpened,
    Text,
    Thought,
)
from gateway.generation import Generation
from gateway.request import Conversation, Message, PastCall, Request, ToolChoice
from gateway.tools.servers import ToolServers
from gateway.tools.toolbox import Toolbox, result_text

log = logging.getLogger(__name__)


class ToolLoop:
    """Stands in for the core, for a request of one conversation that may name tool servers."""

    def __init__(self, core: Core, servers: ToolServers) -> None:
        self._core = core
        self._servers = servers

    async def start(self, request: Request) -> Generation:
        conversation = _conversation(request)
        if not conversation.servers:
            return await self._core.start(request)
        whole = await self._core.open(request)
        whole.driver = asyncio.create_task(self._drive(whole, conversation))
        try:
            await whole.acceptance()
        except BaseException:
            whole.close()
            raise
        return whole

    async def count_tokens(self, request: Request) -> int:
        with Toolbox(self._servers) as toolbox:
            conversation = await toolbox.equip(_conversation(request))
        return await self._core.count_tokens(replace(request, prompts=(conversation,)))

    async def _drive(self, whole: Generation, conversation: Conversation) -> None:
        try:
            with Toolbox(self._servers) as toolbox:
                whole.choice_ended(await self._take_turns(whole, toolbox, conversation))
        except ApiError as error:
            whole.fail(error)
        except Exception:
            log.exception("Request %s failed", whole.request.caller.request_id)
            whole.fail(ApiError("The server failed; see its log.", status=500))

    async def _take_turns(self, whole: Generation, toolbox: Toolbox, asked: Conversation) -> Ended:
        request, most_tokens = whole.request, whole.request.options.max_tokens
        limit = self._servers.settings.max_tool_calls
        calls_left = min(request.max_tool_calls or limit, limit)
        conversation = await toolbox.equip(asked)
        generation = await self._core.start(replace(request, prompts=(conversation,)))
        whole.events += toolbox.listings
        whole.choice_accepted()

        # A call that was required has been made by the second turn, or no turn could be the last.
        allowed = conversation.tool_choice.allowed if asked.tool_choice.lasting else None
        while True:
            said, ended = await _relay(generation, whole, toolbox)
            if ended.reason != "tool_calls" or said.calls[0].name not in toolbox.hosted:
                return ended
            [call] = said.calls
            _tell(whole, CallSent(0))
            result = await toolbox.call(toolbox.hosted[call.name], call.arguments)
            _tell(whole, result)

            if not (calls_left := calls_left - 1):
                names = allowed or [tool.name for tool in conversation.tools]
                allowed = tuple(name for name in names if name not in toolbox.hosted)
            text = result_text(result.text, failed=result.failed)
            answer = Message("tool", text, call_id=call.id, name=call.name)
            conversation = replace(
                conversation,
                messages=(*conversation.messages, said, answer),
                tool_choice=ToolChoice("auto", allowed, parallel=False),
            )
            room = most_tokens and most_tokens - whole.usage.completion_tokens
            if room == 0:
                return Ended(0, "length")
            options = replace(request.options, max_tokens=room, min_tokens=0, fit_context=True)
            try:
                following = replace(request, prompts=(conversation,), options=options)
                generation = await self._core.start(following)
            except ApiError as error:
                if error.code == "context_length_exceeded":
                    return Ended(0, "length")
                raise


async def _relay(turn: Generation, whole: Generation, toolbox: Toolbox) -> tuple[Message, Ended]:
    """Pass on a turn's events but the last. Returns what the model said, and that event."""
    text, thought, arguments = [], [], []
    opened, ended = None, Ended(0, "abort")
    try:
        async for events in turn:
            for event in events:
                match event:
                    case Text():
                        text.append(event.text)
                    case Thought():
                        thought.append(event.text)
                    case CallArguments():
                        arguments.append(event.text)
                    case CallOpened():
                        opened = event
                        if tool := toolbox.hosted.get(event.name):
                            server = tool.server
                            event = ServerCallOpened(0, server.kind, server.label, tool.name)
                    case Ended():
                        ended = event
                        continue
                _tell(whole, event)
    finally:
        turn.close()
        whole.usage.prompt_tokens += turn.usage.prompt_tokens
        whole.usage.cached_tokens += turn.usage.cached_tokens
        whole.usage.completion_tokens += turn.usage.completion_tokens
        whole.usage.reasoning_tokens += turn.usage.reasoning_tokens
    calls = (PastCall(opened.id, opened.name, "".join(arguments)),) if opened else ()
    return Message("assistant", "".join(text), "".join(thought) or None, calls), ended


def _tell(whole: Generation, event: Event) -> None:
    whole.events.append(event)
    whole.flush()


def _conversation(request: Request) -> Conversation:
    [conversation] = request.prompts
    assert isinstance(conversation, Conversation)
    return conversation
