"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and clamps."""

from trunkline.workers.kernels.interface import Routing
from trunkline.workers.layers.attention import Attention, self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.moe import Mixture
from trunkline.workers.layers.rope import Positive
from trunkline.workers.layers.stacking import Interleaved
from trunkline.workers.models.decoder import Mlp
from trunkline.workers.models.family import Family, LayerTypes, Size


class GptOss(Family, kw_only=True):
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: Size = 131_072
    rope_theta: Positive = 150_000.0
    attention_bias: bool = True
    sliding_window: Size | None = 128
    layer_types: LayerTypes | None = None
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: Positive = 7.0

    def attention(self, make: Factory, index: int) -> Attention:
        if self.layer_types is None:
            slides = index % 2 == 0
        else:
            slides = self.layer_types[index] == "sliding_attention"
        return self_attention(
            make,
            f"model.layers.{index}.self_attn",
            index,
            self.heads,
            rope=self.rope,
            window=self.sliding_window if slides else None,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            sinks=True,
        )

    def mlp(self, make: Factory, index: int) -> Mlp:
        name = f"model.layers.{index}.mlp"
        return make.moe(
            Mixture(
                experts=self.num_local_experts,
                size=self.intermediate_size,
                layout=Interleaved(
                    f"{name}.experts", self.swiglu_alpha, up_offset=1.0, limit=self.swiglu_limit
                ),
                routing=Routing(self.num_experts_per_tok, renormalize=True),
                router=f"{name}.router",
                router_bias=True,
            )
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_per_layer("layer_types", self.layer_types)
        if self.rope_parameters is None:
            self.rope_parameters = {
                "rope_type": "yarn",
                "factor": 32.0,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            }
