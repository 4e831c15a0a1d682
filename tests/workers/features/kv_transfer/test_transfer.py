"""Two real engines in this process, with real sockets between them."""

import random
import time
from contextlib import ExitStack

import numpy as np
import pytest
import zmq
from msgspec.structs import replace

from tests.harness.adapters import WIDE, Tuned, job_for
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import Answer, apply_output, generate, job, open_engine
from tests.harness.engine_cases import Reference
from tests.harness.heads import exact_head
from tests.harness.server import free_port
from tests.harness.tap import Tap
from tests.harness.tokenizer import write_byte_tokenizer
from trunkline.protocol.wire import Finish, Refusal
from trunkline.shared.checkpoint import weights_fingerprint
from trunkline.shared.transport import frames
from trunkline.shared.transport.addresses import parse_address
from trunkline.shared.transport.keys import make_key_pair
from trunkline.workers.features.kv_transfer import inline
from trunkline.workers.features.kv_transfer.messages import (
    VERSION,
    Acquire,
    Acquired,
    Denied,
    Hello,
    Read,
    Release,
    Terms,
    decode_reply,
)
from trunkline.workers.features.kv_transfer.prefill import KVExporter
from trunkline.workers.kv_cache.mover import PageMover
from trunkline.workers.scheduler.request import Request

KEYS = make_key_pair()
PAGE_BYTES = 8192  # of the tiny model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer = write_byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), tokenizer=tokenizer)


@pytest.fixture(scope="module")
def whole(folder):
    with open_engine(folder, max_total_tokens=8192) as engine:
        yield engine


@pytest.fixture
def stack(monkeypatch):
    monkeypatch.setattr(inline, "CHUNK_BYTES", 2 * PAGE_BYTES)  # so that slots are reused
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start(folder, stack):
    def start(role, folder=folder, **settings):
        own = {"max_total_tokens": 8192, "disaggregation_timeout": 60} | settings
        mode = {"disaggregation_mode": role, "disaggregation_transfer_backend": "tcp"}
        return stack.enter_context(open_engine(folder, **mode, **own))

    return start


def text(length, seed=0):
    return random.Random(seed).choices(range(3, 250), k=length)


def exporter(engine):
    return next(feature for feature in engine.features if isinstance(feature, KVExporter))


def cached(engine, tokens):
    pool, request = engine.scheduler.pool, Request(0, "", 0, job(tokens), np.int32(tokens))
    return pool.path(pool.match(request.tokens, request.salt)[0])


def tap_on(prefill, stack):
    return stack.enter_context(Tap(parse_address(exporter(prefill).address)[1:]))


def prefilled(prefill, jobs, source=None):
    """The jobs that a gateway would send on."""
    firsts = generate(
        prefill, [replace(j, sampling=replace(j.sampling, max_tokens=1)) for j in jobs]
    )
    source = source or exporter(prefill).address
    return [
        replace(j, tokens=j.tokens + np.int32(a.tokens).tobytes(), pages_from=source, resumed=True)
        for j, a in zip(jobs, firsts, strict=True)
    ]


class Run:
    """Jobs on a decode engine, while these other engines turn too."""

    def __init__(self, decode, jobs, *others):
        self.decode, self.others = decode, others
        self.answers = []
        for each in jobs:
            self.submit(each)

    def submit(self, job):
        self.decode.submit("gateway", len(self.answers), job)
        self.answers.append(Answer(list(memoryview(job.tokens).cast("i")[job.prompt_length :])))

    def until(self, condition):
        deadline = time.monotonic() + 50
        while not condition():
            assert time.monotonic() < deadline
            for engine in self.others:
                engine.step()
            for output in self.decode.step().values():
                apply_output(self.answers, output)
            time.sleep(0.0005)
        return self

    def end(self):
        """The answers' tokens, once no engine has lost a page."""
        engines = self.decode, *self.others
        self.until(lambda: all(engine.idle for engine in engines))
        for engine in engines:
            engine.scheduler.pool.audit()
        return [answer.tokens for answer in self.answers]


def expected(whole, jobs):
    return [answer.tokens for answer in generate(whole, jobs)]


def counts(engine):
    load = engine.load()
    return load.transferred_pages, load.failed_handshakes, load.failed_transfers


