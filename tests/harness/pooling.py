"""Tiny pooling checkpoints, and a real gateway and worker for one in this process."""

import asyncio
import json
import shlex
import tempfile
import threading
from collections import namedtuple
from contextlib import ExitStack, closing, contextmanager

import httpx
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, processors

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.flags import read
from tests.harness.server import wait_until
from tests.harness.tokenizer import TEMPLATE, write_byte_tokenizer
from trunkline.gateway.app import build_app, error_body
from trunkline.gateway.http.edge import Edge
from trunkline.shared.launch import GatewayLaunch, WorkerLaunch
from trunkline.shared.metrics import GatewayMetrics
from trunkline.shared.pooling import read_pooling
from trunkline.workers.build_pooling import build_pooling
from trunkline.workers.link import Link
from trunkline.workers.loop import StepLoop
from trunkline.workers.parallel.group import Group
from trunkline.workers.parallel.rpc import RankRPC

START, END = 256, 257
TEXTS = ["a", "Pooling, in short.", "héllo wörld " * 5, "ab!cd" * 17, "The end"]
_SIZES = dict(vocab_size=258, hidden_size=64, num_hidden_layers=3, num_attention_heads=2)
_ENCODERS = {
    "Bert": dict(intermediate_size=96),
    "DistilBert": dict(hidden_dim=96),
    "ModernBert": dict(
        intermediate_size=96,
        local_attention=16,
        global_attn_every_n_layers=2,
        classifier_pooling="mean",
        **dict.fromkeys(["bos_token_id", "cls_token_id"], START),
        **dict.fromkeys(["eos_token_id", "sep_token_id"], END),
    ),
    "Roberta": dict(intermediate_size=96, type_vocab_size=1),
    "XLMRoberta": dict(intermediate_size=96, type_vocab_size=1, hidden_act="gelu_new"),
}


def write_json(folder, name, value):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(value))


def tiny_encoder(folder, family="Bert", head="Model", **fields):
    """Returns transformers' model, which it has saved. `!` is the padding token."""
    import transformers

    fields = _SIZES | _ENCODERS[family] | dict(max_position_embeddings=130, pad_token_id=0) | fields
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**fields)
    model = getattr(transformers, family + head)(config).eval()
    for name, each in model.named_parameters():
        noise, scales = torch.randn_like(each), name.lower().endswith("norm.weight")
        each.data = noise * each.shape[-1] ** -0.5 if each.dim() > 1 else 0.3 * noise + scales
    model.save_pretrained(folder)

    tokenizer = Tokenizer.from_file(str(write_byte_tokenizer(folder, "") / "tokenizer.json"))
    second = "$B:1 <|end|>:1" if family == "Bert" else "<|end|> $B <|end|>"
    pair = f"<|start|> $A <|end|> {second}"
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|start|> $A <|end|>", pair, [("<|start|>", START), ("<|end|>", END)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


def tiny_decoder(folder, family="qwen3", architecture=None, template=TEMPLATE, **fields):
    """Returns transformers' language model. With a `num_labels`, also the `score` that it saved."""
    from transformers import AutoModelForCausalLM

    folder.mkdir(parents=True, exist_ok=True)
    tiny_checkpoint(folder, family, tokenizer=None, **{"max_position_embeddings": 512} | fields)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    write_byte_tokenizer(folder, template)
    if architecture:
        config, weights = model.config, load_file(folder / "model.safetensors")
        weights = {name: each.clone() for name, each in weights.items() if "lm_head" not in name}
        if "num_labels" in fields:
            model.score = torch.nn.Linear(config.hidden_size, config.num_labels, bias=False)
            weights["score.weight"] = model.score.weight.detach()
        else:
            weights = {name.removeprefix("model."): each for name, each in weights.items()}
        save_file(weights, folder / "model.safetensors")
        written = json.loads((folder / "config.json").read_text())
        write_json(folder, "config.json", written | {"architectures": [architecture]})
    return model


