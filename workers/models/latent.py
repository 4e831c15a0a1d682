"""The fields that the families with latent attention share."""

from trunkline.workers.layers.attention import Attention, Heads
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.latent import LatentAttention, Latents, latent_attention
from trunkline.workers.models.family import Family, Size


class LatentFamily(Family, kw_only=True):
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    attention_bias: bool = False

    @property
    def heads(self) -> Heads:
        """As RoPE sees them."""
        return Heads(self.num_attention_heads, 1, self.qk_rope_head_dim)

    @property
    def latents(self) -> Latents:
        features = self.qk_nope_head_dim + self.qk_rope_head_dim
        return Latents(
            heads=self.num_attention_heads,
            q_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            unrotated=self.qk_nope_head_dim,
            values=self.v_head_dim,
            rope=self.rope,
            interleaved=True,
            scale=features**-0.5 * self.rope.latent_score_scale(),
            bias=self.attention_bias,
        )

    def attention(self, make: Factory, index: int) -> LatentAttention | Attention:
        return latent_attention(make, f"model.layers.{index}.self_attn", index, self.latents)
