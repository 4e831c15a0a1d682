"""The tiers in a real engine, against transformers, and with folders that misbehave."""

import os
import resource
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.harness.adapters import WIDE, Tuned, job_for
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import generate, job, open_engine
from tests.harness.engine_cases import Reference
from tests.harness.offload_cases import CACHE_TOKENS, CASES, FULL_PAGES, ask, await_load, prompts
from tests.harness.server import wait_until
from tests.harness.tokenizer import write_byte_tokenizer
from trunkline.shared.child import StartupError
from trunkline.workers.features.kv_offload import archive, build, fetch
from trunkline.workers.features.kv_offload.bound import Bound
from trunkline.workers.features.kv_offload.files import PageFiles
from trunkline.workers.runner.plain import PlainRunner

WHOLE = 16 * FULL_PAGES


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer = write_byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), tokenizer=tokenizer)


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model, 1e-3)


@pytest.fixture(scope="module")
def text(reference):
    return prompts(reference, "stored", 1)


def tiered(model, folder=None, **values):
    usual = dict(max_total_tokens=CACHE_TOKENS, hicache_ratio=8, hicache_storage_timeout=60)
    usual |= dict(enable_hierarchical_cache=True, hicache_storage_dir=folder and str(folder))
    return open_engine(model, **usual | values)


