"""Plans answers as a gateway does, and writes them at random under a worker's real masks."""

import json
import time
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from trunkline.gateway.events import CallArguments, CallOpened, Text, Thought
from trunkline.gateway.output.token_decoder import TokenDecoder
from trunkline.gateway.request import (
    Caller,
    Conversation,
    Format,
    Message,
    Reasoning,
    Request,
    ToolChoice,
)
from trunkline.gateway.structure.structure import Structure
from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Job
from trunkline.shared.settings.structure import StructureSettings
from trunkline.workers.grammar.grammars import Grammars

ROWS = 32
# Minutes of compiling: the mask of each of its positions must follow all the others.
SLOW_EBNF = "root ::= " + "a " * 20_000 + '\na ::= "" | [^x] | a a'
EOS, PAD = "<|end|>", "<|pad|>"
SPECIAL = [EOS, PAD, "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "[THINK]", "[/THINK]"]
MARKUP = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<｜tool▁calls▁begin｜>"]
# Tokens that cross the borders between a grammar's rules, as a real vocabulary's do.
PIECES = [
    *(" fal", " tr", " nu", " N", ' "', '\n"', '",\n', " -", " ["),
    *(
        '{"',
        '":',
        '": "',
        '",',
        '", "',
        '"}',
        '"]',
        "}}",
        "},",
        "],",
        "[]",
        "{}",
        '""',
        '\\"',
        "\\n",
    ),
    *(
        "\n\n",
        "\n  ",
        "  ",
        " {",
        "12",
        "007",
        ".5",
        "e-",
        "true",
        "null",
        "True",
        "abc",
        "é",
        "😀",
    ),
    *("</", "\n</parameter>\n", "</parameter>", "<parameter=", "think>", '")', ")]", "日本", "\\u"),
]


def small_tokenizer():
    """Bytes and a few longer tokens, for which a grammar compiles in milliseconds."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens = sorted(splitter.alphabet()) + [splitter.pre_tokenize_str(p)[0][0] for p in PIECES]
    tokenizer = Tokenizer(models.BPE({token: k for k, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(text) for text in MARKUP])
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def plan(structure, asked=None, *, tools=(), reasoning=None, tail="", kwargs=None, **choice):
    messages = (Message("user", "Hello"),)
    conversation = Conversation(messages, tuple(tools), ToolChoice(**choice), kwargs or {})
    reasoning = reasoning or Reasoning()
    request = Request((conversation,), Caller("test"), format=asked, reasoning=reasoning)
    return structure.plan(request, conversation, tail)


def constraint_for(kind, value):
    """What a gateway sends for such a format."""
    structure = Structure(StructureSettings(), None, small_tokenizer())
    return plan(structure, Format(kind, value)).constraint


def spell(notation, value):
    """An object, as an answer or as the arguments of a call of `f`."""
    dumps = partial(json.dumps, ensure_ascii=False)
    if notation == "format":
        return dumps(value)
    if notation == "hermes":
        return f'<tool_call>\n{{"name": "f", "arguments": {dumps(value)}}}\n</tool_call>'
    if notation == "pythonic":
        return f"[f({', '.join(f'{key}={dumps(item)}' for key, item in value.items())})]"
    bare = ((key, item if isinstance(item, str) else dumps(item)) for key, item in value.items())
    body = "".join(f"<parameter={key}>\n{item}\n</parameter>\n" for key, item in bare)
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


@dataclass
class Parsed:
    text: str = ""
    thought: str = ""
    calls: list = field(default_factory=list)  # [name, arguments]
    complete: int = 0
    violation: str | None = None


def parse(answer_plan, pieces, *, cut_off=False):
    parser, parsed = answer_plan.parser(0), Parsed()
    if parser is None:
        return Parsed("".join(pieces))
    for event in [e for piece in pieces for e in parser.feed(piece)] + parser.finish(cut_off):
        match event:
            case Text():
                parsed.text += event.text
            case Thought():
                parsed.thought += event.text
            case CallOpened():
                assert event.index == len(parsed.calls)
                parsed.calls.append([event.name, ""])
            case CallArguments():
                assert event.index == len(parsed.calls) - 1
                parsed.calls[-1][1] += event.text
    parsed.complete, parsed.violation = parser.calls, parser.violation
    return parsed


class Writer:
    """A random model in front of a real `Grammars`."""

    def __init__(self, folder, eos=EOS, **settings):
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.size = self.tokenizer.get_vocab_size() + 3  # models pad their vocabularies
        self.grammars = Grammars(str(folder), self.size, StructureSettings(**settings), ROWS, 2)
        self.eos = self.tokenizer.token_to_id(eos)
        self._vocabulary = TokenDecoder(self.tokenizer)
        self._bytes = {self._vocabulary.data(k): k for k in range(self.size)}
        self._weights = np.ones(self.size)
        for data, id_ in self._bytes.items():  # lean towards whatever ends a value
            self._weights[id_] = 6 if len(data) > 1 or data in b'"]}),\\' else 1
        self._weights[self.eos] = 8

    def structure(self, template=None, **settings):
        return Structure(StructureSettings(**settings), template, self.tokenizer)

    def job(self, constraint, generated=(), stop_ids=None):
        sampling = Sampling(10_000, 0, stop_token_ids=stop_ids or (self.eos,))
        return Job(np.array([0, *generated], np.int32).tobytes(), 1, sampling, constraint)

    def settle(self, count):
        """The next `count` results of `poll`, by key."""
        results = {}
        while len(results) < count:
            time.sleep(0.001)
            results.update(self.grammars.poll())
        return results

    def start(self, jobs):
        """Job k gets key k and row k."""
        for key, job in enumerate(jobs):
            self.grammars.drop(key)
            self.grammars.request(key, job)
        for key, error in self.settle(len(jobs)).items():
            assert error is None, error
            answered = len(jobs[key].tokens) // 4 - jobs[key].prompt_length
            self.grammars.bind(key, key, answered)

    def allowed(self, rows):
        masks = np.full((len(rows), -(-self.size // 32)), 0x55555555, np.int32)
        self.grammars.fill(np.array(rows), masks)
        return np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")[:, : self.size]

    def tokens(self, text):
        """Byte by byte, so that any text can be tried against a grammar."""
        return [self._bytes[bytes([byte])] for byte in text.encode()]

    def admits(self, answer_plan, text):
        self.start([self.job(answer_plan.constraint)])
        for token in [*self.tokens(text), self.eos]:
            if not self.allowed([0])[0, token]:
                return False
            self.grammars.advance(np.array([0]), np.array([token]))
        return True

    def write(self, answer_plan, count=12, seed=0, steps=400):
        """The texts of those of `count` answers that reach their end."""
        self.start([self.job(answer_plan.constraint)] * count)
        generator = np.random.default_rng(seed)
        written, running, ended = [[] for _ in range(count)], np.arange(count), []
        for _ in range(steps):
            weights = self.allowed(running) * self._weights
            for row in running[~weights.any(axis=1)].tolist():
                raise AssertionError(f"{self.grammars.failure(row)} {self.text(written[row])!r}")
            tokens = (weights / generator.exponential(size=weights.shape)).argmax(axis=1)
            for row, token in zip(running, tokens.tolist(), strict=True):
                assert token in (self.eos, *answer_plan.keep_special) or (
                    token not in self._vocabulary.special
                )
                if token == self.eos:
                    ended.append(self.text(written[row]))
                written[row].append(token)
            running, tokens = running[tokens != self.eos], tokens[tokens != self.eos]
            if not len(running):
                break
            self.grammars.advance(running, tokens)
        return ended

    def text(self, tokens):
        return b"".join(map(self._vocabulary.data, tokens)).decode(errors="replace")
