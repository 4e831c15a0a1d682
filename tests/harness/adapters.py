"""Random adapters that `peft` itself writes, and `peft` as their reference."""

import copy
import json
import re

import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from tests.harness.engine import generate, job
from tests.harness.engine_cases import Reference
from trunkline.shared.adapters import CONFIG_FILE, WEIGHTS_FILE, identify

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
SEVEN = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
# Between them: a part chunk of ranks and several chunks, and fused projections with parts missing.
WIDE = dict(r=8, lora_alpha=16, target_modules=SEVEN)
ODD = dict(
    r=20,
    lora_alpha=7,
    use_rslora=True,
    target_modules=["q_proj", "v_proj", "up_proj"],
    rank_pattern={"v_proj": 3, r"layers\.1\..*\.q_proj": 32},
    alpha_pattern={"model.layers.0.mlp.up_proj": 2.5},
)


class Tuned(Reference):
    """Writes an adapter for the reference's model, and answers as `peft` does with those files."""

    def __init__(self, base, folder, config, *, seed=0, dtype=torch.float32):
        import peft

        torch.manual_seed(seed)
        config = peft.LoraConfig(**{"init_lora_weights": False} | config)
        peft.get_peft_model(copy.deepcopy(base.model), config).to(dtype).save_pretrained(
            folder, save_embedding_layers=False
        )
        self.model = peft.PeftModel.from_pretrained(copy.deepcopy(base.model), folder)
        self.vocab, self.tolerance = base.vocab, base.tolerance
        self.folder = folder

    @property
    def adapter(self):
        return identify(self.folder.name, str(self.folder))[0]


class Merged(Tuned):
    """Needs no `peft`: it adds a random adapter to the weights of the layers that match."""

    def __init__(self, base, folder, pattern, rank=8):
        self.model, self.folder = copy.deepcopy(base.model), folder
        self.vocab, self.tolerance = base.vocab, base.tolerance
        rng, tensors = torch.Generator().manual_seed(0), {}
        for name, layer in self.model.named_modules():
            if re.fullmatch(pattern, name):
                outputs, inputs = layer.weight.shape
                a = torch.randn(rank, inputs, generator=rng) * inputs**-0.5
                b = torch.randn(outputs, rank, generator=rng) * 0.5 * rank**-0.5
                layer.weight.data += b @ a
                tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
        folder.mkdir()
        save_file(tensors, folder / WEIGHTS_FILE)
        (folder / CONFIG_FILE).write_text(json.dumps({"r": rank, "lora_alpha": rank}))


def job_for(reference, prompt, max_tokens=8, **options):
    adapter = reference.adapter if isinstance(reference, Tuned) else None
    return replace(job(prompt, max_tokens, **options), adapter=adapter)


def assert_mixed_batch(engine, references, lengths=(70, 1, 33)):
    """Each model gets the same prompts, so one that took another's pages or slot would differ."""
    cases = [(each, each.prompt(n, n)) for n in lengths for each in references]
    jobs = [job_for(each, prompt, 4 + n, logprobs=2) for n, (each, prompt) in enumerate(cases)]
    answers = generate(engine, jobs)
    for n, ((reference, prompt), answer) in enumerate(zip(cases, answers, strict=True)):
        assert len(answer.tokens) == 4 + n, answer.end
        reference.assert_greedy(prompt, answer)
    first = [each.logits(cases[0][1]) for each in references]
    assert all((other - first[0]).abs().max() > 4 * references[0].tolerance for other in first[1:])
    return answers
