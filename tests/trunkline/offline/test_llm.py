"""`trunkline.LLM`, on the server that the example starts."""

import asyncio
import contextlib
import gc
import io
import os
import runpy
import signal
import subprocess
import sys
import threading
import weakref
from unittest import mock

import numpy as np
import psutil
import pytest
from tqdm import tqdm

from tests.harness.adapters import Merged
from tests.harness.engine_cases import Reference
from tests.harness.pooling import tiny_encoder, tokenize
from tests.harness.server import ROOT, wait_until
from trunkline import LLM, LoRARequest, SamplingParams, ServerError, StructuredOutputsParams
from trunkline.offline.calls import call_once

GREEDY = SamplingParams(temperature=0, max_tokens=5)
QUESTION = [{"role": "user", "content": "Name a river."}]
# A queue that a few prompts overrun.
SMALL = {"TRUNKLINE_MAX_RUNNING_REQUESTS": "4", "TRUNKLINE_MAX_QUEUED_REQUESTS": "4"}


@pytest.fixture(scope="module")
def example(tiny_model):
    """Its variables, and what it printed."""
    before, printed = set(psutil.Process().children()), io.StringIO()
    more = SMALL | {"TRUNKLINE_ALLOWED_LORA_DIRS": "/", "TRUNKLINE_TOKENIZER_WORKER_NUM": "1"}
    with (
        mock.patch.object(sys, "argv", ["offline.py", str(tiny_model)]),
        mock.patch.dict("os.environ", more | {"TRUNKLINE_CPU_THREADS": "1"}),
        contextlib.redirect_stdout(printed),
    ):
        names = runpy.run_path(str(ROOT / "examples/offline.py"))
    [server] = set(psutil.Process().children()) - before
    yield names, printed.getvalue()
    names.clear()
    gc.collect()
    assert not server.is_running()


@pytest.fixture
def llm(example):
    return weakref.proxy(example[0]["llm"])


def test_a_script_for_vllm_runs(example):
    lines = example[1].splitlines()
    assert [line.split("'")[1] for line in lines[:3]] == example[0]["prompts"]
    assert [line[:8] for line in lines[3:]] == ["Answer 0", "Answer 1"]


def test_results_have_transformers_tokens_and_logprobs(llm, tiny_model):
    reference, tokenizer = Reference(tiny_model, 1e-3), llm.get_tokenizer()
    ids = tokenizer("Rivers are").input_ids
    params = SamplingParams(temperature=0, logprobs=2, prompt_logprobs=1)
    forms = ["Rivers are", {"prompt": "Rivers are"}, {"prompt_token_ids": np.array(ids)}, ids]
    for result in llm.generate(forms, params):
        [answer] = result.outputs
        scores = reference.logits(ids + answer.token_ids).log_softmax(1)[:-1]
        assert (result.prompt_token_ids, result.prompt_logprobs[0]) == (ids, None)
        assert answer.token_ids == scores[-16:].argmax(1).tolist()
        assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)
        assert answer.cumulative_logprob == pytest.approx(
            scores[-16:].amax(1).sum().item(), abs=1e-2
        )
        for row, entries in zip(scores, result.prompt_logprobs[1:] + answer.logprobs, strict=True):
            for id_, entry in entries.items():
                assert entry.logprob == pytest.approx(row[id_].item(), abs=1e-3)
                assert entry.rank == pytest.approx((row >= row[id_]).sum().item(), rel=0.01)


def test_chat_continues_what_the_template_renders(llm):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    render = llm.get_tokenizer().apply_chat_template
    text = render(QUESTION, tools=tools, add_generation_prompt=True, tokenize=False)
    [result], [plain] = llm.chat(QUESTION, GREEDY, tools=tools), llm.generate(text, GREEDY)
    assert (result.prompt, result.outputs) == (text, plain.outputs)


