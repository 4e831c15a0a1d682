"""Which pixels a worker asks for, what it keeps, and what it refuses."""

import json
import shutil

import pytest
from msgspec.structs import replace

from tests.harness.engine import Answer, apply_output, generate, job, open_engine
from tests.harness.image_cases import images_of
from trunkline.protocol.wire import Finish, Pixels, Refusal
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.settings import Settings
from trunkline.workers.features.images import limits, pixels
from trunkline.workers.features.images.encoder import Encoder
from trunkline.workers.kv_cache.identity import identify
from trunkline.workers.models.vision.tower import PatchTower


@pytest.fixture
def own(seeing):
    return seeing("qwen2_5_vl")


@pytest.fixture(scope="module")
def shared_engine(seeing):
    with open_engine(seeing("qwen2_5_vl").folder, max_total_tokens=4096) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.flush_cache()
    return shared_engine


@pytest.fixture
def passes(monkeypatch):
    """The number of tiles in each of the tower's passes."""
    sizes, encode = [], PatchTower.encode
    monkeypatch.setattr(
        PatchTower, "encode", lambda self, tiles: sizes.append(len(tiles)) or encode(self, tiles)
    )
    return sizes


def turn(engine, answers, steps=1):
    for _ in range(steps):
        for output in engine.step().values():
            apply_output(answers, output)


def test_pixels_cross_once_and_the_tower_batches_across_requests(engine, own, passes):
    prompts = [own.compose(n, "a", 2) for n in (1, 2, 3)] + [own.compose(4, "bb", 1, "bb", 2)]
    answers = own.ask(engine, prompts)
    assert [len(answer.wanted) for answer in answers] == [1, 0, 0, 1]
    assert passes == [2]


def test_none_cross_for_cached_outputs_unless_a_salt_parts_them(engine, own, passes):
    own.ask(engine, [own.compose(1, "a", 2)])
    before = engine.load()
    [other_text] = own.ask(engine, [own.compose(3, "a", 2)])
    assert (other_text.wanted, other_text.cached_tokens, passes) == ([], 0, [1])
    [salted] = own.ask(engine, [own.compose(3, "a", 2)], salt=b"another tenant")
    assert (len(salted.wanted), salted.cached_tokens, passes) == (1, 0, [1, 1])
    after = engine.load()
    assert after.encoded_images - before.encoded_images == 1
    assert after.encoder_cache_hits - before.encoder_cache_hits == 1


def test_a_step_encodes_only_the_tiles_that_it_reaches(seeing, passes):
    own = seeing("idefics3")
    with open_engine(own.folder, chunked_prefill_size=18, max_total_tokens=256) as engine:
        own.ask(engine, [own.compose("ccc", 1)])
    assert passes == [2, 2, 1]


def test_a_silent_gateway_delays_nobody_and_another_is_asked_in_its_place(engine, own):
    prompt, answers = own.compose(2, "a", 2), [Answer() for _ in range(3)]
    for number, each in enumerate([prompt.job(), prompt.job(), job([1, 2, 3], 2)]):
        engine.submit(f"gateway{number}", number, each)
    turn(engine, answers, 5)
    assert [(len(each.wanted), len(each.tokens)) for each in answers] == [(1, 0), (0, 0), (0, 2)]
    engine.abort_all("gateway0")
    turn(engine, answers)
    [digest] = answers[1].wanted
    engine.supply("gateway1", Pixels(1, digest, own.pixels[digest]))
    turn(engine, answers, 8)
    own.check(prompt, answers[1])


