"""SmolLM2 through two gateways and two workers, against transformers in float32."""

import asyncio

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.conftest import SMOL

LENGTH = 12
QUESTIONS = [
    "What is the capital of France?",
    "Name a colour.",
    "Write hello in Chinese: 你好",
    "Say only yes.",
    "What is 12 + 30?",
    "def add(a, b):",
    "Who wrote Hamlet?",
    "Tell me a story about a fox who lived by the sea and wished to sail.",
]


@pytest.fixture(scope="module")
def reference():
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on busy cores, threads spend their time waiting for each other
    yield AutoTokenizer.from_pretrained(SMOL, padding_side="left"), model
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def expected(reference):
    """Each question's text, finish reason, prompt tokens and answer tokens."""
    tokenizer, model = reference
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    outputs = model.generate(**batch, max_new_tokens=LENGTH, do_sample=False)
    answers = {}
    for question, mask, output in zip(QUESTIONS, batch["attention_mask"], outputs, strict=True):
        ids = output[len(mask) :].tolist()
        stops = tokenizer.eos_token_id in ids
        ids = ids[: ids.index(tokenizer.eos_token_id) + 1] if stops else ids
        text = tokenizer.decode(ids, skip_special_tokens=True)
        answers[question] = (text, "stop" if stops else "length", int(mask.sum()), len(ids))
    assert {answer[1] for answer in answers.values()} == {"stop", "length"}
    return answers


async def ask(client, question, streamed):
    messages = [{"role": "user", "content": question}]
    fields = {"model": SMOL, "messages": messages, "temperature": 0, "max_tokens": LENGTH}
    if streamed:
        options = {"include_usage": True}
        async with client.chat.completions.stream(**fields, stream_options=options) as stream:
            await stream.until_done()
            reply = stream.current_completion_snapshot
    else:
        reply = await client.chat.completions.create(**fields)
    [choice], usage = reply.choices, reply.usage
    return (
        choice.message.content,
        choice.finish_reason,
        usage.prompt_tokens,
        usage.completion_tokens,
    )


@pytest.mark.parametrize(
    "asked",
    [
        [(QUESTIONS[0], False)],
        [(QUESTIONS[2], True)],
        [(q, s) for s in (0, 1) for q in QUESTIONS] * 2,
    ],
    ids=["alone", "alone and streamed", "among 32"],
)
def test_the_sdk_gets_the_greedy_text(smol_server, expected, asked):
    async def ask_all():
        url = f"{smol_server.url}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="-", max_retries=0) as client:
            return await asyncio.gather(*(ask(client, *one) for one in asked))

    assert asyncio.run(ask_all()) == [expected[question] for question, _ in asked]


def scores(reference, ids):
    with torch.inference_mode():
        return reference[1](torch.tensor([ids])).logits[0].log_softmax(-1)


def test_chat_logprobs_are_the_models(smol_server, reference):
    messages = [{"role": "user", "content": QUESTIONS[2]}]
    reply = smol_server.client.chat.completions.create(
        model=SMOL,
        messages=messages,
        max_tokens=6,
        temperature=1.5,
        seed=3,
        logprobs=True,
        top_logprobs=3,
        extra_body={"return_tokens_as_token_ids": True},
    )
    entries = reply.choices[0].logprobs.content
    prompt = reference[0].apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    ids = [int(entry.token.removeprefix("token_id:")) for entry in entries]
    rows = scores(reference, prompt + ids)[len(prompt) - 1 : -1]
    assert len(entries) == reply.usage.completion_tokens
    for entry, id_, row in zip(entries, ids, rows, strict=True):
        assert entry.logprob == pytest.approx(row[id_].item(), abs=2e-3)
        best = row.topk(3)
        assert [t.token for t in entry.top_logprobs] == [
            f"token_id:{k}" for k in best.indices.tolist()
        ]
        assert [t.logprob for t in entry.top_logprobs] == pytest.approx(
            best.values.tolist(), abs=2e-3
        )


def test_echo_scores_the_prompt_whatever_is_cached(smol_server, reference):
    prompt = (
        "The quick brown fox 🙂 jumps over the lazy dog, and then it runs far into the woods. " * 2
    )
    ids = reference[0].encode(prompt)
    wanted = scores(reference, ids)[range(len(ids) - 1), ids[1:]].tolist()
    create = smol_server.client.completions.create
    create(model=SMOL, prompt=prompt, max_tokens=1)  # fills the cache
    for source, length in ((prompt, 0), (ids, 2)):
        reply = create(
            model=SMOL, prompt=source, max_tokens=length, echo=True, logprobs=1, temperature=0
        )
        [choice] = reply.choices
        columns = choice.logprobs
        assert choice.text.startswith(prompt) and (choice.text == prompt) == (length == 0)
        assert (reply.usage.completion_tokens, choice.finish_reason) == (length, "length")
        assert len(columns.tokens) == len(ids) + length
        assert columns.token_logprobs[0] is None and columns.top_logprobs[0] is None
        assert columns.token_logprobs[1 : len(ids)] == pytest.approx(wanted, abs=2e-3)
        for token, offset in zip(columns.tokens, columns.text_offset, strict=True):
            assert token.startswith("bytes:") or choice.text.startswith(token, offset)
