"""Folds a stream of events into whole answers, for a reply that is not streamed."""

from collections.abc import Callable

from msgspec import Struct

from trunkline.gateway.events import (
    CallArguments,
    CallOpened,
    Ended,
    Event,
    Logprobs,
    Text,
    Thought,
    TokenLogprob,
)
from trunkline.gateway.generation import Generation


class Call(Struct):
    id: str
    name: str
    arguments: str = ""


class Answer(Struct):
    ended: Ended
    text: str = ""
    thought: str = ""
    calls: list[Call] = []
    logprobs: list[TokenLogprob] = []
    prompt_logprobs: list[TokenLogprob] = []


async def fold(
    generation: Generation, observe: Callable[[Event], None] | None = None
) -> list[Answer]:
    """Wait for a generation's end and close it. Gives one answer for each choice, in order."""
    count = len(generation.request.prompts) * generation.request.options.n
    answers = [Answer(Ended(index, "abort")) for index in range(count)]
    # Joined at the end, since each addition to a string would copy it.
    texts: list[list[str]] = [[] for _ in answers]
    thoughts: list[list[str]] = [[] for _ in answers]
    arguments: dict[tuple[int, int], list[str]] = {}
    with generation:
        async for events in generation.in_batches(whole=True):
            for event in events:
                if observe:
                    observe(event)
                answer = answers[event.choice]
                match event:
                    case Text():
                        texts[event.choice].append(event.text)
                    case Thought():
                        thoughts[event.choice].append(event.text)
                    case CallOpened():
                        answer.calls.append(Call(event.id, event.name))
                    case CallArguments():
                        arguments.setdefault((event.choice, event.index), []).append(event.text)
                    case Logprobs(of_prompt=True):
                        answer.prompt_logprobs = event.tokens
                    case Logprobs():
                        answer.logprobs += event.tokens
                    case Ended():
                        answer.ended = event
    for answer, text, thought in zip(answers, texts, thoughts, strict=True):
        answer.text, answer.thought = "".join(text), "".join(thought)
    for (choice, index), parts in arguments.items():
        answers[choice].calls[index].arguments = "".join(parts)
    return answers
