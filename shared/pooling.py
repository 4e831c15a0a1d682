"""Whether a model pools texts into vectors instead of generating, and how.

Gateways and workers each read this from the configs, since a gateway has no weights.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from trunkline.shared import sentence_files as files
from trunkline.shared.child import StartupError
from trunkline.shared.sentence_files import Dense, Mode, Normalize, read_json
from trunkline.shared.settings import Settings
from trunkline.shared.settings.pooling import PoolingSettings

Activation: TypeAlias = Literal["none", "sigmoid", "softmax"]

_ENCODER = re.compile(
    r"(Bert|Camembert|DistilBert|ModernBert|Roberta|XLMRoberta)"
    r"(?=Model$|For(MaskedLM|PreTraining|(Sequence|Token)Classification)$)"
)
_CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification", "ForRewardModel")
_POOLING_TYPES: Mapping[str, tuple[Mode, ...]] = {
    "ALL": (),
    "CLS": ("cls",),
    "LAST": ("lasttoken",),
    "MEAN": ("mean",),
}
_ACTIVATIONS: Mapping[str, Activation] = {
    "Identity": "none",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
}
_PROBLEMS: Mapping[str | None, Activation] = {
    "multi_label_classification": "sigmoid",
    "regression": "none",
}


class PoolingConfig(Struct, frozen=True, kw_only=True):
    architecture: str
    modes: tuple[Mode, ...]  # their vectors are joined; with none, every token keeps its own
    # A worker's part, after pooling.
    classifier: bool = False  # the architecture's own head
    label_tokens: tuple[str | int, ...] = ()  # or else their logits; less the first, for one label
    layers: tuple[Dense | Normalize, ...] = ()
    # A gateway's part, which a request may change.
    labels: tuple[str, ...] = ()  # none for an embedding
    activation: Activation = "none"
    normalize: bool = False
    dimensions: int | None = None
    # From text to tokens.
    max_length: int | None = None  # the model's positions may end sooner
    prompts: dict[str, str] = {}
    default_prompt: str = ""
    pools_prompt: bool = True
    lower_case: bool = False
    as_messages: bool = False  # every text goes through the chat template
    content_parts: bool = False  # which wants each message's content as a list
    template_kwargs: dict[str, Any] = {}
    padding_id: int | None = None  # a decoder's classifier reads the last token that is not this

    @property
    def encoder(self) -> str | None:
        """The name that its architecture begins with, if it sees both ways and has no cache."""
        return match[1] if (match := _ENCODER.match(self.architecture)) else None

    @property
    def task(self) -> str:
        """By vLLM's names."""
        return ("" if self.modes else "token_") + ("classify" if self.labels else "embed")

    @property
    def routes(self) -> tuple[str, ...]:
        """That it can answer, but for their other spellings. The usual one is first."""
        if not self.modes:
            return "/pooling", "/encode"
        scores = ("/v1/rerank", "/score") if len(self.labels) < 2 else ()
        own = (*scores, "/classify") if self.labels else ("/v1/embeddings", *scores)
        return *own, "/pooling", "/encode"

    @property
    def offer(self) -> str:
        return f"Its task is {self.task}, and its routes are {', '.join(self.routes)}."

    def __str__(self) -> str:
        return " by ".join(filter(None, [self.task, " and ".join(self.modes)]))


class _Config(Struct):
    """Of config.json."""

    architectures: list[str] | None = None
    id2label: dict[int, str | int] | None = None
    num_labels: files.Size = 2
    problem_type: str | None = None
    pad_token_id: int | None = None
    classifier_pooling: Literal["cls", "mean"] = "cls"  # ModernBERT's
    sentence_transformers: files.Defaults | None = None
    sbert_ce_default_activation_function: str | None = None
    # vLLM's overrides, for a language model that reranks.
    classifier_from_token: tuple[str, ...] = ()
    method: str = "from_2_way_softmax"


class _Overrides(Struct, forbid_unknown_fields=True):
    pooling_type: Literal["ALL", "CLS", "LAST", "MEAN"] | None = None
    normalize: bool | None = None
    use_activation: bool | None = None


