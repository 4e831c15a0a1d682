"""A trainer against two gateways and two workers. The tests run in order, on one server."""

import functools
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from examples import policy_gradient
from tests.harness.server import Server, free_port, wait_until

PROMPT = [*range(20), *range(20)]
RANKS = int(os.environ.get("TEST_TP_SIZE", 1))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The served model's, and two with other weights."""
    first, *others = folders = [tmp_path_factory.mktemp("model") for _ in range(3)]
    policy_gradient.write_model(first)
    template = {"chat_template": "{{ messages[-1].content }}"}
    (first / "tokenizer_config.json").write_text(json.dumps(template))
    for folder in others:
        (folder / "config.json").write_text((first / "config.json").read_text())
        noisy = {n: t + torch.randn_like(t) / 10 for n, t in weights(first).items()}
        save_file(noisy, folder / "model.safetensors", {"format": "pt"})
    return folders


@pytest.fixture(scope="module")
def server(folders):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # or the trainer's idle ones spin on the workers' cores
    flags = "--device cpu --dp-size 2 --tokenizer-worker-num 2 --load-balance-method round_robin"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        with Server(folders[0], *flags.split(), "--tp", RANKS) as server:
            server.http = [httpx.Client(base_url=url, timeout=120) for url in server.gateway_urls()]
            wait_for(server, "ready", "ready")
            yield server
    torch.set_num_threads(threads)


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as threads:
        yield threads


def weights(folder):
    return load_file(folder / "model.safetensors")


def post(server, path, status=200, gateway=0, **body):
    reply = server.http[gateway].post(path, json=body or None)
    assert reply.status_code == status, reply.text
    return reply.json()


def get(server, path):
    return server.http[0].get(path).json()


def wait_for(server, *states):
    def reached():
        views = [http.get("/admin/workers").json()["workers"] for http in server.http]
        return all(sorted(w["state"] for w in view) == [*states] for view in views) and views[0]

    return wait_until(reached, f"workers that are {states}", 120)


def question(tokens):
    sampling = {"max_new_tokens": tokens, "temperature": 0}
    return dict(input_ids=PROMPT, sampling_params=sampling, return_logprob=True)


def ask(server, tokens=2, gateway=0):
    return post(server, "/generate", gateway=gateway, **question(tokens))


@functools.cache
def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def assert_written_by(folder, answer, start=0, end=None):
    ids = torch.tensor(PROMPT + answer["output_ids"])
    with torch.no_grad():
        logits = reference(folder)(ids[None]).logits[0, :-1]
    expected = logits.log_softmax(-1).gather(1, ids[1:, None])[len(PROMPT) - 1 :, 0]
    served = [value for value, *_ in answer["meta_info"]["output_token_logprobs"]]
    assert served[start:end] == pytest.approx(expected[start:end].tolist(), abs=1e-3)


def assert_serves(server, folder, version):
    """Each worker, through each gateway."""
    for gateway in (0, 0, 1, 1):
        answer = ask(server, gateway=gateway)
        assert answer["meta_info"]["weight_version"] == version
        assert_written_by(folder, answer)


def load(server, folder, version, **body):
    body |= dict(model_path=str(folder), weight_version=version)
    return post(server, "/update_weights_from_disk", **body)


def running(server, threads, tokens):
    """An answer that has begun."""
    body = question(tokens) | {"stream": True}
    request = server.http[1].build_request("POST", "/generate", json=body)
    frames = filter(None, server.http[1].send(request, stream=True).iter_lines())
    next(frames)
    return threads.submit(lambda: json.loads([*frames][-2].removeprefix("data: ")))


@contextmanager
def sglang_group(server, threads):
    """Made with the calls of torch's that SGLang's trainers use."""
    size, port = 1 + get(server, "/get_world_size")["world_size"], free_port()
    info = dict(master_address="127.0.0.1", master_port=port, rank_offset=1, world_size=size)
    info |= dict(backend="gloo", group_name="g")
    joined = threads.submit(post, server, "/init_weight_transfer_engine", init_info=info)
    store = dist.PrefixStore("g", next(dist.rendezvous(f"tcp://127.0.0.1:{port}", 0, size))[0])
    make = dist.distributed_c10d._new_process_group_helper
    timeout = dist.constants.default_pg_timeout
    group, _ = make(size, 0, [], dist.Backend("gloo"), store, group_name="g", timeout=timeout)
    joined.result()
    try:
        yield group
    finally:
        world = dist.distributed_c10d._world
        for registry in (world.pg_map, world.pg_names, world.pg_backend_config, world.pg_to_tag):
            registry.pop(group)
        world.tags_to_pg.clear()
        dist.distributed_c10d._unregister_process_group("g")


