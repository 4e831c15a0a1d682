"""`trunkline batch`: its flags, and a run from start to summary."""

import argparse
import asyncio
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from trunkline.batch.results import Results
from trunkline.batch.sender import Sender
from trunkline.bench.client import within_file_limit
from trunkline.bench.endpoint import Endpoint, Unusable
from trunkline.bench.numbers import count
from trunkline.flags.given import UsageError
from trunkline.flags.read import read_settings
from trunkline.flags.sources import read_words
from trunkline.flags.usage import offer_help
from trunkline.protocol.batches import Entry
from trunkline.server import Server, ServerError
from trunkline.shared.batch_lines import BadFile, LineReader, Outcome

_PER_WORKER = 1024  # twice what a GPU runs at once, so that its queue never empties
_SHARED = 256  # for a server that others may be using


def run(parser: argparse.ArgumentParser, words: list[str]) -> int:
    """The exit status: 1 if a line failed, and 2 if the run could not go on."""
    add = parser.add_argument
    add("-i", "--input-file", "--input_file", metavar="IN", help="Requests, one on each line.")
    add("-o", "--output-file", "--output_file", metavar="OUT", help="Results. A run resumes it.")
    add("--url", help="A running server, instead of MODEL. It takes --api-key alone.")
    usual = f"Default: {_PER_WORKER:,} for each worker, or {_SHARED} with --url."
    add("--concurrency", type=count, metavar="N", help=f"Requests under way at once. {usual}")
    offer_help(parser, "IN OUT [MODEL]", words)
    own, rest = parser.parse_known_args(words)
    files = [own.input_file, own.output_file]
    plain, flags = read_words(rest, takes=files.count(None))
    if len(plain) < files.count(None):
        raise UsageError("name two files before the flags: trunkline batch IN OUT MODEL")
    source, target = (Path(plain.pop(0) if name is None else name).expanduser() for name in files)
    if source.exists() and target.exists() and source.samefile(target):
        raise UsageError("IN and OUT are the same file")

    settings = read_settings(flags, os.environ).settings
    if own.url and (extra := [one.source for one in flags if one.flag != "--api-key"]):
        raise UsageError(f"{extra[0]} is for starting a server, and --url names a running one")
    if not own.url and (not settings.model.model_path or "://" in settings.model.model_path):
        raise UsageError("name a model to start, or a running server with --url")
    roles = settings.disaggregation
    workers = (roles.decode_workers or settings.server.dp_size) * settings.model.dp_attention_size
    concurrency = within_file_limit(
        own.concurrency or (_SHARED if own.url else _PER_WORKER * workers)
    )

    @contextmanager
    def connect() -> Iterator[Endpoint]:
        if own.url:
            yield Endpoint(own.url, next(iter(settings.server.api_key), ""))
            return
        private = {"host": "127.0.0.1", "port": 0, "ssl_certfile": ""}
        arguments = [one.argument for one in flags]
        with Server(settings.model.model_path, *arguments, **private) as server:
            yield Endpoint(server.base_url, server.api_key)

    entries = read_entries(source)
    try:
        with Results(target, entries) as results:
            if kept := len(results):
                _say(f"Resuming: {target} has {kept:,} of {len(entries):,} answers")
            for entry in entries:
                if entry.error:
                    results.add(entry, None, entry.error)
            if missing := [entry for entry in entries if entry not in results]:
                with connect() as endpoint:
                    _answer(missing, endpoint, concurrency, results)
            results.tidy()
    except (Unusable, ServerError, OSError) as error:
        _say(f"trunkline: {error}")
        return 2
    except KeyboardInterrupt:
        _say("Interrupted; the same command goes on from here")
        return 130
    _say(
        f"Wrote {target}: {len(entries) - results.failures:,} answered, {results.failures:,} failed"
    )
    if results.first_failure:
        line, message = results.first_failure
        _say(f"The first failure is on line {line}: {message.removeprefix(f'Line {line}: ')!r}")
    return 1 if results.failures else 0


def read_entries(path: Path) -> list[Entry]:
    try:
        return LineReader().feed(path.read_bytes(), last=True)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from None
    except BadFile as problem:
        raise UsageError(f"{path} {problem}") from None


def _answer(
    missing: Sequence[Entry], endpoint: Endpoint, concurrency: int, results: Results
) -> None:
    done, interval = len(results), 0.1 if sys.stderr.isatty() else 10.0
    with tqdm(initial=done, total=done + len(missing), unit="req", mininterval=interval) as bar:

        def record(entry: Entry, outcome: Outcome) -> None:
            results.add(entry, *outcome)
            if outcome.error:
                bar.set_postfix(failed=results.failures, refresh=False)
            bar.update()

        async def send() -> None:
            task = asyncio.ensure_future(Sender(endpoint).send(missing, concurrency, record))
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
            await task

        try:
            asyncio.run(send())
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None


def _say(line: str) -> None:
    print(line, file=sys.stderr)
