"""One choice of a request: it hears a worker's tokens and turns them into events."""

import logging
import math
from collections.abc import Callable
from typing import Literal, Protocol

from trunkline.gateway.errors import ApiError
from trunkline.gateway.events import Content, Ended, Event, Logprobs, Text, TokenLogprob, Usage
from trunkline.gateway.output.detokenizer import CONTEXT_TOKENS, detokenizer
from trunkline.gateway.output.stops import Stops, StopStrings
from trunkline.gateway.output.token_decoder import TokenDecoder
from trunkline.gateway.pool.request_state import RequestState
from trunkline.gateway.prompt.builder import Prompt
from trunkline.gateway.request import Options
from trunkline.protocol.sampling import LOGPROB_FLOOR, Logprob
from trunkline.protocol.wire import Finish

logger = logging.getLogger(__name__)
_Reason = Literal["stop", "length", "abort"]


class Sink(Protocol):
    """Where the choices of a request report."""

    events: list[Event]
    deferred: list[Callable[[], None]]  # too long for the loop; they complete some of `events`
    usage: Usage
    stop_strings: StopStrings | None
    route_shape: tuple[int, int] | None

    def choice_accepted(self) -> None: ...

    def prompt_scored(self) -> None: ...

    def choice_ended(self, ended: Ended) -> None: ...

    def fail(self, error: ApiError) -> None: ...

    def flush(self) -> None: ...