def described(tensors, types="dtype_names"):
    shapes, dtypes = [t.shape for t in tensors.values()], ["float32"] * len(tensors)
    return {"names": [*tensors], types: dtypes, "shapes": shapes, "group_name": "g"}


def test_the_examples_reward_rises_and_its_logprobs_match(server, folders):
    rewards, gaps = zip(*policy_gradient.train(server.url, folders[0], 10), strict=True)
    assert rewards[-1] > rewards[0] + 0.15 and max(gaps) < 1e-3


def test_two_updates_at_once_leave_one_version_which_every_dialect_names(server, folders, threads):
    calls = [threads.submit(load, server, folders[n + 1], f"v{n + 1}", gateway=n) for n in (0, 1)]
    assert [call.result()["left_out"] for call in calls] == [{}, {}]
    version = ask(server)["meta_info"]["weight_version"]
    assert_serves(server, folders[int(version[1])], version)
    chat = dict(model="default", messages=[{"role": "user", "content": "hi"}], max_tokens=2)
    frames = server.http[0].post("/v1/chat/completions", json=chat | {"stream": True}).text
    last = json.loads(frames.split("data: ")[-2])
    named = [
        last["choices"][0]["weight_version"],
        post(server, "/v1/chat/completions", **chat)["metadata"]["weight_version"],
        post(server, "/v1/messages", **chat)["weight_version"],
        post(server, "/v1/responses", input="hi", max_output_tokens=16)["weight_version"],
        get(server, "/model_info")["weight_version"],
    ]
    assert named == [version] * 5


def test_an_update_lets_answers_finish_unless_they_are_kept_or_aborted(server, folders, threads):
    load(server, folders[1], "a")
    answer = running(server, threads, 100)
    load(server, folders[2], "b")
    assert answer.result()["meta_info"]["weight_version"] == "a"
    assert_written_by(folders[1], answer.result())

    answer = running(server, threads, 500)
    post(server, "/pause_generation", mode="retract")
    assert load(server, folders[1], "c")["status"] == "paused"
    assert get(server, "/load") == {"server_load": 1, "status": "paused"}
    post(server, "/continue_generation")
    first, second = answer.result()["meta_info"]["weight_versions"]
    assert (first, second["version"]) == ({"version": "b", "start": 0}, "c")
    assert_written_by(folders[2], answer.result(), 0, second["start"])
    assert_written_by(folders[1], answer.result(), second["start"])

    answer = running(server, threads, 1900)
    post(server, "/pause")
    assert answer.result()["meta_info"]["finish_reason"]["type"] == "abort"
    post(server, "/resume")


def test_sleep_holds_requests_and_health_says_so(server, folders, threads):
    post(server, "/sleep?level=2")
    answer = threads.submit(ask, server)
    wait_for(server, "asleep", "asleep")
    assert get(server, "/health") == {"status": "asleep"}
    assert "asleep" in get(server, "/health_generate")["error"]["message"]
    assert "wake them first" in load(server, folders[2], "d", status=409)["message"]
    post(server, "/wake_up?tags=weights")
    load(server, folders[2], "d")
    assert get(server, "/is_sleeping")["is_sleeping"] and not answer.done()
    post(server, "/resume_memory_occupation", tags=["kv_cache"])
    assert_written_by(folders[2], answer.result())
    assert_serves(server, folders[2], "d")


def test_bad_calls_are_refused_and_disturb_nothing(server, folders):
    some = described({"model.norm.weight": torch.ones(64)})
    meeting = dict(master_address="127.0.0.1", master_port=free_port(), rank_offset=1, world_size=2)
    for words, path, body in [
        ("not a folder", "/update_weights_from_disk", {"model_path": str(folders[0] / "no\0")}),
        ("`model_path`", "/update_weights_from_disk", {}),
        ("never reads a pickle", "/update_weights_from_tensor", {"serialized_named_tensors": []}),
        ("never reads a pickle", "/update_weights", {"update_info": {"ipc_handles_pickled": "g"}}),
        ("through pickles", "/init_weight_transfer_engine", {"init_info": meeting}),
        ("`world_size` of at least", "/init_weights_update_group", meeting),
        ("no group named 'g'", "/update_weights", {"update_info": some}),
        ("on a GPU", "/update_weights", {"update_info": some | {"ipc_handles": [{}]}}),
        ("`mode`", "/pause?mode=later", {}),
    ]:
        assert words in post(server, path, 400, **body)["message"]
    assert "/pause failed" in (log := server.log()) and "/sleep: asleep, with weights 'c'" in log
    relayed = {"x-forwarded-for": "203.0.113.1"}
    document = get(server, "/openapi.json")["paths"]
    paths = [
        p for p, ops in document.items() if any("Trainers" in op["tags"] for op in ops.values())
    ]
    assert {server.http[0].post(path, headers=relayed).status_code for path in paths} == {403}
    assert_serves(server, folders[2], "d")


