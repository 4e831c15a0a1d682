"""Folds a stream of events into whole answers, for a reply that is not streamed."""

from msgspec import Struct

from gateway.events import CallArguments, CallOpened, Ended, Logprobs, Text, Thought, TokenLogprob
from gateway.generation import Generation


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


async def fold(generation: Generation) -> list[Answer]:
    """Wait for a generation's end and close it. Gives one answer for each choice, in order."""
    with generation:
        events = await generation.rest()
    endings = sorted((e for e in events if isinstance(e, Ended)), key=lambda e: e.choice)
    answers = [Answer(ended) for ended in endings]
    for event in events:
        answer = answers[event.choice]
        match event:
            case Text():
                answer.text += event.text
            case Thought():
                answer.thought += event.text
            case CallOpened():
                answer.calls.append(Call(event.id, event.name))
            case CallArguments():
                answer.calls[event.index].arguments += event.text
            case Logprobs():
                (answer.prompt_logprobs if event.of_prompt else answer.logprobs).extend(
                    event.tokens
                )
    return answers
