"""The family that serves each of config.json's `architectures`."""

from collections.abc import Mapping

from trunkline.workers.models.deepseek_v2 import DeepseekV2
from trunkline.workers.models.deepseek_v3 import DeepseekV3
from trunkline.workers.models.deepseek_v32 import DeepseekV32
from trunkline.workers.models.family import Family
from trunkline.workers.models.gemma2 import Gemma2
from trunkline.workers.models.gemma3 import Gemma3
from trunkline.workers.models.gemma4 import Gemma4
from trunkline.workers.models.glm import Glm, Glm4
from trunkline.workers.models.glm4_moe import Glm4Moe
from trunkline.workers.models.glm4_moe_lite import Glm4MoeLite
from trunkline.workers.models.glm5 import Glm5
from trunkline.workers.models.gpt_oss import GptOss
from trunkline.workers.models.granite import Granite
from trunkline.workers.models.granite4 import Granite4
from trunkline.workers.models.granite_moe import GraniteMoe
from trunkline.workers.models.idefics3 import Idefics3
from trunkline.workers.models.lfm2 import Lfm2
from trunkline.workers.models.lfm2_moe import Lfm2Moe
from trunkline.workers.models.llama import Llama
from trunkline.workers.models.llama4 import Llama4
from trunkline.workers.models.longcat_flash import LongcatFlash
from trunkline.workers.models.minimax_m2 import MiniMaxM2
from trunkline.workers.models.mistral import Mistral
from trunkline.workers.models.mistral3 import Ministral3, Mistral3
from trunkline.workers.models.mixtral import Mixtral
from trunkline.workers.models.nemotron_h import NemotronH
from trunkline.workers.models.phi3 import Phi3
from trunkline.workers.models.qwen2 import Qwen2
from trunkline.workers.models.qwen2_5_vl import Qwen25Vl
from trunkline.workers.models.qwen3 import Qwen3
from trunkline.workers.models.qwen3_5 import Qwen35
from trunkline.workers.models.qwen3_5_moe import Qwen35Moe
from trunkline.workers.models.qwen3_moe import Qwen3Moe
from trunkline.workers.models.qwen3_next import Qwen3Next
from trunkline.workers.models.qwen3_vl import Qwen3Vl, Qwen3VlMoe
from trunkline.workers.models.smollm3 import SmolLM3

FAMILIES: Mapping[str, type[Family]] = {
    "DeepseekV2ForCausalLM": DeepseekV2,
    "DeepseekV32ForCausalLM": DeepseekV32,
    "DeepseekV3ForCausalLM": DeepseekV3,
    "Gemma2ForCausalLM": Gemma2,
    "Gemma3ForCausalLM": Gemma3,
    "Gemma3ForConditionalGeneration": Gemma3,
    "Gemma4ForCausalLM": Gemma4,
    "Gemma4ForConditionalGeneration": Gemma4,
    "Glm4ForCausalLM": Glm4,
    "Glm4MoeForCausalLM": Glm4Moe,
    "Glm4MoeLiteForCausalLM": Glm4MoeLite,
    "GlmForCausalLM": Glm,
    "GlmMoeDsaForCausalLM": Glm5,
    "GptOssForCausalLM": GptOss,
    "GraniteForCausalLM": Granite,
    "GraniteMoeForCausalLM": GraniteMoe,
    "GraniteMoeHybridForCausalLM": Granite4,
    "Idefics3ForConditionalGeneration": Idefics3,
    "KimiK25ForConditionalGeneration": DeepseekV3,
    "Kimi_K25ForConditionalGeneration": DeepseekV3,
    "Lfm2ForCausalLM": Lfm2,
    "Lfm2MoeForCausalLM": Lfm2Moe,
    "Llama4ForCausalLM": Llama4,
    "Llama4ForConditionalGeneration": Llama4,
    "LlamaForCausalLM": Llama,
    "LongcatFlashForCausalLM": LongcatFlash,
    "MiniMaxM2ForCausalLM": MiniMaxM2,
    "Ministral3ForCausalLM": Ministral3,
    "MinistralForCausalLM": Mistral,
    "Mistral3ForConditionalGeneration": Mistral3,
    "MistralForCausalLM": Mistral,
    "MixtralForCausalLM": Mixtral,
    "NemotronHForCausalLM": NemotronH,
    "Phi3ForCausalLM": Phi3,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen2_5_VLForConditionalGeneration": Qwen25Vl,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
    "Qwen3NextForCausalLM": Qwen3Next,
    "Qwen3VLForConditionalGeneration": Qwen3Vl,
    "Qwen3VLMoeForConditionalGeneration": Qwen3VlMoe,
    "Qwen3_5ForCausalLM": Qwen35,
    "Qwen3_5ForConditionalGeneration": Qwen35,
    "Qwen3_5MoeForCausalLM": Qwen35Moe,
    "Qwen3_5MoeForConditionalGeneration": Qwen35Moe,
    "SmolLM3ForCausalLM": SmolLM3,
    "SmolVLMForConditionalGeneration": Idefics3,
}
