"""Flags of SGLang and vLLM that mean something here under another name or form."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from trunkline.flags import parallel
from trunkline.flags.given import Given, Ignored, Shape, UsageError

Meaning = Iterator[Given | Ignored]

_MOST_DRAFT_TOKENS = 15
_METHODS = {
    "ngram": "NGRAM",
    "ngram_gpu": "NGRAM",
    "suffix": "NGRAM",
    "draft_model": "STANDALONE",
    "eagle": "EAGLE",
    "eagle3": "EAGLE3",
    "mtp": "NEXTN",
    "deepseek_mtp": "NEXTN",
    "glm4_moe_mtp": "NEXTN",
    "glm4_moe_lite_mtp": "NEXTN",
    "nemotron_h_mtp": "NEXTN",
    "qwen3_5_mtp": "NEXTN",
    "qwen3_next_mtp": "NEXTN",
}
_HEADS = "eagle3", "eagle", "medusa", "speculator", "accelerator"  # in the name of a trained head
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}


class Translation(NamedTuple):
    shape: Shape
    meaning: Callable[[Given], Meaning]


def _names(given: Given) -> Meaning:
    if given.value:
        yield given.meaning("--served-model-name", given.texts[0])
    if given.texts[1:]:
        yield given.meaning("--model-aliases", given.texts[1:])


def _prefix_caching(given: Given) -> Meaning:
    """It is on unless disabled, so asking for it never undoes --disable-radix-cache."""
    if not given.on:
        yield given.meaning("--disable-radix-cache", "true")


def _generation_config(given: Given) -> Meaning:
    if given.word not in ("auto", "vllm"):
        raise UsageError(
            f"{given.source} takes auto or vllm; give values with --override-generation-config"
        )
    yield given.meaning("--sampling-defaults", "model" if given.word == "auto" else "openai")


def _is_embedding(given: Given) -> Meaning:
    if given.on:
        yield given.meaning("--runner", "pooling")


def _convert(given: Given) -> Meaning:
    if given.word not in ("auto", "none"):
        yield given.meaning("--task", given.value)


def _rope_scaling(given: Given) -> Meaning:
    yield given.meaning("--json-model-override-args", {"rope_scaling": given.fields})


def _rope_theta(given: Given) -> Meaning:
    try:
        theta = float(given.word)
    except ValueError:
        raise UsageError(f"{given.source} must be a number, not {given.value!r}") from None
    yield given.meaning("--json-model-override-args", {"rope_theta": theta})


def _structured_outputs(given: Given) -> Meaning:
    flags = {
        "reasoning_parser": "--reasoning-parser",
        "disable_any_whitespace": "--constrained-json-disable-any-whitespace",
    }
    for field, value in given.fields.items():
        if field in flags:
            yield Given(flags[field], str(value), f"{field} in {given.source}")
        elif field in ("backend", "disable_fallback") or not value:
            yield Ignored(f"{field} in {given.source}")
        else:
            raise UsageError(f"{field!r} in {given.source} is not supported")


def _speculative_config(given: Given) -> Meaning:
    fields = dict(given.fields)
    model, method = str(fields.pop("model", None) or ""), fields.pop("method", None)
    if not (method or model):
        raise UsageError(f"{given.source} needs a `method` or a `model`")
    if not method and model.strip("[]") == "ngram":
        method = "ngram"
    named = next((head for head in _HEADS if head in model.lower()), "draft_model")
    method = str(method or named).lower()
    if method not in _METHODS:
        yield Ignored(given.source, f"the method {method!r} is not supported; try ngram")
        return
    yield given.meaning("--speculative-algorithm", _METHODS[method])
    if method == "draft_model" or (model and method in _HEADS):
        yield given.meaning("--speculative-draft-model-path", model)
    if (tokens := fields.pop("num_speculative_tokens", None)) is not None:
        steps = _steps(tokens, 0, f"num_speculative_tokens in {given.source}")
        if _METHODS[method] in ("NGRAM", "STANDALONE") or re.fullmatch(r"[1-9]\d?", steps.word):
            yield steps
        else:  # nothing about a head or a prediction layer keeps a line from serving
            yield Ignored(steps.source, "it must be a whole number from 1")
    yield from (Ignored(f"{field} in {given.source}") for field in fields)


def _speculative_model(given: Given) -> Meaning:
    yield from _speculative_config(given.meaning(given.flag, {"model": given.value}))


def _speculative_tokens(given: Given) -> Meaning:
    yield _steps(given.value, 0, given.source)


def _steps(count: Any, own: int, source: str) -> Given:
    """`own` is how many of the tokens counted are not drafts."""
    with suppress(TypeError, ValueError, OverflowError):  # the setting's own check names it
        if int(count) > 0:
            count = min(max(int(count) - own, 1), _MOST_DRAFT_TOKENS)
    return Given("--speculative-num-steps", str(count), source)


def _offloading_size(given: Given) -> Meaning:
    yield given.meaning("--enable-hierarchical-cache", "true")
    yield given.meaning("--hicache-size", given.value)


def _kv_transfer(given: Given) -> Meaning:
    connector = str(given.fields.get("kv_connector"))
    if role := _ROLES.get(str(given.fields.get("kv_role"))):
        yield given.meaning("--disaggregation-mode", role)
    elif re.search("LMCache|Offload|Store|Storage", connector):
        yield given.meaning("--enable-hierarchical-cache", "true")
    else:
        yield Ignored(given.source, "to divide the work, use --prefill-workers")


def _router_urls(given: Given) -> Meaning:
    """A prefill server's URL may be followed by its bootstrap port, which workers announce."""
    urls = [text for text in given.texts if "://" in text]
    if not urls:
        raise UsageError(f"{given.source} takes a URL, such as http://127.0.0.1:30000")
    yield given.meaning("--worker-urls", [re.sub("^http:", "tcp:", u.rstrip("/")) for u in urls])