class Choice:
    """The pool's listener for one job."""

    def __init__(
        self,
        index: int,
        prompt: Prompt,
        options: Options,
        stop_ids: tuple[int, ...],
        decoder: TokenDecoder,
        sink: Sink,
        first: "Choice | None" = None,
    ) -> None:
        self.index = index
        self.first = first  # of its prompt's choices, unless it is that one itself
        self.prompt = prompt
        self.ids: list[int] = []  # generated so far, up to and including the stop
        self.state: RequestState | None = None
        self.admitted_at: float | None = None  # these two are its state's, once that is dropped
        self.preemptions = 0
        self._cached_tokens = 0  # and these two
        self._routes = bytearray()
        self._prompt_unread = first is None and options.reads_prompt
        self.flush = sink.flush
        self._options = options
        self._decoder = decoder
        self._sink = sink
        self.ended = False
        plan = prompt.plan
        self._hidden = decoder.special if options.skip_special_tokens else frozenset()
        self._kept = plan.keep_special
        # After a constrained answer, a stop token's text would break the answer's shape.
        self._unsaid_stops = () if options.include_stop and plan.constraint is None else stop_ids
        context = prompt.ids()[-CONTEXT_TOKENS:].tolist() if prompt.continues else []
        self._detokenizer = detokenizer(decoder, context)
        self._parser = plan.parser(index)
        strings = sink.stop_strings if plan.stops_apply else None
        self._stops = Stops(strings, include=options.include_stop) if strings else None

    @property
    def cached_tokens(self) -> int:
        return self.state.cached_tokens if self.state else self._cached_tokens

    def routed_experts(self) -> bytes:
        """Packed int16 [tokens, layers, top_k], up to the token before the answer's last."""
        width = 2 * math.prod(self._sink.route_shape or ())
        shared = len(self.prompt) - min(self._options.routes_from or 0, len(self.prompt))
        routes = self._own_routes(width * (shared + len(self.ids) - 1))
        if self.first:  # whose own begin at the prompt's end
            routes = self.first._own_routes(width * shared) + routes
        return routes[: max(width * (shared + len(self.ids) - 1), 0)]

    def _own_routes(self, most: int) -> bytes:
        return bytes((self.state.routes if self.state else self._routes)[: max(most, 0)])

    def accepted(self) -> None:
        self._sink.choice_accepted()

    def prompt_logprobs(self, logprobs: list[Logprob]) -> None:
        """Only a prompt's first choice scores it, for all of them."""
        tokens: list[TokenLogprob] = []

        def fill() -> None:
            first, *rest = self.prompt.ids()
            tokens.append(TokenLogprob(first, self._decoder.data(first), None))
            tokens.extend(map(self._describe, rest, logprobs))

        for index in range(self.index, self.index + self._options.n):
            self._sink.events.append(Logprobs(index, tokens, of_prompt=True))
        self._sink.deferred.append(fill)
        self._prompt_read()

    def token(self, id_: int, logprob: Logprob | None) -> None:
        if self._prompt_unread:
            self._prompt_read()
        if self.ended or self._options.max_tokens == 0:
            return
        sink = self._sink
        self.ids.append(id_)
        sink.usage.completion_tokens += 1
        if logprob is not None:
            sink.events.append(Logprobs(self.index, [self._describe(id_, logprob)]))
        silent = id_ in self._unsaid_stops or (id_ in self._hidden and id_ not in self._kept)
        text = "" if silent else self._detokenizer.step(id_)
        if self._parser is None and self._stops is None:
            self._say(text)
            return
        try:
            self._interpret(text)
        except Exception:
            self._break()

    def finished(self, reason: Finish, _cached_tokens: int) -> None:
        if reason is Finish.STOP and self.ids:
            self.end("stop", self.ids[-1])
        else:
            self.end("abort" if reason is Finish.ABORT else "length")

    def failed(self, error: ApiError) -> None:
        self._sink.fail(error)

    def end(self, reason: _Reason, stop_id: int | None = None) -> None:
        """Give out whatever was held back, then the last event."""
        if self.ended:
            return
        parser, stops = self._parser, self._stops
        try:
            rest = self._detokenizer.finish()
            if parser is None:
                self._emit([Text(self.index, rest)] if rest else [])
            else:
                self._emit(parser.feed(rest) + parser.finish(cut_off=reason != "stop"))
        except Exception:
            self._break()
        if self.ended:
            return
        if stops is not None:
            self._say(stops.release())
        self._conclude(reason, stop_id)

    def drop(self) -> None:
        """Take the job back from the worker, if it still runs, and say nothing more."""
        self.ended = True
        if self._parser is not None:
            self._parser.close()
        state, self.state = self.state, None
        if state is not None:
            state.abort()
            self.admitted_at, self.preemptions = state.admitted_at, state.preemptions
            self._cached_tokens, self._routes = state.cached_tokens, state.routes
            if self.index % self._options.n == 0:  # a prompt counts once, whatever `n` is
                self._sink.usage.cached_tokens += state.cached_tokens

    def _prompt_read(self) -> None:
        self._prompt_unread = False
        self._sink.prompt_scored()

    def _interpret(self, text: str) -> None:
        parser = self._parser
        if parser is None:
            self._emit([Text(self.index, text)])
            return
        was_thinking = parser.thinking
        content = parser.feed(text) if text else []
        self._sink.usage.reasoning_tokens += was_thinking or parser.thinking
        self._emit(content)

    def _emit(self, content: list[Content]) -> None:
        stops = self._stops
        for event in content:
            if not isinstance(event, Text):
                if stops is not None:
                    self._say(stops.release())
                self._sink.events.append(event)
            elif stops is None or len(self.ids) < self._options.min_tokens:
                self._say(event.text)
            else:
                self._say(stops.feed(event.text))
                if stops.matched is not None:
                    self._conclude("stop", stops.matched)
                    return

    def _conclude(self, reason: _Reason, matched: str | int | None) -> None:
        known = self.state.versions if self.state else ()
        versions = tuple([span for span in known if span[0] < max(len(self.ids), 1)])
        self.drop()
        parser = self._parser if reason == "stop" else None
        if parser is not None and parser.violation:
            self._sink.fail(ApiError(parser.violation, status=422, code="schema_violation"))
        elif parser is not None and parser.calls:
            self._sink.choice_ended(Ended(self.index, "tool_calls", None, versions))
        else:
            self._sink.choice_ended(Ended(self.index, reason, matched, versions))

    def _say(self, text: str) -> None:
        """Text that piles up behind a slow client or a busy loop becomes one event."""
        events = self._sink.events
        if events and type(last := events[-1]) is Text and last.choice == self.index:
            last.text += text
        elif text or self._decoder.empty:  # without text, its ids must still be streamed
            events.append(Text(self.index, text))

    def _describe(self, id_: int, logprob: Logprob) -> TokenLogprob:
        data = self._decoder.data
        others = zip(logprob.top_ids, logprob.top_values, strict=True)
        top = [TokenLogprob(other, data(other), _floor(value)) for other, value in others]
        token = TokenLogprob(id_, data(id_), _floor(logprob.value), top, rank=logprob.rank)
        if logprob.scored:
            named = zip(memoryview(self._options.scored_ids).cast("i"), logprob.scored, strict=True)
            token.scored = [TokenLogprob(one, data(one), _floor(value)) for one, value in named]
        return token

    def _break(self) -> None:
        """A fault in a parser costs its own request, not the others in the worker's message."""
        logger.exception("Could not interpret an answer")
        self._sink.fail(ApiError("The server could not interpret the answer.", status=500))


def _floor(value: float) -> float:
    return value if value > LOGPROB_FLOOR else LOGPROB_FLOOR  # also for NaN, which JSON lacks
