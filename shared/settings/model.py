"""Settings that name the model and say how it is loaded."""

from dataclasses import dataclass, replace
from typing import Literal

from trunkline.shared.settings.declare import setting


@dataclass(frozen=True)
class ModelSettings:
    model_path: str = setting("", "A Hugging Face Hub name or a folder.", aliases=("--model",))
    revision: str | None = setting(None, "The branch, tag or commit of a Hub model.")
    device: Literal["auto", "cuda", "cpu"] = setting("auto", "`auto` is CUDA where there is a GPU.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = setting(
        "auto", "`auto` is the checkpoint's 16-bit type on a GPU and float32 on the CPU."
    )
    model_impl: Literal["auto", "native", "transformers"] = setting(
        "auto",
        "Whose code computes the model. `auto` is `native` where Trunkline has the family, and "
        "else [transformers'](other-models.md). `sglang` and `vllm` mean `native`.",
    )
    load_format: Literal["auto", "safetensors", "dummy"] = setting(
        "auto", "`dummy` serves seeded random weights, and needs only the configs and a tokenizer."
    )
    quantization: str | None = setting(
        None,
        "`fp8` converts a 16-bit checkpoint as it loads. A quantized checkpoint accepts its own "
        "method, such as `awq` or `gptq_marlin`. INT8 with no config needs `w8a8_int8`.",
    )
    context_length: int | None = setting(
        None,
        "The most tokens in a prompt plus its answer. Default: the model's, if the cache holds it.",
        aliases=("--max-model-len",),
        minimum=2,
    )
    tp_size: int = setting(
        1,
        "Ranks that share each worker's weights.",
        aliases=("--tensor-parallel-size", "--tp"),
        minimum=1,
    )
    pp_size: int = setting(
        1,
        "Pipeline stages that divide each worker's layers. Each stage has `--tp-size` ranks.",
        aliases=("--pipeline-parallel-size", "--pp"),
        minimum=1,
    )
    ep_size: int = setting(
        1,
        "Divide a sparse model's experts among this many groups of each worker's `--tp-size` "
        "ranks, and send tokens to them. With 1, every rank holds a slice of every expert.",
        aliases=("--expert-parallel-size", "--ep"),
        minimum=1,
    )
    enable_expert_parallel: bool = setting(False, "Make `--ep-size` equal to `--tp-size`.")
    dp_attention_size: int = setting(
        1,
        "Divide a worker's `--tp-size` ranks into this many [attention groups]"
        "(parallelism.md#data-parallel-attention), each with its own requests and cache.",
        minimum=1,
    )
    enable_return_routed_experts: bool = setting(
        False,
        "Let answers say [which experts](api.md#routed-experts) each token was routed to. Gateways "
        "and workers both need it.",
    )
    enable_deterministic_inference: bool = setting(
        False,
        "Make tokens and logprobs [the same bits](rollouts.md#the-same-bits-every-time) under any "
        "load. Give it to gateways too, which then admit only workers that compute alike.",
    )

    def __post_init__(self) -> None:
        if self.tp_size % self.ep_size:
            raise ValueError(
                f"--ep-size {self.ep_size} must divide --tp-size {self.tp_size}, which counts all "
                "of a stage's ranks"
            )
        if self.tp_size % self.dp_attention_size:
            raise ValueError(
                f"--dp-attention-size {self.dp_attention_size} must divide --tp-size "
                f"{self.tp_size}, which counts the ranks of all attention groups"
            )
        if self.dp_attention_size > 1 and (self.pp_size > 1 or self.enable_deterministic_inference):
            flag = "--pp-size" if self.pp_size > 1 else "--enable-deterministic-inference"
            raise ValueError(f"{flag} does not work with data-parallel attention; leave one out")
        if self.enable_expert_parallel and self.ep_size not in (1, self.tp_size):
            raise ValueError("--enable-expert-parallel contradicts --ep-size; leave one out")
        divided = self.ep_size > 1 or (self.enable_expert_parallel and self.tp_size > 1)
        if self.enable_deterministic_inference and divided:
            raise ValueError(
                "--enable-deterministic-inference does not work with --ep-size or "
                "--enable-expert-parallel, where a token's place in its step decides which rank "
                "sums its experts; use --tp-size alone"
            )

    @property
    def dummy(self) -> bool:
        return self.load_format == "dummy"

    @property
    def ranks(self) -> int:
        """Of one worker. Stage s has the `tp_size` ranks from `s * tp_size` on."""
        return self.tp_size * self.pp_size

    @property
    def ep_groups(self) -> int:
        return self.tp_size if self.enable_expert_parallel else self.ep_size

    def of_attention_group(self) -> "ModelSettings":
        """As if each group were a worker. The experts' layout is no longer in them."""
        if self.dp_attention_size == 1:
            return self
        return self.on_ranks(self.tp_size // self.dp_attention_size)

    def on_ranks(self, tp_size: int) -> "ModelSettings":
        """With no other kind of parallelism."""
        return replace(
            self,
            tp_size=tp_size,
            pp_size=1,
            ep_size=1,
            dp_attention_size=1,
            enable_expert_parallel=False,
        )
