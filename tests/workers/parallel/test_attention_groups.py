"""Data-parallel attention on real ranks, against transformers."""

import json

import pytest
from safetensors.torch import load_file

from tests.harness.checkpoints import FAMILIES, tiny_checkpoint
from tests.harness.drafting import predicting_checkpoint
from tests.harness.engine import settings_of
from tests.harness.ranks import run_ranks
from tests.harness.reference import CPU
from tests.harness.tokenizer import write_byte_tokenizer
from tests.harness.vision_checkpoints import tiny_vision_checkpoint
from tests.workers.parallel import attention_rank
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.models.loader import load_model
from trunkline.workers.parallel.group import Group

SMALL = dict(max_total_tokens=2048, chunked_prefill_size=23, max_running_requests=4)
WHOLE = dict(enable_expert_parallel=True)
NEXTN = dict(speculative_algorithm="NEXTN", speculative_num_steps=3)
# By family and a word: the case, and settings.
USUAL = {
    "llama-dense": ("uneven", {}),
    "qwen3_next-hybrid": ("uneven", dict(overlap=True)),
    "deepseek_v3-drafts": ("drafts", WHOLE | NEXTN),
    "qwen3_moe-adapters": ("adapters", WHOLE | dict(enable_lora=True, max_lora_rank=8)),
}
MORE = {
    **{f"{name}-slices": ("uneven", {}) for name in FAMILIES},
    **{f"{name}-whole": ("uneven", WHOLE | dict(overlap=True)) for name in FAMILIES},
    "glm4_moe-drafts": ("drafts", NEXTN | dict(overlap=True)),
    "mixtral-ngram": ("drafts", dict(speculative_algorithm="NGRAM")),
    "mixtral-standalone": ("drafts", WHOLE | dict(speculative_algorithm="STANDALONE")),
    "mixtral-routes": ("routes", dict(enable_return_routed_experts=True)),
    "mixtral-generic": ("uneven", WHOLE | dict(model_impl="transformers")),
    "qwen3_vl_moe-images": ("images", dict(chunked_prefill_size=40)),
}


def pytest_generate_tests(metafunc):
    sweep = metafunc.config.getoption("sweep") > 1
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", USUAL | MORE if sweep else USUAL)
    metafunc.parametrize("seen", [2, 4] if sweep else [2], indirect=True)


@pytest.fixture(scope="module")
def seen(request, tmp_path_factory):
    """By case, what each of so many ranks saw."""
    tokenizer = write_byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    folder, cases, seen = tmp_path_factory.mktemp("groups"), {}, {}
    for name, (case, values) in (USUAL | MORE).items():
        if name not in USUAL and request.config.getoption("sweep") == 1:
            continue
        family, algorithm = name.partition("-")[0], values.get("speculative_algorithm")
        if case == "images":
            tiny_vision_checkpoint(folder / name, family)
        elif algorithm == "NEXTN":
            served, _ = predicting_checkpoint(folder / f"{name}.all", family, tokenizer=tokenizer)
            served.rename(folder / name)
        else:
            tiny_checkpoint(folder / name, family, tokenizer=tokenizer)
        if algorithm == "STANDALONE":
            values = values | dict(speculative_draft_model_path=str(folder / name))
        cases[name] = case, SMALL | values
    for first in range(0, len(cases), 16):  # the ranks have a time limit
        some = dict([*cases.items()][first : first + 16])
        (folder / "cases.json").write_text(json.dumps(some))
        ranks = run_ranks(attention_rank, request.param, folder)
        seen |= {name: [rank[name] for rank in ranks] for name in some}
    return seen


def test_each_group_answers_as_transformers_does(seen, case):
    assert [rank["failure"] for rank in seen[case] if rank["failure"]] == []


def test_a_rank_holds_its_share_of_the_experts_and_its_groups_of_the_rest(seen, tmp_path):
    """Counted from the checkpoint, in which an expert's tensors bear its number."""
    held = [rank["held"] for rank in seen["qwen3_moe-adapters"]]
    folder = tiny_checkpoint(tmp_path / "m", "qwen3_moe", tokenizer=write_byte_tokenizer(tmp_path))
    tensors = load_file(folder / "model.safetensors")
    experts = sum(each.nbytes for name, each in tensors.items() if ".experts." in name)
    settings = settings_of(folder).model
    whole = load_model(folder, settings, CPU, PlainKernels(), Group.single()).parameters.nbytes
    if len(held) == 2:
        assert sum(held) == 2 * whole - experts
    assert max(held) < whole