def test_a_key_that_fills_its_share_of_memory_leaves_room_for_another(own, monkeypatch):
    prompts = [own.compose(1, name, 1) for name in "abcdefg"]
    monkeypatch.setattr(limits, "PIXEL_BYTES", 4 * prompts[0].arrays[0].nbytes)
    with open_engine(own.folder, max_total_tokens=4096) as engine:
        answers = [Answer() for _ in prompts]
        for number, prompt in enumerate(prompts):
            own_job = replace(prompt.job(), tenant="ab"[number == 6], resumed=number == 4)
            engine.submit("gateway", number, own_job)
        turn(engine, answers, 2)
        assert [len(answer.wanted) for answer in answers] == [1, 0, 0, 0, 1, 0, 1]
        engine.abort_all("gateway")
        oversized = own.compose("h", 1, "i", 1, "j", 1, "k", 1, "l", 1)
        own.ask(engine, [*prompts, oversized], 2)


@pytest.fixture
def scarce(own, monkeypatch):
    """An engine with room for the pixels of four pictures, and a way to see who is asked."""
    monkeypatch.setattr(limits, "PIXEL_BYTES", 4 * own.compose("a").arrays[0].nbytes)
    monkeypatch.setattr(pixels, "MOST_IMAGES", 8)
    with open_engine(own.folder, max_total_tokens=4096) as engine:
        answers = []

        def asked(tenant, *names):
            prompt = own.compose(*(part for name in names for part in (name, 1)))
            engine.submit("gateway", len(answers), replace(prompt.job(), tenant=tenant))
            answers.append(Answer())
            turn(engine, answers)
            return len(answers[-1].wanted)

        yield engine, asked


def test_one_request_larger_than_the_memory_keeps_no_other_key_out(scarce):
    _, asked = scarce
    assert [asked("a", *"abcde"), asked("b", *"fghij"), asked("c", "k")] == [5, 5, 0]


def test_a_key_does_not_pay_for_a_picture_that_only_another_still_needs(scarce):
    engine, asked = scarce
    assert [asked("a", "a", "b"), asked("b", "a", "b")] == [2, 0]
    engine.abort("gateway", 0)
    assert asked("a", "c") == 1


def test_tiny_pictures_are_not_asked_for_without_bound(scarce):
    _, asked = scarce
    assert [asked("a", name * 2) for name in "abcdef"] == [1, 1, 1, 1, 0, 0]


def test_requests_that_wait_for_memory_cost_a_step_nothing(scarce, monkeypatch):
    engine, asked = scarce
    assert [asked("a", *"abcd"), asked("b", *"efgh"), asked("c", "i")] == [4, 4, 0]
    with monkeypatch.context() as patch:
        patch.delattr(type(engine.scheduler), "lookup")
        assert not any(engine.step() for _ in range(3))
    engine.abort("gateway", 0)
    assert list(engine.step()["gateway"].wanted) == [2]


def test_keys_whose_pictures_overflow_the_cache_encode_each_once(own, passes, monkeypatch):
    monkeypatch.setattr(limits, "CACHED_OUTPUTS", 70)  # of two pictures
    prompts = [own.compose(1, name, 1) for name in "abcd"] + [own.compose(2)]
    jobs = [replace(each.job(), tenant=str(at)) for at, each in enumerate(prompts)]
    with open_engine(own.folder, chunked_prefill_size=8, max_total_tokens=512) as engine:
        for prompt, answer in zip(prompts, generate(engine, jobs, own.pixels), strict=True):
            own.check(prompt, answer)
    assert sum(passes) == 4


def test_a_row_forgets_its_pictures_positions_and_then_text_costs_no_more(engine, own):
    own.ask(engine, [own.compose(1, "a", 2)], 2)
    own.ask(engine, [own.compose(n) for n in range(1, 9)], 2)
    assert images_of(engine)._feed.shifts is None