def test_each_prompt_may_have_its_own_params(llm):
    [free] = llm.generate("Hi", GREEDY)
    third, choice = free.outputs[0].token_ids[2], StructuredOutputsParams(choice=["yes", "no"])
    params = [
        SamplingParams(temperature=0, stop_token_ids=[np.int64(third)]),
        SamplingParams(3, structured_outputs=choice),
        SamplingParams(max_tokens=None, ignore_eos=True, logit_bias={7: 100}),
        SamplingParams(max_tokens=2, truncate_prompt_tokens=-1),
    ]
    stopped, chosen, filled, cut = llm.generate(["Hi", "Hi", [5] * 1021, [5] * 2000], params)
    assert (stopped.outputs[0].finish_reason, stopped.outputs[0].stop_reason) == ("stop", third)
    assert [(a.text in ("yes", "no"), a.stop_reason) for a in chosen.outputs] == [(True, None)] * 3
    assert (filled.outputs[0].token_ids, len(cut.prompt_token_ids)) == ([7] * 3, 1022)


def test_an_adapter_is_loaded_when_first_asked_for(llm, tiny_model, tmp_path):
    base, prompt = Reference(tiny_model, 1e-3), [20, 30, 40]
    tuned = Merged(base, tmp_path / "tuned", r".*\.(q|up)_proj")
    adapters = [LoRARequest("tuned", 1, str(tuned.folder)), None]
    results = llm.generate([prompt] * 2, GREEDY, lora_request=adapters)
    for model, result in zip((tuned, base), results, strict=True):
        ids = result.outputs[0].token_ids
        assert ids == model.logits(prompt + ids)[2:-1].argmax(1).tolist()
    assert results[0].outputs != results[1].outputs


def test_an_encoder_embeds_and_scores(tmp_path):
    model, texts = tiny_encoder(tmp_path), ["A river", "A mountain", "Tea"]
    llm = LLM(
        model=tmp_path, pooler_config={"pooling_type": "CLS"}, cpu_threads=1, tokenizer_worker_num=1
    )
    vectors = np.array([result.outputs.embedding for result in llm.embed(texts)])
    first = model(**tokenize(tmp_path, texts[0])).last_hidden_state[0, 0].detach().numpy()
    assert vectors[0] == pytest.approx(first / np.linalg.norm(first), abs=1e-4)
    scores = [result.outputs.score for result in llm.score(texts[0], texts)]
    assert scores == pytest.approx(vectors @ vectors[0], abs=1e-4)


def test_more_prompts_than_the_queue_holds_come_back_in_order_even_inside_a_loop(llm):
    async def notebook():
        params = [SamplingParams(1 + k % 7 // 6 * 5, max_tokens=1 + k % 3) for k in range(100)]
        return llm.generate([[10 + k] for k in range(100)], params)

    results = asyncio.run(notebook())
    assert [result.prompt_token_ids for result in results] == [[10 + k] for k in range(100)]
    assert llm.generate([]) == []


def test_an_interrupt_aborts_what_is_running(llm, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def load():
        return call_once(llm._address, "/load")["server_load"]

    def interrupt():
        wait_until(load)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["Hi"] * 100, SamplingParams(max_tokens=None, ignore_eos=True))
    wait_until(lambda: not load())


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([5] * 1024, "maximum context length"),
        ([10**6], "vocabulary"),
        ("", "0 tokens"),
        (None, "NoneType"),
        ({"prompt": "Hi", "multi_modal_data": {}}, "multi_modal_data"),
    ],
)
def test_a_bad_prompt_is_named_by_its_index_before_any_is_answered(llm, prompt, cause):
    def bar(desc, **_):
        assert desc == "Tokenizing"
        return tqdm(disable=True)

    with pytest.raises(ValueError, match=f"Prompt 2: .*{cause}"):
        llm.generate(["Hi", "Hi", prompt, "Hi"], GREEDY, use_tqdm=bar)


def test_what_is_lacking_is_named(llm, tiny_model):
    with pytest.raises(TypeError, match="logits_processors"):
        SamplingParams(logits_processors=[])
    with pytest.raises(ValueError, match="2 values for 1 prompts"):
        llm.generate("Hi", [GREEDY] * 2)
    with pytest.raises(ValueError, match="--is-embedding"):
        llm.embed("Hi")
    with pytest.raises(ServerError, match=r"cpu.offload.gb"):
        LLM(tiny_model, cpu_offload_gb=4)


def test_importing_the_package_stays_light():
    code = "import sys, trunkline; assert not {'asyncio', 'numpy', 'tqdm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