def test_only_the_pages_that_are_lacking_travel_and_the_answers_are_the_same(start, whole):
    prefill, decode = start("prefill"), start("decode")
    shared = text(1000)
    sampled = {"temperature": 1.0, "repetition_penalty": 1.3, "frequency_penalty": 0.5}
    rounds = [
        ([job(shared)], 62),
        ([job(shared + text(200, 1), seed=seed, **sampled) for seed in range(3)], 13),
        ([job(shared)], 0),
        ([job(shared, salt=b"another tenant")], 62),
        ([job(text(64, 2) + text(32 + n, 3 + n)) for n in range(3)], 4 + 3 * 2),
    ]
    for jobs, pages in rounds:
        before = decode.load()
        run = Run(decode, prefilled(prefill, jobs), prefill)
        assert run.end() == expected(whole, jobs)
        assert counts(decode) == (before.transferred_pages + pages, 0, 0)
        assert decode.load().computed_tokens - before.computed_tokens <= len(jobs) * (16 + 8)


def test_requests_that_must_queue_get_their_pages_when_their_turn_comes(start, whole):
    prefill, decode = start("prefill"), start("decode", max_total_tokens=1024)
    jobs = [job(text(400, seed), 10) for seed in range(6)]
    assert Run(decode, prefilled(prefill, jobs), prefill).end() == expected(whole, jobs)
    assert counts(decode) == (6 * 25, 0, 0)
    assert decode.load().computed_tokens == 6 * 9


def test_aborts_flushes_and_preemption_at_any_moment_lose_no_page(start, whole):
    rng = random.Random(0)
    prefill, decode = start("prefill"), start("decode", max_total_tokens=512)
    jobs = [job(text(rng.choice([0, 100]), n % 2) + text(50, n), 30) for n in range(24)]
    run, aborted = Run(decode, [], prefill), set(rng.sample(range(24), 8))
    for number, each in enumerate(prefilled(prefill, jobs)):
        run.submit(each)
        turns = iter(range(rng.randrange(8)))
        run.until(lambda turns=turns: next(turns, None) is None)
        if number in aborted:
            decode.abort("gateway", number)
            decode.flush_cache()
    for number, (ours, theirs) in enumerate(zip(run.end(), expected(whole, jobs), strict=True)):
        assert ours == (theirs[: len(ours)] if number in aborted else theirs)
    assert counts(decode)[0] >= 16 * 2
    assert counts(decode)[1:] == (0, 0)


def test_adapters_a_draft_model_and_a_host_tier_go_with_it(start, folder, tmp_path):
    """The model drafts for itself, so its drafts hold only if the draft's pages came too."""
    base = Reference(folder, 1e-3)
    tuned = Tuned(base, tmp_path, WIDE)
    settings = {
        "lora_paths": (f"tuned={tmp_path}",),
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": str(folder),
        "enable_hierarchical_cache": True,
        "max_total_tokens": 512,
    }
    prefill, decode = start("prefill", **settings), start("decode", **settings)
    for number, reference in enumerate([base, tuned], 1):  # the second evicts the first
        run = Run(decode, prefilled(prefill, [job_for(reference, text(330))]), prefill)
        assert len(run.end()[0]) == 8
        reference.assert_greedy(text(330), run.answers[0])
        assert counts(decode) == (20 * number, 0, 0)
        if reference is base:
            assert decode.load().accepted_drafts == decode.load().drafted_tokens > 0


def test_a_heads_keys_and_values_travel_too(start, tmp_path):
    """This head is never wrong, unless it meets the NaNs that fill all other pages."""
    model, settings = exact_head(tmp_path, "EAGLE")
    prefill, decode = (start(role, model, **settings) for role in ("prefill", "decode"))
    for run in (*prefill.cache.runs, *decode.cache.runs):
        run.fill_(0xFF)
    prompt = [token % 128 for token in text(320)]  # the first draft sees the last page
    run = Run(decode, prefilled(prefill, [job(prompt, 20)]), prefill)
    assert len(run.end()[0]) == 20
    Reference(model, 1e-3).assert_greedy(prompt, run.answers[0])
    assert counts(decode)[0] > 0 and decode.load().computed_tokens < 40
    assert decode.load().accepted_drafts == decode.load().drafted_tokens > 0


@pytest.mark.parametrize(("family", "pages"), [("gpt_oss", 20 + 2), ("mistral", 2)])
def test_of_a_window_only_what_the_next_token_sees_travels(start, tmp_path, family, pages):
    windowed = tiny_checkpoint(tmp_path, family, tokenizer=None)
    prefill, decode = start("prefill", windowed), start("decode", windowed)
    run = Run(decode, prefilled(prefill, [job(text(330), 30)]), prefill)
    assert len(run.end()[0]) == 30
    Reference(windowed, 1e-3).assert_greedy(text(330), run.answers[0])
    assert (counts(decode), decode.load().computed_tokens) == ((pages, 0, 0), 10 + 29)


