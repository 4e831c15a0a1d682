"""The tokens and tool results of a response so far, from which another gateway can replay it."""

import asyncio

from msgspec.structs import replace

from trunkline.gateway.events import Event, Logprobs
from trunkline.gateway.output.choice import Choice
from trunkline.protocol.stored import Turn


class Journal:
    """The tool loop writes it, and whoever runs the response stores it."""

    def __init__(self, turns: list[Turn]) -> None:
        self.turns = _copy(turns)
        self._calls_stored = 0
        self._stored = asyncio.Event()

    def turn(self, index: int) -> Turn:
        if index == len(self.turns):
            self.turns.append(Turn())
        return self.turns[index]

    def note(self, turn: Turn, choice: Choice, events: list[Event]) -> None:
        """Add the tokens behind `events`, which are all that the choice has given so far."""
        # A token whose text is still held back is sampled again, or its logprob would be lost.
        silent = next((k for k, e in enumerate(reversed(events)) if type(e) is not Logprobs), None)
        if silent is not None:
            turn.tokens += choice.ids[len(turn.tokens) : len(choice.ids) - silent]
        if choice.state is not None:
            turn.weights, turn.fingerprint = choice.state.weights, choice.state.fingerprint

    async def sending(self, turn: Turn) -> None:
        """Wait until the store knows of the turn's call, so that no gateway makes it again."""
        turn.sent = True
        while self._calls_stored < len(self.turns):
            self._stored.clear()
            await self._stored.wait()

    def snapshot(self) -> list[Turn]:
        return _copy(self.turns)

    def stored(self, snapshot: list[Turn]) -> None:
        self._calls_stored = sum(turn.sent for turn in snapshot)
        self._stored.set()


def _copy(turns: list[Turn]) -> list[Turn]:
    return [replace(turn, tokens=turn.tokens[:]) for turn in turns]