@pytest.fixture(scope="module")
def original(model, reference, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    with tiered(model, folder) as engine:
        ask(engine, reference, text)
    return folder


@pytest.fixture
def stored(original, tmp_path):
    """A folder with the pages of `text`."""
    return shutil.copytree(original, tmp_path / "pages")


def page_path(folder, engine, index):
    """The file of a page of the only prompt that `engine` has cached."""
    pool = engine.scheduler.pool
    page = next(page for page in range(1, pool.capacity + 1) if len(pool.path(page)) == index + 1)
    return next(p for p in folder.glob("*/*.page") if pool.name(page) in p.read_bytes()[:88])


@pytest.mark.parametrize("case", CASES)
def test_host_memory(model, reference, case):
    with tiered(model) as engine:
        case(engine, reference)


@pytest.mark.parametrize("family", ["gpt_oss", "mistral"])
def test_windows_come_back_from_the_host_and_the_folder_with_a_drafts_pages(
    model, tmp_path, family
):
    windowed = tiny_checkpoint(tmp_path / "model", family, tokenizer=model)
    drafts = dict(speculative_algorithm="STANDALONE", speculative_draft_model_path=str(windowed))
    reference = Reference(windowed, 1e-3)
    texts = prompts(reference, "windowed", 16)
    for cached in (0, WHOLE):
        with tiered(windowed, tmp_path / "pages", **drafts) as engine:
            assert ask(engine, reference, texts) == [cached] * len(texts)
            assert ask(engine, reference, texts) == [WHOLE] * len(texts)
            load = engine.load()
            assert load.host_hit_pages and load.accepted_drafts == load.drafted_tokens > 0


def test_an_indexers_keys_come_back_with_their_pages(model, tmp_path):
    sparse = tiny_checkpoint(tmp_path / "model", "glm5", tokenizer=model, num_hidden_layers=2)
    reference = Reference(sparse, 1e-3)
    for cached in (0, WHOLE):
        with tiered(sparse, tmp_path / "pages") as engine:
            assert ask(engine, reference, prompts(reference, "sparse", 1)) == [cached]


def test_pages_that_the_first_release_stored_give_no_hits_and_go_first(tmp_path):
    sample = Path(__file__).with_name("stored-by-f4253b3") / "llama"  # never rewrite it
    model, folder = sample / "model", shutil.copytree(sample / "pages", tmp_path / "pages")
    old = {*folder.glob("*/*.page")}
    with tiered(model, folder) as engine:
        assert ask(engine, Reference(model, 1e-3), [[n * n % 31 for n in range(70)]]) == [0]
    new = {*folder.glob("*/*.page")} - old
    Bound(folder, int(sum(page.stat().st_size for page in new) / 0.9) + 9).sweep()
    assert old and new and {*folder.glob("*/*.page")} == new


def test_sampled_and_greedy_answers_are_those_without_tiers(model, reference):
    texts = prompts(reference, "same")
    jobs = [job(each, 12, temperature=n % 2, seed=n) for n, each in enumerate(texts)]
    with open_engine(model) as engine:
        expected = [answer.tokens for answer in generate(engine, jobs)]
    with tiered(model) as engine:
        for cached in (0, WHOLE):
            answers = generate(engine, jobs)
            assert [(a.tokens, a.cached_tokens) for a in answers] == [(e, cached) for e in expected]


def test_a_flush_empties_host_memory(model, reference):
    texts = prompts(reference, "flushed")
    with tiered(model) as engine:
        ask(engine, reference, texts)
        assert engine.load().host_pages > 0
        engine.flush_cache()
        assert engine.load().host_pages == 0
        assert ask(engine, reference, texts) == [0] * len(texts)


def test_another_worker_reads_a_shared_prefix_once_and_keeps_salts_apart(
    model, reference, text, stored
):
    with tiered(model, stored) as engine:
        assert ask(engine, reference, text, salt=b"tenant") == [0]
        (scored,) = generate(engine, [job(text[0], 1, prompt_logprobs=True)])
        assert (scored.cached_tokens, len(scored.prompt_logprobs)) == (0, len(text[0]) - 1)
        engine.flush_cache()  # which leaves the folder
        assert min(ask(engine, reference, text * 3)) == WHOLE
        assert engine.load().storage_hit_pages == FULL_PAGES


@pytest.mark.parametrize(
    "change",
    [
        dict(dtype="bfloat16"),
        dict(kv_cache_dtype="fp8_e4m3"),
        dict(quantization="fp8"),
        dict(context_length=512),
        dict(speculative_algorithm="STANDALONE"),
        dict(enable_deterministic_inference=True),
        dict(seed=1),
    ],
    ids=lambda change: next(iter(change)),
)
def test_pages_serve_only_the_model_that_computed_them(model, text, stored, tmp_path, change):
    change = dict(change)
    if "seed" in change:
        model = tiny_checkpoint(tmp_path / "other", tokenizer=model, seed=change.pop("seed"))
    if "speculative_algorithm" in change:
        change["speculative_draft_model_path"] = str(model)
    answers = []
    for _ in range(2):
        with tiered(model, stored, **change) as engine:
            answers += generate(engine, [job(text[0], 4)])
    assert [answer.cached_tokens for answer in answers] == [0, WHOLE]
    assert answers[0].tokens == answers[1].tokens


def test_an_adapter_gets_its_own_pages_back_and_no_others(model, reference, text, stored, tmp_path):
    tuned = Tuned(reference, tmp_path / "adapter", WIDE)
    for cached in (0, WHOLE):
        with tiered(model, stored, enable_lora=True) as engine:
            (answer,) = generate(engine, [job_for(tuned, text[0], logprobs=1)])
            assert (answer.cached_tokens, ask(engine, reference, text)) == (cached, [WHOLE])
        tuned.assert_greedy(text[0], answer)


def test_a_torn_file_is_a_miss_and_is_written_again(model, reference, text, stored):
    with tiered(model, stored) as engine:
        assert ask(engine, reference, text) == [WHOLE]
        os.truncate(page_path(stored, engine, 5), 1000)
    with tiered(model, stored) as engine:
        assert ask(engine, reference, text) == [16 * 5]
        assert engine.load().storage_read_errors == 1
    with tiered(model, stored) as engine:
        assert ask(engine, reference, text) == [WHOLE]


def test_a_step_that_fails_stores_none_of_the_pages_that_it_was_to_write(
    model, reference, text, tmp_path, monkeypatch
):
    with pytest.raises(ZeroDivisionError), tiered(model, tmp_path) as engine:
        monkeypatch.setattr(PlainRunner, "forward", lambda *_: 1 / 0)
        generate(engine, [job(text[0])])
    monkeypatch.undo()
    with tiered(model, tmp_path) as engine:
        assert ask(engine, reference, text) == [0]


@contextmanager
def full_disk(folder):
    """Python ignores SIGXFSZ, so a write stops short and then fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def not_a_folder(folder):
    folder.write_text("mine")
    yield
    assert folder.read_text() == "mine"


@pytest.mark.parametrize("fault", [full_disk, not_a_folder])
def test_a_folder_that_takes_nothing_costs_only_a_count(model, reference, text, tmp_path, fault):
    with fault(tmp_path / "pages"), tiered(model, tmp_path / "pages") as engine:
        assert ask(engine, reference, text) == [0]
        await_load(engine, "storage_write_errors", FULL_PAGES)
        assert engine.load().storage_written_pages == 0
    assert not list(tmp_path.glob("pages/*/*"))


def test_a_read_only_folder_still_gives_hits(model, reference, text, stored, monkeypatch):
    def refuse(*_):
        raise OSError(30, "Read-only file system")  # permissions would not stop root

    monkeypatch.setattr(os, "utime", refuse)
    with tiered(model, stored) as engine:
        assert ask(engine, reference, text) == [WHOLE]
        await_load(engine, "storage_write_errors", FULL_PAGES)


def test_a_read_that_hangs_costs_the_pages_from_there_on(model, reference, text, stored):
    with tiered(model, stored) as engine:
        ask(engine, reference, text)
        path = page_path(stored, engine, 7)
    contents = path.read_bytes()
    path.unlink()
    os.mkfifo(path)
    with tiered(model, stored, hicache_storage_timeout=1, hicache_ratio=0.5) as engine:
        assert ask(engine, reference, text) == [16 * 7]
        assert engine.load().storage_timeouts == 1
        memory = engine.features[-1]._memory.rows
        ask(engine, reference, prompts(reference, "later", 3))  # these reuse its slot
        before = memory.copy()
        path.write_bytes(contents)
    for thread in threading.enumerate():
        if thread.name == "page-reader":
            thread.join(60)
    assert (memory == before).all()


def test_once_a_mount_hangs_requests_no_longer_wait_for_it(model, reference, tmp_path, monkeypatch):
    back = threading.Event()
    monkeypatch.setattr(PageFiles, "has", lambda *_: not back.wait())
    monkeypatch.setattr(PageFiles, "touch", lambda *_: back.wait())
    monkeypatch.setattr(fetch, "LOOKING_THREADS", 1)
    texts = iter(prompts(reference, "hung", 20))
    with tiered(model, tmp_path, hicache_storage_timeout=0.1) as engine:

        def passes_at_once():
            assert ask(engine, reference, [next(texts)]) == [0]
            engine.submit("gateway", 0, job(next(texts)))
            queued = engine.scheduler.waiting.requests
            engine.abort("gateway", 0)
            return queued

        try:
            wait_until(passes_at_once)
            assert engine.load().storage_timeouts >= 2
        finally:
            back.set()


def test_a_busy_prefix_outlives_its_many_endings(model, reference, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "GATHER_SECONDS", 0)
    system = reference.prompt(64, "system")
    with tiered(model, tmp_path / "one") as engine:
        generate(engine, [job(system, 1)])
    size = 80 * next(Path(tmp_path).glob("one/*/*.page")).stat().st_size
    folder = tmp_path / "pages"
    with tiered(model, folder, hicache_storage_size=size / 1e9) as engine:
        for number in range(30):
            generate(engine, [job(system + reference.prompt(81, number), 2)])
            await_load(engine, "storage_written_pages", 4 + 5 * (number + 1))
        assert engine.load().storage_written_pages == 4 + 5 * 30
    assert sum(path.stat().st_size for path in folder.glob("*/*")) <= size
    with tiered(model, folder) as engine:
        assert ask(engine, reference, [[*system, 1]]) == [64]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (dict(hicache_size=10**6), "--hicache-size asks for"),
        (dict(hicache_size=1e-9), "less than one page"),
        (dict(hicache_storage_size=1e-6), "--hicache-storage-size"),
        (dict(disable_radix_cache=True), "--disable-radix-cache"),
    ],
)
def test_a_size_that_cannot_work_is_refused_by_name(model, tmp_path, values, cause):
    with pytest.raises(StartupError, match=cause), tiered(model, tmp_path, **values):
        pass


def test_a_ratio_is_cut_to_the_hosts_memory(model, monkeypatch, caplog):
    monkeypatch.setattr(build, "host_memory", lambda: 10**6)
    with tiered(model, dp_size=2) as engine:
        assert 200_000 < engine.features[-1]._memory.rows.nbytes <= 250_000
    assert "--hicache-size can ask for more" in caplog.text