@pytest.mark.parametrize("steps", [1, 3])
def test_a_pause_lets_go_of_pixels_and_outputs_which_new_weights_would_outdate(own, steps):
    prompt, answers = own.compose(2, "a", 2), [Answer()]
    pixels = Pixels(0, digest := prompt.images[0].digest, own.pixels[digest])
    with open_engine(own.folder, chunked_prefill_size=8, max_total_tokens=256) as engine:
        engine.submit("gateway", 0, prompt.job())
        for _ in range(steps):
            turn(engine, answers)
            engine.supply("gateway", pixels)
        engine.gate.closed = True
        engine.retract(abort=False)
        engine.supply("gateway", pixels)
        turn(engine, answers)
        engine.flush_cache()
        assert engine.quiet and images_of(engine).pixels.total == images_of(engine).cache.total == 0
        engine.gate.closed = False
        turn(engine, answers)
        engine.supply("gateway", pixels)
        turn(engine, answers, 14)
    assert answers[0].wanted == [digest, digest]
    own.check(prompt, answers[0])


def test_warming_up_reaches_every_kernel_for_few_rows(engine, own, passes):
    model = engine._runner._model
    Encoder(images_of(engine)._tower, model, None, 0, engine.cache.device).warm_up()
    assert sorted(passes) == [1, 4, 16, 64]


def test_an_image_that_shares_a_step_enlarges_it_by_no_more_than_itself(seeing):
    with open_engine(seeing("gemma3").folder, max_running_requests=250, max_total_tokens=256) as e:
        assert e.scheduler.limits.step_tokens == 250 + 36


def test_caches_differ_if_the_pixels_are_normalized_otherwise(engine, own, tmp_path):
    folder = shutil.copytree(own.folder, tmp_path / "model")
    config = json.loads((path := folder / "preprocessor_config.json").read_text())

    def identity(**changes):
        path.write_text(json.dumps(config | changes))
        return identify(WorkerLaunch(Settings(), str(folder), 0, ""), engine.cache, None)

    assert identity() == identity(max_pixels=640)
    assert identity().difference(identity(image_mean=0.1))
    assert identity().digest() != identity(do_rescale=False).digest()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(start=-1), "does not lie in the prompt"),
        (dict(end=2**40), "does not lie in the prompt"),
        (dict(start=2), "do not match the vision tower's 35 outputs"),
        (dict(end=37), "do not match"),
        (dict(shape=(1, 2**40, 2**40)), "do not match"),
        (dict(shape=(1, -40, -56)), "not 1 of -56 x -40"),
        (dict(shape=(1, 40, 57)), "multiples of 8"),
        (dict(digest=b""), "no SHA-256"),
    ],
)
def test_an_image_that_does_not_fit_its_tokens_is_refused(engine, own, change, cause):
    prompt = own.compose(3, "a", 2)
    [answer] = generate(
        engine, [replace(prompt.job(), images=(replace(*prompt.images, **change),))]
    )
    assert answer.end.reason == Refusal.INVALID
    assert "Image 1" in answer.end.message and cause in answer.end.message


def test_overlapping_images_and_wrong_pixels_end_only_their_requests(engine, own):
    good, short = own.compose(3, "a", 2), own.compose(3, "b", 2)
    jobs = [replace(good.job(), images=good.images * 2), short.job(), good.job()]
    twice, wrong, right = generate(engine, jobs, own.pixels | {short.images[0].digest: b"123"})
    assert "Image 2" in twice.end.message
    assert (wrong.end.reason, wrong.tokens) == (Finish.ERROR, [])
    own.check(good, right)
    assert images_of(engine).pixels.total == 0


def test_what_a_worker_cannot_take_is_refused_with_the_way_out(seeing, own, monkeypatch):
    def refusal(own, **settings):
        with open_engine(own.folder, max_total_tokens=256, **settings) as engine:
            return generate(engine, [own.compose(1, "a", 1).job()])[0].end.message

    assert "takes only text" in refusal(own, language_model_only=True)
    assert "36 tokens see one another" in refusal(seeing("gemma3"), chunked_prefill_size=35)
    monkeypatch.setattr(limits, "CPU_PATCHES", 100)
    assert "1,600 pixels here, not 56 x 40" in refusal(own)
