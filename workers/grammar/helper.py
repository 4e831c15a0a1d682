"""The process that tries clients' own grammars, and large ones, where they cannot harm the worker.

It loads the vocabulary once, and forks for each grammar. A child takes a socket from the worker,
reads a grammar from it, answers, and exits; the kernel ends it at its deadline.

The answer is only a verdict, and the worker compiles what has passed once more. xgrammar's
serialized form grows with the square of the rules: for 20 tools it takes 20 times as long to write
as they take to compile.
"""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import sys
import time
import warnings
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import numpy as np
import psutil
from llguidance import LLTokenizer
from setproctitle import setproctitle
from tokenizers import Tokenizer, decoders

from trunkline.workers.grammar import lark
from trunkline.workers.grammar.backend import CompileError
from trunkline.workers.grammar.native import (
    BYTE_FALLBACK,
    BYTE_LEVEL,
    load_xgrammar,
    new_compiler,
    new_matcher,
)
from trunkline.workers.grammar.sandbox import (
    LARK,
    PASSED,
    REFUSED,
    WANT_VOCABULARY,
    kill_children,
)
from trunkline.workers.grammar.vocabulary import GrammarVocabulary

_MEMORY_BYTES = 2 * 2**30  # for one grammar
_MAX_COMPILED_BYTES = 128 * 2**20
_PROBE_TOKENS = 24
_PROBE_SECONDS = 0.3
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*?: )?")


def main() -> None:
    descriptor, folder, vocab_size, threads, deadline = sys.argv[1:]
    setproctitle("trunkline::grammar")
    control = socket.socket(fileno=int(descriptor))
    for number in (signal.SIGINT, signal.SIGTERM):  # a draining worker still needs this process
        signal.signal(number, signal.SIG_IGN)
    sys.modules["torch"] = None  # type: ignore[assignment]  # or xgrammar's FFI would import it
    warnings.filterwarnings("ignore", ".*multi-threaded.*fork")  # idle pools that no child uses
    vocabulary, described = _read_vocabulary(Path(folder), int(vocab_size))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the children
    while True:
        kind, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not descriptors:  # the worker is gone
            kill_children(os.getpid())
            os._exit(0)
        with socket.socket(fileno=descriptors[0]) as channel:
            if kind == WANT_VOCABULARY:
                with contextlib.suppress(OSError):
                    channel.sendall(msgspec.msgpack.encode(described))
            elif os.fork() == 0:
                control.close()
                _serve(channel, kind, vocabulary, int(threads), float(deadline))


def _read_vocabulary(folder: Path, size: int) -> tuple[Any, GrammarVocabulary]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = [tokenizer.id_to_token(id_) or "" for id_ in range(size)]
    byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
    kind = BYTE_LEVEL if byte_level else BYTE_FALLBACK
    stop_ids: list[int] = []  # each request brings its own
    info = load_xgrammar().TokenizerInfo(tokens, kind, size, stop_ids, False)
    added, spelled = tokenizer.get_added_tokens_decoder(), list(map(bytes, info.decoded_vocab()))
    special = [id_ for id_, token in added.items() if token.special and id_ < size]
    unused = [id_ for id_, data in enumerate(spelled) if data in (b"\xff", b"")]
    return info, GrammarVocabulary(
        spelled,
        special,
        end=(unused or special[::-1] or [size - 1])[0],
        xgrammar=str(info.serialize_json()),
        surrogate_leads=[id_ for id_, data in enumerate(spelled) if data.endswith(b"\xed")],
        surrogate_rests=[id_ for id_, data in enumerate(spelled) if b"\xa0" <= data < b"\xc0"],
    )


def _serve(
    channel: socket.socket, kind: bytes, vocabulary: Any, threads: int, deadline: float
) -> NoReturn:
    try:
        signal.setitimer(signal.ITIMER_REAL, deadline)
        os.nice(5)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(ValueError):  # a lower limit is in force
            memory = psutil.Process().memory_info().vms + _MEMORY_BYTES
            resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        with channel.makefile("rb") as stream:
            source = stream.read().decode()
        try:
            if kind == LARK:
                lark.new_matcher(LLTokenizer("byte", slices=[]), source, lark.STACK_BYTES // 2)
            else:
                _try(source, vocabulary, threads)
            answer = PASSED
        except CompileError as error:
            answer = REFUSED + str(error).encode()
        except Exception as error:  # xgrammar raises many kinds
            reason = " ".join(_LOG_PREFIX.sub("", str(error)).split())[:400]
            message = f"The grammar does not compile: {reason or type(error).__name__}"
            answer = REFUSED + message.encode(errors="replace")
        signal.setitimer(signal.ITIMER_REAL, 0)
        channel.sendall(answer)
    finally:
        os._exit(0)


def _try(source: str, vocabulary: Any, threads: int) -> None:
    native = load_xgrammar()
    compiled = new_compiler(native, vocabulary, threads).compile_structural_tag(source)
    if compiled.memory_size_bytes() > _MAX_COMPILED_BYTES:
        raise ValueError("it is too large; use smaller counts")
    matcher = new_matcher(native, compiled, ())
    for text in _constants(json.loads(source))[:2]:  # past the reasoning, if there is any
        matcher.accept_string(text, False)
    _probe(matcher, vocabulary.vocab_size())


def _constants(node: Any) -> list[str]:
    if isinstance(node, dict) and node.get("type") == "const_string":
        return [node["value"]]
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [text for child in children for text in _constants(child)]


def _probe(matcher: Any, vocab_size: int) -> None:
    """Take a few random steps here, where a crash or a stall costs nobody else anything."""
    mask = np.empty((1, -(-vocab_size // 32)), np.int32)
    generator = np.random.default_rng(0)
    spent = 0.0
    for _ in range(_PROBE_TOKENS):
        started = time.process_time()
        matcher.fill_next_token_bitmask(mask, 0, False)
        spent += time.process_time() - started
        if spent > _PROBE_SECONDS:
            raise ValueError("its masks take too long; avoid counted repeats of whole rules")
        bits = np.unpackbits(mask.view(np.uint8), count=vocab_size, bitorder="little")
        if not len(allowed := np.flatnonzero(bits.view(np.bool_))):
            return
        matcher.accept_token(int(generator.choice(allowed)), False)


if __name__ == "__main__":
    main()