def test_half_an_update_is_never_served(server, folders, threads):
    tensors = weights(folders[1])
    first = dict([*tensors.items()][:4])
    with sglang_group(server, threads) as group:
        post(server, "/start_weight_update")
        call = threads.submit(post, server, "/update_weights", update_info=described(first))
        for tensor in first.values():
            group.broadcast(tensor, 0).wait()
        assert call.result()["status"] == "updating"
        call = threads.submit(post, server, "/update_weights", 500, update_info=described(tensors))
        group.broadcast(next(iter(tensors.values())), 0).wait()
    del group  # the trainer dies
    assert "broadcast failed" in call.result()["message"]
    assert "half updated" in post(server, "/finish_weight_update", 409)["message"]
    assert load(server, folders[2], "e")["status"] == "ok"
    assert_serves(server, folders[2], "e")


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failed_calls_tensors_must_come_whatever_else_succeeds(server, folders, threads, failing):
    def send(tensors):
        with sglang_group(server, threads) as group:
            call = threads.submit(post, server, "/update_weights", update_info=described(tensors))
            for tensor in tensors.values():
                group.broadcast(tensor, 0).wait()
            call.result()

    tensors = [*weights(folders[failing]).items()]
    calls = [dict(tensors[start::3]) for start in range(3)]
    post(server, "/pause")
    for index, call in enumerate(calls):
        if index == failing:  # and its misspelt name can never come
            wrong = described(call | {"model.nrom.weight": torch.ones(1)})
            post(server, "/update_weights", 400, update_info=wrong)
        else:
            send(call)
    last, tensor = calls[failing].popitem()
    send(calls[failing])
    assert f"such as {last}," in post(server, "/resume", 409, gateway=1)["message"]
    send({last: tensor})
    post(server, "/update_weight_version", new_version="whole")
    post(server, "/resume", gateway=1)
    assert_serves(server, folders[failing], "whole")


def test_a_pause_whose_only_call_failed_is_forgotten(server, folders):
    load(server, folders[2], "e")
    post(server, "/pause")
    misshapen = described({"model.norm.weight": torch.ones(1)})
    post(server, "/update_weights", 400, update_info=misshapen)
    post(server, "/resume")
    assert_serves(server, folders[2], "e")


def test_a_worker_killed_in_an_update_comes_back_with_it(server, folders, threads):
    victim = server.pids("worker")[0]
    os.kill(victim, signal.SIGSTOP)
    answers = [threads.submit(ask, server, 20) for _ in range(2)]
    update = threads.submit(load, server, folders[1], "f")
    time.sleep(0.5)
    assert not update.done()
    os.kill(victim, signal.SIGKILL)
    assert update.result()["weight_version"] == "f"
    assert [len(answer.result()["output_ids"]) for answer in answers] == [20, 20]
    assert_serves(server, folders[1], "f")
    wait_until(lambda: victim not in server.pids("worker"))
    wait_for(server, "ready", "ready")
    assert_serves(server, folders[1], "f")


def test_a_worker_killed_in_a_broadcast_stays_out_until_it_has_all(server, folders, threads):
    tensors, path = weights(folders[2]), "/update_weights_from_distributed"
    body = described(tensors, "dtypes") | {"load_format": "flattened_bucket"}

    def send(version):
        with sglang_group(server, threads) as group:
            call = threads.submit(post, server, path, weight_version=version, **body)
            flat = torch.cat([tensor.flatten() for tensor in tensors.values()])
            group.broadcast(flat.view(torch.uint8), 0).wait()
            assert call.result()["left_out"] == {}

    send("g")
    with sglang_group(server, threads) as group:
        call = threads.submit(post, server, path, 500, **described(weights(folders[1]), "dtypes"))
        group.broadcast(next(iter(weights(folders[1]).values())), 0).wait()
        wait_until(lambda: get(server, "/health") == {"status": "updating"})
        os.kill(server.pids("worker")[1], signal.SIGKILL)
    del group  # as a trainer does, when its next broadcast fails
    call.result()
    assert "only the trainer has" in "".join(
        w["reason"] for w in wait_for(server, "outdated", "ready")
    )
    assert_serves(server, folders[2], "g")
    send("h")
    wait_for(server, "ready", "ready")
    assert_serves(server, folders[2], "h")