class _TokenizerConfig(Struct):
    model_max_length: float | None = None  # 1e30 stands for none


def read_pooling(
    folder: str | Path, settings: Settings, config: Mapping[str, Any] | None = None
) -> PoolingConfig | None:
    """None if the model generates. `config` replaces its config.json. Raises StartupError."""
    try:
        if config is None:
            config = read_json(Path(folder), "config.json", dict[str, Any])
        pooling = _read(Path(folder), config, settings.pooling)
    except (ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"The model in {folder} cannot be served: {error}.") from None
    if pooling:
        _refuse_features(pooling, settings)
    elif settings.pooling.pooler_config or settings.pooling.allow_auto_truncate:
        flag = "--pooler-config" if settings.pooling.pooler_config else "--allow-auto-truncate"
        raise StartupError(f"{flag} is only for pooling models, and this one generates.")
    return pooling


def sees_both_ways(config: Mapping[str, Any]) -> bool:
    """Of a decoder that was trained to embed so."""
    return config.get("is_causal") is False or bool(config.get("use_bidirectional_attention"))


def _read(folder: Path, written: Mapping[str, Any], asked: PoolingSettings) -> PoolingConfig | None:
    if asked.generates:
        return None
    names = written.get("architectures")
    name = str(names[0]) if names and isinstance(names, list) else ""
    encoder, has_head = bool(_ENCODER.match(name)), name.endswith(_CLASSIFIERS)
    modules = files.read_modules(folder)
    pools = any(module.kind == "Pooling" for module in modules)
    # A language model that reranks, or that we cannot pool, still generates. So it takes a flag.
    generates = name.endswith("ForCausalLM") and sees_both_ways(written)
    if not (asked.pools or encoder or has_head or (pools and not generates)):
        return None

    config = msgspec.convert(written, _Config, strict=False)
    defaults = read_json(folder, "config_sentence_transformers.json", files.Defaults)
    kept = (module for module in modules if module.kind not in ("Transformer", "Dropout"))
    stages = [files.read_module(folder, module) for module in kept]
    by_logits = next((each for each in stages if isinstance(each, files.LogitScore)), None)
    pooling = PoolingConfig(architecture=name, modes=("mean" if encoder else "lasttoken",))
    if pools:
        pooling = _with_stages(pooling, stages)
    elif asked.task == "embed" or (encoder and not has_head):
        pooling = replace(pooling, normalize=True)
    elif by_logits:
        tokens = by_logits.false_token_id, by_logits.true_token_id
        pooling = _by_tokens(pooling, tuple(each for each in tokens if each is not None), 1)
    elif named := config.classifier_from_token:
        two_way = len(named) == 2 and config.method == "from_2_way_softmax"
        pooling = _by_tokens(pooling, named, 1 if two_way else len(named))
    elif has_head:
        pooling = _with_classifier(pooling, config)
    elif asked.task == "score":
        pooling = _by_tokens(pooling, ("no", "yes"), 1)
    else:
        pooling = replace(pooling, normalize=True)

    if not pooling.labels and asked.task in ("classify", "reward"):
        raise ValueError(f"--task {asked.task} needs a classifier, and {name} has none")
    if pooling.labels and asked.task != "reward" and not name.endswith("ForRewardModel"):
        pooling = replace(pooling, activation=_activation(config, defaults, len(pooling.labels)))
    return _overridden(_with_text_files(pooling, folder, defaults), asked.pooler_config or {})


def _with_stages(pooling: PoolingConfig, stages: list[Any]) -> PoolingConfig:
    first, *layers = stages
    if not isinstance(first, files.Pooling) or not {*map(type, layers)} <= {Dense, Normalize}:
        raise ValueError("its modules.json must list one Pooling, and then only Dense or Normalize")
    last = layers[-1] if layers else None
    scores = isinstance(last, Dense) and last.module_output_name == "scores"
    normalize = isinstance(last, Normalize)
    return replace(
        pooling,
        modes=first.modes,
        pools_prompt=first.include_prompt,
        layers=tuple(layers[:-1] if normalize else layers),
        normalize=normalize,
        labels=_numbered(last.out_features) if last and scores else (),
    )


