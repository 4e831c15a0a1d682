"""A vision-language checkpoint loads as text, with the logits of transformers' whole model."""

import pytest
import torch
import transformers

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.reference import BRIEF, load, scheduled_logits, sequences
from tests.harness.weights import contents, load_as_on_a_gpu
from tests.workers.models.test_loader import edit_config, edit_weights
from trunkline.shared.child import StartupError

TOWER = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
QWEN_TOWER = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=1, out_hidden_size=64)
SECTIONS = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
QWEN3_VL = {"rope_scaling": SECTIONS, "moe_intermediate_size": 48}
# The name of transformers' classes, the text's family and changes to its config, and the tower.
CASES = {
    "qwen3_5": ("Qwen3_5", "qwen3_5", {}, QWEN_TOWER),
    "qwen3_5_moe": ("Qwen3_5Moe", "qwen3_5_moe", {}, QWEN_TOWER),
    "qwen3_vl": ("Qwen3VL", "qwen3", QWEN3_VL, QWEN_TOWER),
    "qwen3_vl_moe": ("Qwen3VLMoe", "qwen3_moe", QWEN3_VL, QWEN_TOWER),
    "kimi_k25": ("Kimi_K25", "deepseek_v3", {"n_group": 1, "topk_group": 1}, TOWER),
    "mistral_small": ("Mistral3", "mistral", {}, TOWER),
    "ministral3": ("Mistral3", "ministral3", {"tie_word_embeddings": True}, TOWER),
    "llama4": ("Llama4", "llama4", {}, TOWER | dict(projector_input_dim=8, projector_output_dim=8)),
    "gemma3": ("Gemma3", "gemma3", {"final_logit_softcapping": None}, TOWER),
    "gemma4": ("Gemma4", "gemma4_moe", {"use_bidirectional_attention": "vision"}, TOWER),
}


def write(folder, case):
    """Returns the model that it has saved in `folder / "whole"`."""
    kind, family, changes, tower = CASES[case]
    source = tiny_checkpoint(folder / "text", family, tokenizer=None, **changes)
    text = transformers.AutoModelForCausalLM.from_pretrained(source)
    fields = text.config.to_dict() | {"pad_token_id": 0}
    if case.startswith("qwen3_vl"):
        del fields["model_type"]
    config = getattr(transformers, f"{kind}Config")(
        text_config=fields, vision_config=tower, tie_word_embeddings=fields["tie_word_embeddings"]
    )
    whole = getattr(transformers, f"{kind}ForConditionalGeneration")(config).eval()
    decoder = whole.language_model.model if case == "llama4" else whole.model.language_model
    decoder.load_state_dict(text.model.state_dict())
    whole.get_output_embeddings().load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder / "whole")
    return whole


@pytest.mark.parametrize("case", CASES)
def test_logits_match_the_whole_models(tmp_path, case):
    tokens, whole = sequences(512, BRIEF), write(tmp_path, case)
    with torch.inference_mode():
        expected = whole(input_ids=torch.from_numpy(tokens).long(), use_cache=False).logits
    keys, positions, logits = scheduled_logits(load(tmp_path / "whole"), tokens)
    torch.testing.assert_close(logits, expected[keys, positions], atol=1e-4, rtol=0)


def test_qwen3_vls_experts_may_be_transposed_as_they_were_published(tmp_path):
    def transpose(weights):
        stacks = [name for name in weights if ".experts." in name]
        assert [weights[name].shape for name in sorted(stacks)] == [(8, 64, 48), (8, 96, 64)] * 2
        weights |= {name: weights[name].mT.contiguous() for name in stacks}

    write(tmp_path, "qwen3_vl_moe")
    upright = contents(load_as_on_a_gpu(tmp_path / "whole").model)
    edit_weights(tmp_path / "whole", transpose)
    assert contents(load_as_on_a_gpu(tmp_path / "whole").model) == upright


def test_mistral_4_is_refused_by_name(tmp_path):
    folder = tiny_checkpoint(tmp_path, "deepseek_v3", tokenizer=None)
    edit_config(folder, architectures=["Mistral3ForConditionalGeneration"])
    with pytest.raises(StartupError, match="Mistral 4"):
        load(folder)
