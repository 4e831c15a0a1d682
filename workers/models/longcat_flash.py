"""LongCat-Flash: two dense blocks in each layer, and experts on a shortcut across the second."""

from dataclasses import dataclass, replace
from typing import Literal

from msgspec import field
from torch import Tensor

from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.kernels.interface import Routing
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.latent import Latents, latent_attention
from trunkline.workers.layers.moe import Mixture
from trunkline.workers.layers.rope import Positive
from trunkline.workers.layers.stacking import OneByOne
from trunkline.workers.models.decoder import Block, Layer, Mixer, Mlp
from trunkline.workers.models.family import Count, Size
from trunkline.workers.models.latent import LatentFamily


@dataclass(frozen=True, slots=True)
class ShortcutLayer:
    first: Block
    second: Block
    moe: Mlp

    @property
    def mixers(self) -> list[Mixer]:
        return [self.first.attention, self.second.attention]

    def __call__(
        self, x: Tensor, residual: Tensor | None, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.first.attention_norm(x, residual)
        x, residual = self.first.mlp_norm(self.first.attention(x, batch), residual)
        shortcut = self.moe(x)
        x, residual = self.second(self.first.mlp(x), residual, batch)
        return x.add_(shortcut), residual


class LongcatFlash(LatentFamily, kw_only=True):
    num_hidden_layers: Size = field(default=28, name="num_layers")
    intermediate_size: Size = field(default=12_288, name="ffn_hidden_size")
    head_dim: Size | None = 64
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: Size = 131_072
    rope_theta: Positive = 10_000_000.0
    q_lora_rank: Size = 1536
    mla_scale_q_lora: bool = True
    mla_scale_kv_lora: bool = True
    n_routed_experts: Size = 512
    expert_ffn_hidden_size: Size = 2048
    zero_expert_num: Count | None = 256
    zero_expert_type: Literal["identity"] = "identity"
    moe_topk: Size = 12
    norm_topk_prob: bool = False
    routed_scaling_factor: Positive = 6.0

    @property
    def latents(self) -> Latents:
        plain = super().latents
        return replace(
            plain,
            scale=plain.scale * (self.hidden_size / self.q_lora_rank) ** 0.5,
            kv_scale=(self.hidden_size / self.kv_lora_rank) ** 0.5,
        )

    def layer(self, make: Factory, index: int, eps: float) -> Layer:
        name = f"model.layers.{index}"
        first, second = (
            Block(
                make.norm(f"{name}.input_layernorm.{half}", eps),
                latent_attention(make, f"{name}.self_attn.{half}", 2 * index + half, self.latents),
                make.norm(f"{name}.post_attention_layernorm.{half}", eps),
                make.mlp(f"{name}.mlps.{half}", self.intermediate_size),
            )
            for half in range(2)
        )
        mixture = Mixture(
            experts=self.n_routed_experts,
            size=self.expert_ffn_hidden_size,
            layout=OneByOne(f"{name}.mlp"),
            routing=Routing(self.moe_topk, scale=self.routed_scaling_factor),
            router=f"{name}.mlp.router.classifier",
            float32_router=True,
            correction=f"{name}.mlp.router.e_score_correction_bias",
            zero_experts=self.zero_expert_num or 0,
        )
        return ShortcutLayer(first, second, make.moe(mixture))

    def ignores(self, tensor: str) -> bool:
        return tensor.startswith("model.mtp.") or super().ignores(tensor)

    def __post_init__(self) -> None:
        super().__post_init__()
        # transformers ignores these three, so for other values there is nothing to match.
        if self.norm_topk_prob or not (self.mla_scale_q_lora and self.mla_scale_kv_lora):
            raise ValueError(
                "mla_scale_q_lora and mla_scale_kv_lora must be true, and norm_topk_prob false"
            )
