"""Learns where a chat template's prompts part from each other, by rendering short histories."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Container, Iterator

from msgspec import Struct
from msgspec.structs import replace

from trunkline.gateway.prompt.probes import ID_LENGTH
from trunkline.gateway.prompt.tokens import ID_BYTES
from trunkline.gateway.request import Conversation, Message, PastCall

# A text's first character may merge with the template's last into another token.
_TEXTS = ("Probe", "1", " probe", "\nprobe", "(probe")
QUESTION = Message("user", _TEXTS[0])
# Each differs, since a template may know the last question by its text.
_EARLIER, _NEXT = Message("user", "Earlier"), Message("user", "Next")
_ANSWER = Message("assistant", "Probe")

Tokenize = Callable[[Conversation], bytes]  # to packed ids; none if the template refuses it


class Branch(Struct, frozen=True):
    """A place in a probe, described so that it can be found in a prompt that ends alike."""

    rest: bytes  # the ids after it
    lead: bytes  # those before it, from the last added token on
    count: int  # of that token, from there to the end

    def find(self, tokens: bytes) -> int:
        """How many of `tokens` come before it, or 0."""
        if tokens.endswith(self.rest):
            return (len(tokens) - len(self.rest)) // ID_BYTES
        if not self.lead:
            return 0
        at, left = len(tokens), self.count
        while left:
            if (at := tokens.rfind(self.lead[:ID_BYTES], 0, at + ID_BYTES - 1)) < 0:
                return 0
            left -= not at % ID_BYTES
        return at // ID_BYTES + shared_tokens(tokens[at:], self.lead)

    def find_after(self, tokens: bytes, start: int) -> int:
        """Likewise, where it first occurs after `start` tokens."""
        at = tokens.find(self.lead, start * ID_BYTES)
        return (at + len(self.lead)) // ID_BYTES if at >= 0 else 0


class Branches(Struct, frozen=True):
    question_tokens: int  # at the end of a prompt that asks `QUESTION`, which others do not share
    later: tuple[Branch, ...]  # where later turns part
    # In a tool loop that a new question will rewrite: where the last question's prompt parted.
    before_loop: Branch | None = None


def shared_tokens(one: bytes, other: bytes) -> int:
    counts = range(1, len(other) // ID_BYTES + 1)
    return bisect_left(counts, True, key=lambda n: not one.startswith(other[: n * ID_BYTES]))


def learn_branches(
    tokenize: Tokenize, added: Container[int], shape: Conversation, first_turn: bool
) -> Branches:
    """`shape` has the leading system message, if any, and the last message, both short."""
    *opening, last = shape.messages
    plain = replace(shape, continue_final_message=False, add_generation_prompt=True)

    def ids(*messages: Message, like: Conversation = plain) -> bytes:
        return tokenize(replace(like, messages=(*opening, *messages)))

    asked = [ids(Message("user", text)) for text in _TEXTS]
    common = min(shared_tokens(asked[0], other) for other in asked)

    history = [QUESTION] if first_turn else [_EARLIER, _ANSWER, QUESTION]
    if last.role == "tool":
        history += _exchange("a", "Probe")
    elif last.role != "user":
        history.append(last)
    prompt = ids(*history, like=shape)
    said = shared_tokens(prompt, ids(*history[:-1], replace(history[-1], content="1"), like=shape))
    followed = (ids(*each) for each in _next_turns(history, shape))
    parts = {shared_tokens(prompt, other) for other in followed if other}
    early = min((part for part in parts if part <= said), default=0)
    late = min((part for part in parts if part > said), default=len(prompt) // ID_BYTES)
    before_loop = None
    if early and last.role == "tool":  # no probe can stand for a loop of any length
        early, asking = 0, replace(plain, messages=(*opening, QUESTION))
        before_loop = next(reversed(learn_branches(tokenize, added, asking, False).later), None)
    later = tuple(_branch(prompt, place, added) for place in (early, late) if place > 0)
    return Branches(len(asked[0]) // ID_BYTES - common, later, before_loop)


def _next_turns(history: list[Message], shape: Conversation) -> Iterator[list[Message]]:
    if shape.continue_final_message:
        yield [*history[:-1], replace(history[-1], content="Probe on"), _NEXT]
        return
    for text in _TEXTS:
        yield [*history, Message("assistant", text), _NEXT]
    yield [*history, replace(_ANSWER, reasoning="Probe"), _NEXT]
    for reasoning in (None, "Probe") if shape.tools else ():
        yield [*history, *_exchange("b", reasoning)]


def _exchange(letter: str, reasoning: str | None) -> list[Message]:
    call = PastCall(letter * ID_LENGTH, "probe_tool", '{"key": "probe"}')
    return [Message("assistant", "", reasoning, (call,)), Message("tool", "Probe", call_id=call.id)]


def _branch(prompt: bytes, place: int, added: Container[int]) -> Branch:
    ids = array("i", prompt)
    end = min(place, len(ids) - 1)  # no boundary follows a prompt's last token
    start = next((k for k in reversed(range(end)) if ids[k] in added), end)
    return Branch(ids[place:].tobytes(), ids[start:end].tobytes(), ids[start:].count(ids[start]))