def test_workers_that_differ_in_what_the_layout_hides_do_not_exchange_pages(
    start, whole, folder, tmp_path, caplog
):
    def settings(draft=folder, dtype="float32"):
        drafts = dict(speculative_algorithm="STANDALONE", speculative_draft_model_path=str(draft))
        return dict(kv_cache_dtype="fp8_e4m3", dtype=dtype, **drafts)

    decode = start("decode", **settings())
    other = tiny_checkpoint(tmp_path, tokenizer=folder, seed=1)
    cases = {"the --dtype is": settings(dtype="bfloat16"), "the draft model's": settings(other)}
    for number, (cause, theirs) in enumerate(cases.items(), 1):
        source = exporter(start("prefill", **theirs)).address
        Run(decode, prefilled(whole, [job(text(100, number))], source)).end()
        assert counts(decode) == (0, number, 0)
        assert cause in caplog.text


def test_a_decode_worker_declines_what_it_would_have_to_prefill(whole):
    known = text(300, "known")
    generate(whole, [job(known)])
    jobs = [job(known + text(243)), job(known + text(244, 1)), job(known, prompt_logprobs=True)]
    ends = [a.end.reason for a in generate(whole, [replace(j, prefill_limit=256) for j in jobs])]
    assert [type(end) for end in ends] == [Finish, Refusal, Refusal]
    assert ends[1:] == [Refusal.UNCACHED] * 2


def test_pages_that_the_prefill_worker_has_evicted_are_recomputed(start, whole):
    prefill, decode = start("prefill"), start("decode")
    for seed, (evicted, totals) in enumerate([(5, (15, 0, 1)), (20, (15, 0, 2))]):
        prefill.flush_cache()
        sent = prefilled(prefill, jobs := [job(text(320, seed))])
        prefill.scheduler.pool.evict(evicted)
        assert Run(decode, sent, prefill).end() == expected(whole, jobs)
        assert counts(decode) == totals


def test_a_failed_handshake_is_counted_and_names_its_cause(start, whole, folder, tmp_path, caplog):
    decode = start("decode", worker_secret_key=KEYS.secret)
    other_model = tiny_checkpoint(tmp_path, tokenizer=folder, seed=1)
    keyed = {"worker_secret_key": KEYS.secret}
    cases = [
        ("the layout of a page is cpu torch.bfloat16", start("prefill", dtype="bfloat16", **keyed)),
        ("the model's fingerprint is", start("prefill", other_model, **keyed)),
        ("the --context-length is 128 on", start("prefill", context_length=128, **keyed)),
        (
            "the same --worker-secret-key",
            start("prefill", worker_secret_key=make_key_pair().secret),
        ),
        ("refused or closed", f"tcp://127.0.0.1:{free_port()}"),
        ("refused or closed", f"ipc://{tmp_path}/nobody"),
        ("is not a worker's URL", "somewhere"),
    ]
    for number, (cause, sender) in enumerate(cases, 1):
        source = sender if isinstance(sender, str) else exporter(sender).address
        sent = prefilled(whole, jobs := [job(text(100, number))], source)
        caplog.clear()
        assert Run(decode, sent).end() == expected(whole, jobs)
        assert counts(decode) == (0, number, 0)
        assert cause in caplog.text


def test_a_decode_worker_without_host_memory_to_spare_recomputes(start, whole, monkeypatch):
    def exhausted(mover, slots):
        raise MemoryError("none left")

    prefill, decode = start("prefill"), start("decode")
    first, second = [job(text(100, 1))], [job(text(100, 2))]
    with monkeypatch.context() as patch:
        patch.setattr(PageMover, "host_buffer", exhausted)
        assert Run(decode, prefilled(prefill, first), prefill).end() == expected(whole, first)
    assert Run(decode, prefilled(prefill, second), prefill).end() == expected(whole, second)
    assert counts(decode) == (6, 1, 0)


