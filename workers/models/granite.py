"""Granite: Llama, with multipliers on the embedding, scores, residual branches and logits."""

from workers.layers.factory import Factory
from workers.layers.parts import Attention
from workers.layers.rope import Positive
from workers.models.decoder import Mlp, Model
from workers.models.family import Size
from workers.models.llama import Llama


class Granite(Llama, kw_only=True):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def attention(self, make: Factory, index: int) -> Attention:
        return make.attention(
            f"model.layers.{index}.self_attn",
            index,
            self.heads,
            rope=self.rope if self.rotates() else None,
            scale=self.attention_multiplier,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
        )

    def rotates(self) -> bool:
        return True

    def build(self, make: Factory) -> Model:
        # Granite adds m * branch to the stream h. We carry h / m and add the bare branch. Only
        # norms read the stream, and norm(h, eps) = norm(h / m, eps / m^2), so the multiplier
        # costs no operation and no rounding of the weights.
        m = self.residual_multiplier
        return self.decoder(
            make,
            eps=self.rms_norm_eps / m**2,
            embedding_scale=self.embedding_multiplier / m,
            logit_scale=1 / self.logits_scaling,
        )


class Granite4(Granite, kw_only=True):
    """The dense, attention-only models of the class that also has Mamba layers and experts."""

    shared_intermediate_size: Size = 1024
    position_embedding_type: str | None = None
    num_local_experts: int | None = 8
    layer_types: list[str] | None = None
    layers_block_type: list[str] | None = None  # another name for it

    def mlp(self, make: Factory, index: int) -> Mlp:
        name = f"model.layers.{index}.shared_mlp"
        return make.fused_mlp(
            f"{name}.input_linear", f"{name}.output_linear", self.shared_intermediate_size
        )

    def rotates(self) -> bool:
        return self.position_embedding_type == "rope"

    def __post_init__(self) -> None:
        super().__post_init__()
        kinds = self.layer_types or self.layers_block_type or ["mamba"]
        if not set(kinds) <= {"attention", "full_attention"}:
            raise ValueError("it has Mamba layers; only attention-only Granite models are served")
        if self.num_local_experts:
            raise ValueError("it has experts; only dense Granite 4 models are served")
