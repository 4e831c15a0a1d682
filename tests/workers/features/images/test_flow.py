"""Which pixels a worker asks for, what it keeps, and what it refuses."""

import pytest
from msgspec.structs import replace

from tests.harness.engine import Answer, apply_output, generate, job, open_engine
from tests.harness.image_cases import images_of
from trunkline.protocol.wire import Finish, Pixels, Refusal
from trunkline.workers.features.images import limits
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
    monkeypatch.setattr(limits, "MOST_PATCHES", 100)
    assert "1,600 pixels, not 56 x 40" in refusal(own)