@pytest.mark.parametrize("key", [KEYS.secret, None], ids=["keys", "none"])
def test_keys_hide_the_pages_and_admit_only_workers(start, whole, stack, key):
    prefill, decode = (start(role, worker_secret_key=key) for role in ("prefill", "decode"))
    tap = tap_on(prefill, stack)
    Run(decode, prefilled(prefill, [job(text(320))], tap.url), prefill).end()
    assert counts(decode) == (20, 0, 0)
    (page,) = cached(prefill, text(16))
    values = prefill.cache.runs[0][0, page].numpy().tobytes()[:64]
    assert (values in tap.heard) == (key is None)
    if key:  # a gateway knows the workers' public key, and has a pair of its own
        with zmq.Context() as context, context.socket(zmq.DEALER) as gateway:
            gateway.curve_publickey, gateway.curve_secretkey = zmq.curve_keypair()
            gateway.curve_serverkey, gateway.linger = bytes.fromhex(KEYS.public), 0
            with gateway.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as monitor:
                gateway.connect(exporter(prefill).address)
                assert monitor.poll(50_000)


def test_a_stalled_transfer_holds_up_nobody_and_ends_in_time(start, whole, stack):
    prefill = start("prefill", disaggregation_timeout=0.3)
    decode = start("decode", disaggregation_timeout=2.5)
    tap = tap_on(prefill, stack)
    tap.budget = 5 * PAGE_BYTES
    jobs = [job(text(640)), job(text(640, 1)), job(text(10))]
    sent = prefilled(prefill, jobs[:2], tap.url)
    run = Run(decode, [*sent, jobs[2]], prefill).until(lambda: tap.stalled)
    decode.abort("gateway", 1)
    run.until(lambda: run.answers[2].end)
    assert run.answers[0].end is None
    assert run.end()[::2] == expected(whole, jobs[::2])
    assert counts(decode) == (0, 0, 2)

    # Those that follow do not each wait as long again.
    assert Run(decode, sent[1:], prefill).end() == expected(whole, jobs[1:2])
    assert counts(decode) == (0, 1, 2)


def test_nothing_that_was_read_counts_if_the_lease_ran_out_meanwhile(start, whole, stack):
    """Its pages, and the slots that it was read from, may have been used again."""
    prefill, decode = start("prefill", disaggregation_timeout=0.5), start("decode")
    tap = tap_on(prefill, stack)
    tap.budget = PAGE_BYTES
    jobs = [job(text(32))]  # one chunk
    run = Run(decode, prefilled(prefill, jobs, tap.url), prefill)
    run.until(lambda: tap.stalled and prefill.idle)
    tap.release()
    assert run.end() == expected(whole, jobs)
    assert counts(decode) == (0, 0, 1)


def test_a_sender_denies_what_it_has_not_leased_and_serves_on(start, folder):
    prefill = start("prefill")
    generate(prefill, [job(text(64))])
    names = [prefill.scheduler.pool.name(page) for page in cached(prefill, text(64))]
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.connect(exporter(prefill).address)

        def ask(call):
            socket.send(call if isinstance(call, bytes) else frames.encode((0, call)))
            while not socket.poll(1):
                prefill.step()
            header, chunk = socket.recv_multipart()
            return decode_reply(header)[1], len(chunk)

        ours = Terms(weights_fingerprint(folder), 2, 0, "", version=VERSION)
        assert "of the first release" in ask(Hello(ours))[0].reason
        ours = Terms(weights_fingerprint(folder), 2, 0, "", dtype="float32", version=VERSION)
        assert "--tp-size is 1 on the prefill worker and 2" in ask(Hello(ours))[0].reason
        assert ask(Acquire(b"a", b"".join(names[1:3]))) == (Acquired(2), 0)
        assert ask(Acquire(b"b", names[2] + bytes(32) + names[0])) == (Acquired(1), 0)
        assert ask(Acquire(b"c", b"no name")) == (Acquired(0), 0)
        wrong = [Read(b"a", "tcp", *part) for part in [(-1, 1), (1, 2), (2, 1), (0, 0)] * 5]
        nested = b"\x92\x00\x82\xa4type\xa6Return\xa1x" + b"\x91" * 20_000 + b"\x00"
        for call in [b"\xc1", nested, Read(b"z", "tcp", 0, 1), Read(b"a", "post", 0, 1), *wrong]:
            reply, size = ask(call)
            assert (type(reply), size) == (Denied, 0)
        assert ask(Read(b"a", "tcp", 0, 2))[1] == 2 * PAGE_BYTES
        for lease in (b"a", b"b", b"c"):
            ask(Release(lease))
    Run(prefill, []).end()