def write_modules(folder, *modules, package="sentence_transformers.models"):
    """Each module is its class's name and its config.json, if it has one."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": f"{package}.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        listed.append({"idx": index, "path": f"{index}_{kind}", "type": f"{package}.{kind}"})
        if config:
            write_json(folder, f"{index}_{kind}/config.json", config)
    write_json(folder, "modules.json", listed)


def tokenize(folder, text, pair=None, **truncation):
    """The arguments of transformers' models."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if truncation:
        tokenizer.enable_truncation(**truncation)
    encoding = tokenizer.encode(text, pair)
    types = {"token_type_ids": torch.tensor([encoding.type_ids])} if any(encoding.type_ids) else {}
    return {"input_ids": torch.tensor([encoding.ids]), **types}


def pooled(hidden, mode, skipped=0):
    """sentence-transformers' modes, of one text's [tokens, hidden]."""
    weights, kept = torch.arange(1.0, len(hidden) + 1)[skipped:, None], hidden[skipped:]
    return {
        "cls": kept[0],
        "lasttoken": kept[-1],
        "max": kept.amax(0),
        "mean": kept.mean(0),
        "mean_sqrt_len_tokens": kept.sum(0) / len(kept) ** 0.5,
        "weightedmean": (kept * weights).sum(0) / weights.sum(),
    }[mode]


Worker = namedtuple("Worker", "engine stop")


class Served:
    def __init__(self, loop, client, workers):
        self.workers, self.engine = workers, workers[0].engine
        self._loop, self._client = loop, client

    def send(self, path, body=None, **headers):
        """A future of the reply."""
        method = "GET" if body is None else "POST"
        request = self._client.request(method, path, json=body, headers=headers)
        return asyncio.run_coroutine_threadsafe(request, self._loop)

    def post(self, path, **body):
        reply = self.send(path, body).result(120)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def error(self, path, status=400, **body):
        reply = self.send(path, body).result(120)
        assert reply.status_code == status, reply.text
        return reply.json()["error"]

    def vectors(self, texts, **body):
        return [torch.tensor(x["data"]) for x in self.post("/pooling", input=texts, **body)["data"]]


@contextmanager
def _running(target, stop):
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop()
        thread.join()


def _start_worker(stack, launch):
    with torch.inference_mode():
        pooling = read_pooling(launch.model_folder, launch.settings)
        engine, info = build_pooling(launch, pooling, RankRPC(Group.single()))
    link = stack.enter_context(closing(Link(launch.endpoint, launch.settings.pool, info)))
    steps = StepLoop(engine, link, drain_timeout=0)
    run = torch.inference_mode()(steps.run)
    stack.enter_context(_running(run, lambda: (steps.drain(), link.wake())))
    return Worker(engine, stack.close)


@contextmanager
def served(folder, flags="", device="cpu", others=()):
    """`others` are the folders of more workers."""
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        settings = read(f"{shlex.quote(str(folder))} --data-dir {scratch} {flags}")
        launches = [
            WorkerLaunch(settings, str(each), index, f"ipc://{scratch}/{index}", device=device)
            for index, each in enumerate([folder, *others])
        ]
        urls, metrics = tuple(launch.endpoint for launch in launches), GatewayMetrics()
        launch = GatewayLaunch(settings, str(folder), 0, urls, metrics_folder=scratch)
        app = build_app(launch, metrics)
        workers = [_start_worker(stack.enter_context(ExitStack()), each) for each in launches]
        loop, pool = stack.enter_context(closing(asyncio.new_event_loop())), app.state.pool
        stack.enter_context(
            _running(loop.run_forever, lambda: loop.call_soon_threadsafe(loop.stop))
        )
        asyncio.run_coroutine_threadsafe(pool.start(), loop).result()
        stack.callback(lambda: asyncio.run_coroutine_threadsafe(pool.close(), loop).result())
        wait_until(lambda: pool.ready_workers == len(workers))
        transport = httpx.ASGITransport(Edge(app, settings.server, metrics, error_body))
        client = httpx.AsyncClient(transport=transport, base_url="http://gateway")
        yield Served(loop, client, workers)
