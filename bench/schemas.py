"""Run real JSON schemas and their instances through the gateway's converter and a worker's masks.

FILE has a JSON object on each line, and may be compressed with xz: `name`, `schema`, and `tests`,
each with `data` and `valid`. That is the form of JSONSchemaBench's `maskbench/data`. A compile's
time is the CPU time from the schema to its first mask, in the gateway and the worker together.
"""

import argparse
import gc
import json
import lzma
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from bench import results
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Caller, Format, Request
from trunkline.gateway.structure.grammar.work import GrammarError, Work
from trunkline.gateway.structure.schema.checker import Checker
from trunkline.gateway.structure.schema.model import Schema
from trunkline.gateway.structure.schema.reader import read_schema
from trunkline.gateway.structure.schema.shapes import Schemas, Shapes
from trunkline.gateway.structure.structure import AnswerPlan, Structure
from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Job
from trunkline.shared.checkpoint import resolve
from trunkline.shared.settings.structure import StructureSettings
from trunkline.workers.grammar.grammars import Grammars

_ROW = np.array([0])
_STEPS = 10**8


class Runner:
    def __init__(self, folder: str) -> None:
        self._tokenizer = Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))
        added = self._tokenizer.get_added_tokens_decoder()
        self._stop = min(id_ for id_, token in added.items() if token.special)
        self._tokenizer.encode_special_tokens = True
        size, settings = self._tokenizer.get_vocab_size(), StructureSettings()
        self._structure = Structure(settings, None, self._tokenizer)
        self._grammars = Grammars(folder, size, settings, 1, 1)
        self._grammars.warm_up()
        self._news: SimpleQueue[None] = SimpleQueue()
        self._grammars.on_arrival = lambda: self._news.put(None)
        self._mask = np.empty((1, -(-size // 32)), np.int32)
        self.mask_seconds: list[float] = []

    def compile(self, schema: Any) -> AnswerPlan:
        request = Request(("",), Caller("bench"), format=Format("json_schema", schema))
        plan = self._structure.plan(request, None, "")
        self._start(plan)
        self._grammars.fill(_ROW, self._mask)
        return plan

    def stops(self, plan: AnswerPlan, value: Any) -> bool:
        """Whether a model could write the value, and its answer would end with `stop`."""
        text = json.dumps(value, ensure_ascii=False)
        if not self.admits(plan, self._tokenizer.encode(text, add_special_tokens=False).ids):
            return False
        if (parser := plan.parser(0)) is None:
            return True
        parser.feed(text)
        parser.finish(cut_off=False)
        return parser.violation is None

    def admits(self, plan: AnswerPlan, tokens: list[int]) -> bool:
        self._start(plan)
        for token in [*tokens, self._stop]:
            started = time.thread_time()
            self._grammars.fill(_ROW, self._mask)
            self.mask_seconds.append(time.thread_time() - started)
            if not self._mask[0, token // 32] >> token % 32 & 1:
                return False
            self._grammars.advance(_ROW, np.array([token]))
        return True

    def close(self) -> None:
        self._grammars.close()

    def _start(self, plan: AnswerPlan) -> None:
        sampling = Sampling(2**20, 0, stop_token_ids=(self._stop,))
        self._grammars.drop(0)
        self._grammars.request(0, Job(bytes(4), 1, sampling, plan.constraint))
        while not (settled := self._grammars.poll()):
            self._news.get()
        if error := settled[0][1]:
            raise ApiError(error)
        self._grammars.bind(0, 0, answered=0)


def within_restrictions(value: Any, schemas: Schemas, shapes: Shapes) -> Any:
    """The value with its required keys in their declared order, and no key that is not invited."""
    if not isinstance(value, dict | list):
        return value
    fitting = [s for s in shapes.of(schemas) if shapes.checker.admit(s.parts, value)]
    if not fitting:
        return value
    if isinstance(value, list):
        parts = fitting[0].parts
        found = (
            [p.prefix[k] if k < len(p.prefix) else p.items for p in parts]
            for k in range(len(value))
        )
        items = (tuple(filter(None, each)) for each in found)
        return [within_restrictions(v, s, shapes) for v, s in zip(value, items, strict=True)]
    shape = max(fitting, key=lambda each: len(value.keys() & _declared(each.parts)))
    parts, declared, required = shape.parts, _declared(shape.parts), shape.ordered
    closed = any(part.properties for part in parts) and not any(part.additional for part in parts)
    ordered = iter(name for name in declared if name in required)
    kept = {}
    for given in value:
        name = next(ordered) if given in required else given
        own = tuple(schema for part in parts for schema in shapes.checker.applying(part, name))
        if name in declared or own or not (closed or any(part.patterned for part in parts)):
            kept[name] = within_restrictions(value[name], own, shapes)
    return kept


def _declared(parts: Schemas) -> dict[str, None]:
    names = [name for part in parts for name in part.properties or ()]
    return dict.fromkeys(names + [name for part in parts for name in part.required])


def judge(runner: Runner, plan: AnswerPlan, schema: Schema, value: Any, valid: bool) -> str:
    if runner.stops(plan, value):
        if valid:
            return "valid_admitted"
        # The checker knows every keyword but `format`.
        only_format = Checker(Work(_STEPS)).admit([schema], value)
        return "invalid_by_unchecked_format" if only_format else "invalid_stopped"
    if not valid:
        return "invalid_rejected"
    try:
        changed = within_restrictions(value, (schema,), Shapes(Work(_STEPS)))
    except GrammarError:
        return "valid_rejected"
    restricted = json.dumps(changed) != json.dumps(value) and runner.stops(plan, changed)
    return "valid_restricted" if restricted else "valid_rejected"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.schemas", description=__doc__)
    add = parser.add_argument
    add("file", type=Path, metavar="FILE")
    add("--model", default="HuggingFaceTB/SmolLM3-3B", help="whose tokenizer to use")
    add("--only", default="", help="only the schemas with this in their names")
    add("--verbose", action="store_true", help="name each schema and instance that fails")
    add("--results", type=Path, help="a file to append to")
    args = parser.parse_args()
    try:
        data = args.file.read_bytes()
        lines = (lzma.decompress(data) if args.file.suffix == ".xz" else data).splitlines()
        cases = [json.loads(line) for line in lines if line.strip()]
        cases = [case for case in cases if args.only in case["name"]]
    except (OSError, lzma.LZMAError, ValueError, LookupError, TypeError) as error:
        parser.error(f"{args.file} is not a file of schemas: {error!r}")
    counts: Counter[str] = Counter()
    compiles = []
    with closing(Runner(resolve(args.model, None, weights=False))) as runner:
        gc.freeze()  # as a server does; or a compile would pay for scanning the whole file
        for case in cases:
            started = time.process_time()
            try:
                plan = runner.compile(case["schema"])
            except ApiError as error:
                if args.verbose:
                    print(case["name"], error.message, file=sys.stderr)
                continue
            compiles.append(time.process_time() - started)
            schema = read_schema(case["schema"], Work(_STEPS))
            for index, test in enumerate(case.get("tests", ())):
                verdict = judge(runner, plan, schema, test["data"], test["valid"])
                counts[verdict] += 1
                if args.verbose and verdict not in ("valid_admitted", "invalid_rejected"):
                    print(case["name"], index, verdict, file=sys.stderr)
    if not (compiles and runner.mask_seconds):
        parser.error("no schema with an instance was accepted")
    judged = counts["valid_admitted"] + counts["valid_rejected"]
    percentiles = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
    record = {
        "version": results.VERSION,
        "schemas": len(cases),
        "schemas_accepted_percent": round(100 * len(compiles) / len(cases), 1),
        "valid_admitted_percent": round(100 * counts["valid_admitted"] / max(judged, 1), 1),
        "instances": {"invalid_stopped": 0} | dict(sorted(counts.items())),
        "compile_ms": {
            k: round(1e3 * float(np.percentile(compiles, p)), 1) for k, p in percentiles.items()
        },
        "mask_us": {
            k: round(1e6 * np.percentile(runner.mask_seconds, p)) for k, p in percentiles.items()
        },
    }
    results.append(args.results, record)
    return 1 if counts["invalid_stopped"] else 0


if __name__ == "__main__":
    sys.exit(main())
