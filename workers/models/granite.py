"""Granite: Llama, with multipliers on the embedding, scores, residual branches and logits."""

from trunkline.workers.layers.attention import self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.rope import Positive
from trunkline.workers.models.decoder import Mixer, Model
from trunkline.workers.models.llama import Llama


class Granite(Llama, kw_only=True):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def attention(self, make: Factory, index: int) -> Mixer:
        return self_attention(
            make,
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
            embedding_scale=self.embedding_multiplier,
            stream_scale=m,
            logit_scale=1 / self.logits_scaling,
        )