def _by_tokens(pooling: PoolingConfig, tokens: tuple[str | int, ...], count: int) -> PoolingConfig:
    return replace(pooling, label_tokens=tokens, labels=tuple(map(str, tokens[-count:])))


def _with_classifier(pooling: PoolingConfig, config: _Config) -> PoolingConfig:
    labels = tuple(str(label) for _, label in sorted((config.id2label or {}).items()))
    reward = pooling.architecture.endswith("ForRewardModel")
    labels = _numbered(1) if reward else labels or _numbered(config.num_labels)
    pooling = replace(pooling, classifier=True, labels=labels)
    if pooling.architecture.endswith("ForTokenClassification"):
        return replace(pooling, modes=())
    if pooling.encoder:
        return replace(pooling, modes=(config.classifier_pooling,))
    return replace(pooling, padding_id=config.pad_token_id)


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))


def _activation(config: _Config, defaults: files.Defaults, labels: int) -> Activation:
    inline = config.sentence_transformers
    written = defaults.activation_fn or (inline and inline.activation_fn)
    if not (written := written or config.sbert_ce_default_activation_function):
        return _PROBLEMS.get(config.problem_type, "sigmoid" if labels == 1 else "softmax")
    if (activation := _ACTIVATIONS.get(written.rpartition(".")[2])) is None:
        raise ValueError(f"its activation is {written}, and not one of {', '.join(_ACTIVATIONS)}")
    return activation


def _with_text_files(
    pooling: PoolingConfig, folder: Path, defaults: files.Defaults
) -> PoolingConfig:
    module = read_json(folder, "sentence_bert_config.json", files.Transformer)
    usual = read_json(folder, "tokenizer_config.json", _TokenizerConfig).model_max_length
    prompts = {name: text or "" for name, text in (defaults.prompts or {}).items()}
    if (default := defaults.default_prompt_name) and default not in prompts:
        raise ValueError(f"its default_prompt_name is {default!r}, which is none of its prompts")
    messages = module.modality_config.get("message")
    return replace(
        pooling,
        dimensions=defaults.truncate_dim,
        max_length=module.max_seq_length or (int(min(usual, 2**31)) if usual else None),
        prompts=prompts,
        default_prompt=prompts.get(default or "", ""),
        lower_case=module.do_lower_case,
        as_messages=messages is not None,
        content_parts=(messages or {}).get("format") == "structured",
        template_kwargs=module.processing_kwargs.get("chat_template", {}),
    )


def _overridden(pooling: PoolingConfig, fields: dict[str, Any]) -> PoolingConfig:
    try:
        given = msgspec.convert(fields, _Overrides, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"--pooler-config is not supported: {error}.") from None
    if given.pooling_type:
        pooling = replace(pooling, modes=_POOLING_TYPES[given.pooling_type])
    if pooling.labels:
        return replace(pooling, activation="none") if given.use_activation is False else pooling
    normalize = given.use_activation if given.normalize is None else given.normalize
    return pooling if normalize is None else replace(pooling, normalize=normalize)


def _refuse_features(pooling: PoolingConfig, settings: Settings) -> None:
    split, model = settings.disaggregation, settings.model
    flags: dict[str, object] = {
        "--speculative-algorithm": settings.speculation.speculative_algorithm,
        "--disaggregation-mode": split.enabled,
        "--prefill-workers": split.prefill_workers,
        "--pp-size": model.pp_size > 1,
        "--enable-lora": settings.lora.enabled,
        "--enable-hierarchical-cache": settings.kv_offload.enabled,
        "--enable-return-routed-experts": model.enable_return_routed_experts,
        "--enable-deterministic-inference": model.enable_deterministic_inference,
        "--skip-tokenizer-init": settings.checkpoint.skip_tokenizer_init,
    }
    if pooling.encoder:
        flags |= {
            "--tp-size": model.tp_size > model.dp_attention_size,
            "--quantization": model.quantization,
        }
    if flag := next((flag for flag, given in flags.items() if given), None):
        kind = "an encoder" if pooling.encoder else "a pooling model"
        raise StartupError(
            f"{flag} does not work with {kind}, which {pooling.architecture} is served as; leave "
            "it out."
        )
