"""`trunkline.LLM`."""

import operator
import os
import random
import secrets
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from trunkline.bench.client import CHAT, Json, within_file_limit
from trunkline.bench.endpoint import Endpoint
from trunkline.offline.calls import Call, Job, Progress, call_for_each, call_once
from trunkline.offline.outputs import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    read_answer,
)
from trunkline.offline.params import LoRARequest, SamplingParams
from trunkline.server import Server

# Text, token ids, or a dictionary with `prompt` or `prompt_token_ids`.
Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]
Conversation: TypeAlias = Sequence[Mapping[str, Any]]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
Adapters: TypeAlias = LoRARequest | Sequence[LoRARequest | None] | None

_WAITING = 512  # sequences for each worker beyond those that it runs, so that it never idles
_TOKENIZING = 32  # prompts at once
_MODELS_OWN = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"


class _Prepared(NamedTuple):
    text: str | None
    ids: list[int]
    chat: Json | None = None  # only of a conversation with images, which ids cannot stand for


class LLM:
    """A model for a script, shaped as `vllm.LLM`.

        llm = LLM("Qwen/Qwen3-0.6B", max_model_len=8192)
        [result] = llm.generate("Rivers are", SamplingParams(temperature=0))

    Settings are those of `Server`, under our names or vLLM's. Its server ends when it is deleted.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, seed: int | None = 0, **settings: Any
    ) -> None:
        with ExitStack() as cleanup:
            own: dict[str, object] = {"host": "127.0.0.1", "api_key": secrets.token_hex()}
            own["data_dir"] = cleanup.enter_context(tempfile.TemporaryDirectory())
            if settings.get("enable_lora"):
                own["allowed_lora_dirs"] = "/"  # only this object has the key
            server = cleanup.enter_context(Server(model, **own | settings))
            self._address = Endpoint(server.base_url, server.api_key).address
            self._info = info = call_once(self._address, "/server_info")
            weakref.finalize(self, _end, cleanup.pop_all(), os.getpid())
        each = info["max_running_requests"] + min(info["max_queued_requests"], _WAITING)
        workers = (info["decode_workers"] or info["dp_size"]) * info["dp_attention_size"]
        self._at_once = within_file_limit(each * workers)
        self._seeds = random.Random(seed)
        self._adapters: dict[tuple[str, str], str] = {}  # the server's names, by name and path

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: Progress = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Continue each prompt. Without `sampling_params`, the model's own defaults apply."""
        listed = _listed(prompts)

        async def prepare(call: Call, index: int) -> _Prepared:
            if isinstance(prompt := _plain(listed[index]), list):
                return _Prepared(None, prompt)
            return _Prepared(prompt, (await call("/tokenize", {"prompt": prompt}))["tokens"])

        return self._complete(prepare, len(listed), sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: Progress = True,
        lora_request: Adapters = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer each conversation. Reasoning and calls stay in the text, as written."""
        listed: list[Any] = list(messages)
        if listed and isinstance(listed[0], Mapping):
            listed = [listed]
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }

        async def prepare(call: Call, index: int) -> _Prepared:
            body = options | {"messages": listed[index]}
            ids = (await call("/tokenize", body))["tokens"]
            text = (await call("/detokenize", {"tokens": ids}))["prompt"]
            return _Prepared(text, ids, body if _has_images(listed[index]) else None)

        return self._complete(prepare, len(listed), sampling_params, lora_request, use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
    ) -> list[EmbeddingRequestOutput]:
        listed, options = _listed(prompts), {"truncate_prompt_tokens": truncate_prompt_tokens}

        async def job(call: Call, index: int) -> EmbeddingRequestOutput:
            answer = await call("/v1/embeddings", options | {"input": _plain(listed[index])})
            vector = answer["data"][0]["embedding"]
            return EmbeddingRequestOutput(answer["id"], EmbeddingOutput(vector))

        return call_for_each(self._address, job, len(listed), self._at_once, use_tqdm, "Embedding")

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
    ) -> list[ScoringRequestOutput]:
        """Score one query against each document, or as many queries as documents, in pairs."""
        documents, queries = _listed(data_2), _listed(data_1)
        queries = _for_each(queries[0] if len(queries) == 1 else queries, len(documents), "data_1")

        async def job(call: Call, index: int) -> ScoringRequestOutput:
            pair = {"queries": _plain(queries[index]), "documents": _plain(documents[index])}
            answer = await call("/score", pair | {"truncate_prompt_tokens": truncate_prompt_tokens})
            return ScoringRequestOutput(answer["id"], ScoringOutput(answer["data"][0]["score"]))

        return call_for_each(self._address, job, len(documents), self._at_once, use_tqdm, "Scoring")

    def get_tokenizer(self) -> Any:
        """transformers' own, for this model."""
        from transformers import AutoTokenizer

        info, other = self._info, self._info["tokenizer_path"]
        where = {"revision": None if other else info["revision"], "cache_dir": info["download_dir"]}
        return AutoTokenizer.from_pretrained(other or info["model_path"], **where)

    def _complete(
        self, prepare: Job[_Prepared], count: int, given: Params, adapters: Adapters, bar: Progress
    ) -> list[RequestOutput]:
        """Every prompt is tokenized first, so that a bad one fails before any work is done."""
        params = _for_each(SamplingParams() if given is None else given, count, "sampling_params")
        names = [each and self._load(each) for each in _for_each(adapters, count, "lora_request")]
        seeds = [self._seeds.getrandbits(63) for _ in params]
        context, vocab_size = self._info["context_length"], self._info["vocab_size"]

        async def check(call: Call, index: int) -> tuple[_Prepared, int]:
            prompt = await prepare(call, index)
            if not 0 <= min(prompt.ids, default=0) <= max(prompt.ids, default=0) < vocab_size:
                raise ValueError(f"It has an id outside the vocabulary of {vocab_size:,}.")
            return prompt, _answer_length(len(prompt.ids), params[index], context)

        async def answer(call: Call, index: int) -> RequestOutput:
            (prompt, length), own = prompts[index], params[index]
            body = _fields(own, seeds[index]) | {"max_tokens": length, "lora_path": names[index]}
            if given is None:
                body |= dict.fromkeys(_MODELS_OWN)
            if prompt.chat:
                return read_answer(await _chat(call, body | prompt.chat, own), prompt.text, own)
            reply = await call("/v1/completions", body | {"prompt": prompt.ids})
            return read_answer(reply, prompt.text, own)

        prompts = call_for_each(self._address, check, count, _TOKENIZING, bar, "Tokenizing")
        at_once = -(-self._at_once * count // max(sum(each.n for each in params), 1))
        return call_for_each(self._address, answer, count, max(at_once, 1), bar, "Generating")

    def _load(self, adapter: LoRARequest) -> str:
        if (key := (adapter.lora_name, str(adapter.lora_path))) not in self._adapters:
            name, folder = f"adapter-{len(self._adapters)}", os.path.abspath(adapter.lora_path)
            call_once(self._address, "/load_lora_adapter", {"lora_name": name, "lora_path": folder})
            self._adapters[key] = name
        return self._adapters[key]


def _end(cleanup: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a fork does not own it
        cleanup.close()


def _listed(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed


def _for_each(given: Any, count: int, name: str) -> list[Any]:
    """One value stands for all prompts."""
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"`{name}` has {len(given):,} values for {count:,} prompts.")
    return list(given)


def _plain(prompt: Prompt) -> str | list[int]:
    if not isinstance(prompt, Mapping):
        return prompt if isinstance(prompt, str) else [*map(operator.index, prompt)]
    for key in prompt.keys() - {"prompt", "prompt_token_ids"}:
        way_out = "; give images to `chat`, as `image_url` parts" * (key == "multi_modal_data")
        raise ValueError(f"`{key}` is not supported{way_out}.")
    return _plain(prompt.get("prompt_token_ids", prompt.get("prompt", "")))


def _has_images(messages: Conversation) -> bool:
    contents = (each["content"] for each in messages if isinstance(each.get("content"), list))
    parts = (part for content in contents for part in content if isinstance(part, Mapping))
    return any("image" in part["type"] for part in parts)


def _answer_length(prompt: int, params: SamplingParams, context: int) -> int:
    """As in vLLM, an answer that reaches the context's end is cut there."""
    wanted = context if params.max_tokens is None else params.max_tokens
    if kept := params.truncate_prompt_tokens:
        room = context - (params.max_tokens or 1)
        prompt = min(prompt, kept if kept > 0 else room if room > 0 else context - 1)
    if not 0 < prompt < context:
        raise ValueError(
            f"It has {prompt:,} tokens, and may have 1 to {context - 1:,}, since this model's "
            f"maximum context length is {context:,}."
        )
    return min(wanted, context - prompt)


def _fields(params: SamplingParams, seed: int) -> Json:
    fields: Json = msgspec.to_builtins(params, str_keys=True, enc_hook=_from_numpy)
    return fields | {
        "seed": seed if params.seed is None else params.seed,
        "return_token_ids": True,
        "return_meta_info": params.logprobs is not None,
    }


def _from_numpy(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"`sampling_params` cannot hold a {type(value).__name__}.")


async def _chat(call: Call, body: Json, params: SamplingParams) -> Json:
    """That route parses an answer, so each choice's text is made again from its ids."""
    scores = {"logprobs": params.logprobs is not None, "top_logprobs": params.logprobs}
    answer = await call(CHAT, body | scores)
    for choice in answer["choices"]:
        ids, stop, keep = (
            choice["token_ids"],
            choice["matched_stop"],
            params.include_stop_str_in_output,
        )
        said = ids[:-1] if isinstance(stop, int) and not keep else ids
        request = {"tokens": said, "skip_special_tokens": params.skip_special_tokens}
        text = (await call("/detokenize", request))["text"]
        if isinstance(stop, str) and stop in text:
            text = text[: text.rindex(stop) + keep * len(stop)]
        choice["text"] = text
    return answer
