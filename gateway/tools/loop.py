"""Lets the model and the servers' tools take turns, as one generation."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from itertools import count

from msgspec.structs import replace

from trunkline.gateway.core import Core
from trunkline.gateway.errors import ApiError
from trunkline.gateway.events import (
    CallArguments,
    CallOpened,
    CallReturned,
    CallSent,
    Ended,
    Event,
    ServerCallOpened,
    Text,
    Thought,
)
from trunkline.gateway.generation import Generation
from trunkline.gateway.request import Conversation, Message, PastCall, Request, ToolChoice
from trunkline.gateway.tools.journal import Journal
from trunkline.gateway.tools.servers import ToolServers
from trunkline.gateway.tools.toolbox import Toolbox, result_text
from trunkline.protocol.stored import Turn

_INTERRUPTED = "The server restarted during this call, which may or may not have taken effect."

log = logging.getLogger(__name__)


class ToolLoop:
    """Stands in for the core, for a request of one conversation that may name tool servers."""

    def __init__(self, core: Core, servers: ToolServers) -> None:
        self._core = core
        self._servers = servers

    async def start(self, request: Request, journal: Journal | None = None) -> Generation:
        """By its return, the events of all that `journal` already held are there to be taken."""
        conversation = _conversation(request)
        if not conversation.servers and journal is None:
            return await self._core.start(request)
        whole = await self._core.open(request)
        whole.driver = asyncio.create_task(self._drive(whole, conversation, journal))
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

    async def _drive(
        self, whole: Generation, conversation: Conversation, journal: Journal | None
    ) -> None:
        try:
            with Toolbox(self._servers) as toolbox:
                whole.choice_ended(await self._take_turns(whole, toolbox, conversation, journal))
        except ApiError as error:
            whole.fail(error)
        except Exception:
            log.exception("Request %s failed", whole.request.caller.request_id)
            whole.fail(ApiError("The server failed; see its log.", status=500))

    async def _take_turns(
        self, whole: Generation, toolbox: Toolbox, asked: Conversation, journal: Journal | None
    ) -> Ended:
        request, most_tokens = whole.request, whole.request.options.max_tokens
        limit = self._servers.settings.max_tool_calls
        calls_left = min(request.max_tool_calls or limit, limit)
        conversation = await toolbox.equip(asked) if asked.servers else asked
        options, caught_up = request.options, max(len(journal.turns) - 1, 0) if journal else 0
        whole.events += toolbox.listings

        # A call that was required has been made by the second turn, or no turn could be the last.
        allowed = conversation.tool_choice.allowed if asked.tool_choice.lasting else None
        for index in count():
            turn = journal.turn(index) if journal else Turn()
            weights = turn.weights, turn.fingerprint
            begun = replace(request, answered=tuple(turn.tokens), weights=weights)
            try:
                generation = await self._core.start(
                    replace(begun, prompts=(conversation,), options=options)
                )
            except ApiError as error:
                if index and error.code == "context_length_exceeded":
                    break
                raise
            if index == caught_up:
                whole.choice_accepted()
            note = partial(journal.note, turn, generation.choices[0]) if journal else None
            said, ended = await _relay(generation, whole, toolbox, note)
            if ended.reason != "tool_calls" or said.calls[0].name not in toolbox.hosted:
                return ended
            [call] = said.calls
            _tell(whole, CallSent(0))
            if turn.output is not None:
                result = CallReturned(0, turn.output, turn.failed)
            elif turn.sent:
                result = CallReturned(0, _INTERRUPTED, failed=True)
            else:
                if journal:
                    await journal.sending(turn)
                result = await toolbox.call(toolbox.hosted[call.name], call.arguments)
            turn.output, turn.failed = result.text, result.failed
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
                break
            options = replace(request.options, max_tokens=room, min_tokens=0, fit_context=True)
        return Ended(0, "length")


async def _relay(
    turn: Generation,
    whole: Generation,
    toolbox: Toolbox,
    note: Callable[[list[Event]], None] | None,
) -> tuple[Message, Ended]:
    """Pass on a turn's events but the last. Returns what the model said, and that event."""
    text, thought, arguments = [], [], []
    opened, ended = None, Ended(0, "abort")
    try:
        async for events in turn:
            if note:
                note(events)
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
