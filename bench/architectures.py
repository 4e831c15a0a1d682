"""Every causal language model of transformers', tiny, through the engine and its own code.

`python -m bench.architectures` prints a verdict for each, and with `--docs` writes the docs' list.
"""

import argparse
import json
import re
import tempfile
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bench.shrunk import VOCABULARY, write_shrunk
from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Job
from trunkline.shared.child import StartupError
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.settings import Settings
from trunkline.shared.settings.engine import EngineSettings
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.build import build_engine, build_grammars, build_rank
from trunkline.workers.engine.engine import Engine
from trunkline.workers.models.registry import FAMILIES
from trunkline.workers.parallel.group import Group

DOCS = Path(__file__).parents[1] / "docs" / "other-models.md"
MARK = "<!-- The rest is written by `python -m bench.architectures --docs`. -->\n"
ANSWER_TOKENS, STEP_TOKENS, SHARED_TOKENS = 8, 19, 37
CACHE_TOKENS = 1 << 18  # a tiny hybrid's snapshot may be as large as 35,000
TOLERANCE = 2e-3  # of a log-probability


class Verdict(NamedTuple):
    model_type: str
    architecture: str
    result: str  # same, refused, WRONG, or unbuilt if transformers cannot run the tiny model
    detail: str = ""


def judge(model_type: str, folder: Path) -> Verdict:
    names = model_type, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
    try:
        write_shrunk(model_type, folder)
        reference = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        reference(torch.arange(5)[None], use_cache=False)
    except Exception as error:  # of any of hundreds of models
        return Verdict(*names, "unbuilt", " ".join(repr(error).split())[:200])
    try:
        difference = compare(folder, reference)
    except StartupError as error:
        return Verdict(
            *names, "refused", str(error).partition("transformers' code: ")[2] or str(error)
        )
    return Verdict(*names, "WRONG" if difference else "same", difference)


@torch.inference_mode()
def compare(folder: Path, reference: Any) -> str:
    """How the engine's greedy answers differ from the reference's, if they do."""
    settings = Settings(
        model=ModelSettings(str(folder), model_impl="transformers"),
        engine=EngineSettings(chunked_prefill_size=STEP_TOKENS, max_total_tokens=CACHE_TOKENS),
    )
    launch = WorkerLaunch(settings, str(folder), 0, "", device="cpu")
    rank, tokens = build_rank(launch, Group.single()), np.random.default_rng(0).integers
    shared = tokens(VOCABULARY, size=SHARED_TOKENS).tolist()
    own = [tokens(VOCABULARY, size=size).tolist() for size in (9, 1, 21, 4, 2)]
    hits = 0
    with closing(build_engine(rank, build_grammars(launch, rank))) as engine:
        for prompts in [shared + own[0], own[1]], [own[2], shared + own[3], own[4]]:
            answers, scores, cached = _generate(engine, prompts)
            hits += cached
            for number, prompt in enumerate(prompts):
                answer = torch.tensor(answers[number])
                whole = torch.tensor([prompt + answers[number][:-1]])
                best = (
                    reference(whole, use_cache=False)
                    .logits[0, -ANSWER_TOKENS:]
                    .log_softmax(1)
                    .max(1)
                )
                if not best.indices.equal(answer):
                    return f"{answer.tolist()} for {best.indices.tolist()}"
                if (
                    not (gap := (best.values - torch.tensor(scores[number])).abs().max())
                    < TOLERANCE
                ):
                    return f"a log-probability is off by {gap:.4f}"
    return "" if hits else "no prefix was reused"


def _generate(
    engine: Engine, prompts: Sequence[list[int]]
) -> tuple[Mapping[int, list[int]], Mapping[int, list[float]], int]:
    """Each prompt's tokens and their log-probabilities, and how many tokens were cached."""
    sampling = Sampling(ANSWER_TOKENS, seed=0, temperature=0.0, logprobs=0)
    for number, prompt in enumerate(prompts):
        job = Job(np.array(prompt, np.int32).tobytes(), len(prompt), sampling)
        if len(prompt) > SHARED_TOKENS:
            job.boundaries = (SHARED_TOKENS,)  # a hybrid's hits end only where a message does
        engine.submit("bench", number, job)
    answers, scores, cached = defaultdict(list), defaultdict(list), 0
    while not engine.idle:
        for output in engine.step().values():
            cached += sum(output.cached_tokens.values())
            tokens = np.frombuffer(output.tokens, np.int32).tolist()
            for index, number in enumerate(np.frombuffer(output.numbers, np.int64).tolist()):
                answers[number].append(tokens[index])
                scores[number].append(output.logprobs[index].value)
    return answers, scores, cached


def _listing(verdicts: Sequence[Verdict]) -> Iterator[str]:
    foreign = [each for each in verdicts if each.architecture not in FAMILIES]

    def named(result: str) -> list[str]:
        short = (re.sub("ForCausalLM$", "", v.architecture) for v in foreign if v.result == result)
        return sorted(set(short), key=str.lower)

    def paragraph(lead: str, names: list[str]) -> str:
        return textwrap.fill(f"**{lead} ({len(names)}):** {', '.join(names)}.", 100) + "\n"

    yield f"With transformers {transformers.__version__}, and without the native families:\n"
    same = named("same")
    refused = [name for name in named("refused") if name not in same]
    yield paragraph("The same text as transformers", same)
    yield paragraph("Refused at start", refused)
    untried = [name for name in named("unbuilt") if name not in same + refused]
    yield paragraph("Not tried, as no tiny checkpoint could be made", untried)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=[*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES])
    parser.add_argument("--docs", action="store_true", help=f"write the list in {DOCS.name}")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    verdicts = []
    for model_type in args.model_types:
        with tempfile.TemporaryDirectory() as folder:
            verdicts.append(judge(model_type, Path(folder)))
        print(json.dumps(verdicts[-1]._asdict()), flush=True)
    counts = Counter(each.result for each in verdicts)
    print(json.dumps(counts))
    if counts["WRONG"]:
        raise SystemExit("Some models were served, and answered wrongly.")
    if args.docs:
        DOCS.write_text(
            DOCS.read_text().partition(MARK)[0] + "\n".join([MARK, *_listing(verdicts)])
        )


if __name__ == "__main__":
    main()