def _itself(given: Given) -> Meaning:
    yield given  # for `reconcile`


TRANSLATIONS: Mapping[str, Translation] = {
    "--convert": Translation(Shape.ONE, _convert),
    "--decode": Translation(Shape.LIST, _router_urls),
    "--enable-prefix-caching": Translation(Shape.SWITCH, _prefix_caching),
    "--enable-priority-scheduling": Translation(Shape.SWITCH, _itself),
    "--generation-config": Translation(Shape.ONE, _generation_config),
    "--hicache-storage-backend": Translation(Shape.ONE, _itself),
    "--is-embedding": Translation(Shape.SWITCH, _is_embedding),
    "--kv-offloading-size": Translation(Shape.ONE, _offloading_size),
    "--kv-transfer-config": Translation(Shape.OBJECT, _kv_transfer),
    "--num-speculative-tokens": Translation(Shape.ONE, _speculative_tokens),
    "--prefill": Translation(Shape.LIST, _router_urls),
    "--rope-scaling": Translation(Shape.OBJECT, _rope_scaling),
    "--rope-theta": Translation(Shape.ONE, _rope_theta),
    "--schedule-low-priority-values-first": Translation(Shape.SWITCH, _itself),
    "--served-model-name": Translation(Shape.NAMES, _names),
    "--speculative-config": Translation(Shape.OBJECT, _speculative_config),
    "--speculative-model": Translation(Shape.ONE, _speculative_model),
    "--speculative-num-draft-tokens": Translation(Shape.ONE, _itself),
    "--structured-outputs-config": Translation(Shape.OBJECT, _structured_outputs),
    **{flag: Translation(shape, _itself) for flag, shape in parallel.FLAGS.items()},
}


def reconcile(flags: dict[str, Given]) -> Iterator[Ignored]:
    """Rewrite the flags whose meaning depends on other flags."""
    yield from parallel.reconcile_ranks(flags)

    if backend := flags.pop("--hicache-storage-backend", None):
        stored = "--hicache-storage-dir" in flags
        hint = "" if stored else "to keep pages on disk, name a folder with --hicache-storage-dir"
        yield Ignored(backend.source, hint)

    credentials = flags.get("--allow-credentials")
    if credentials and credentials.on and "--allowed-origins" not in flags:  # vLLM's default is all
        yield Ignored(credentials.source, "no page may call the API without --allowed-origins")

    low_first = flags.pop("--schedule-low-priority-values-first", None)
    priority = flags.pop("--enable-priority-scheduling", None)
    if priority and priority.on and not (low_first and low_first.on):
        raise UsageError(
            f"{priority.source} would run high values first, and here low ones always do; negate "
            "your requests' `priority`, and leave the flag out"
        )
    yield from _reconcile_images(flags)
    yield from _reconcile_speculation(flags)


def _reconcile_images(flags: dict[str, Given]) -> Iterator[Ignored]:
    """A limit that cannot be read admits no image, as when any value of the flag was ignored."""
    if not (given := flags.get("--limit-mm-per-prompt")):
        return
    limits = {kind.lower(): limit for kind, limit in given.fields.items()}
    count = limits.pop("image", None)
    if (count := count.get("count") if isinstance(count, dict) else count) is not None:
        whole = re.fullmatch(r"\s*(\d{1,18})(\.0*)?\s*", str(count))
        limits["image"] = int(whole[1]) if whole else 0
        if not whole:
            trouble = f"{str(count)[:200]!r} is no number of images, so only text is served"
            yield Ignored(given.source, f'{trouble}; write image=4 or {{"image": 4}}')
    flags[given.flag] = given.meaning(given.flag, limits)


def _reconcile_speculation(flags: dict[str, Given]) -> Iterator[Ignored]:
    if tokens := flags.pop("--speculative-num-draft-tokens", None):
        flags.setdefault("--speculative-num-steps", _steps(tokens.value, 1, tokens.source))

    algorithm, model = flags.get("--speculative-algorithm"), flags.get("--model-path")
    head = flags.get(path := "--speculative-draft-model-path")
    if algorithm and algorithm.word == "ngram" and head:
        yield Ignored(flags.pop(path).source, f"{algorithm.source} NGRAM needs no model")
    if not algorithm or algorithm.word not in ("eagle", "eagle3", "nextn"):
        return
    if head and (not head.word or (model and head.value == model.value)):
        del flags[path]
        head = None
    if algorithm.word == "eagle3" and not head:
        del flags[algorithm.flag]
        yield Ignored(algorithm.source, f"name a head with {path}")
        return
    # SGLang's EAGLE also stands for the prediction layer, which it may read from a copy.
    if (
        algorithm.word == "nextn"
        or not head
        or (algorithm.word == "eagle" and "nextn" in head.word)
    ):
        flags[algorithm.flag] = algorithm.meaning(algorithm.flag, "NEXTN")
        if head:
            yield Ignored(flags.pop(path).source, "the model's own prediction layer drafts")
    if (code := flags.get("--model-impl")) and code.word == "transformers":
        del flags[code.flag]
        yield Ignored(code.source, f"{algorithm.source} needs a native model's hidden states")
