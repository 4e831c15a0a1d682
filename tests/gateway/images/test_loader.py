"""Limits, the cache, and each key's share."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.pictures import image_part, picture, saved
from trunkline.gateway.errors import ApiError
from trunkline.gateway.images import loader
from trunkline.gateway.images.request_images import TooManyImageTokens

PARTS = [image_part(picture(64, 64, seed)) for seed in range(20)]  # each of 64 tokens and 12 KiB


@pytest.fixture
def decoded(monkeypatch):
    """The headers of the files that have been decoded."""
    headers, real = [], loader.decode
    monkeypatch.setattr(loader, "decode", lambda *args: headers.append(args[1]) or real(*args))
    return headers


@pytest.mark.parametrize(
    ("settings", "parts", "place", "cause"),
    [
        ({"limit_mm_per_prompt": {"image": 2}}, PARTS[:3], 2, "--limit-mm-per-prompt allows 2"),
        ({"max_image_pixels": 4096}, [PARTS[0], image_part(picture(64, 65))], 1, "65 x 64"),
        ({"max_image_pixels": 4096}, PARTS[:17], None, "65,536 pixels in all"),
        ({"max_image_mb": 1}, [image_part(saved(picture(1, 1)) + bytes(2**20))], 0, "1 MiB"),
        ({}, [PARTS[0], {"type": "image_url", "image_url": {}}], 1, "no URL and no data"),
        ({}, [{"type": "image_url", "image_url": "http://127.0.0.1:1/"}], 0, "names no host"),
    ],
)
def test_a_limit_costs_no_decoding(gateway, decoded, settings, parts, place, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        gateway(**settings).ask(parts)
    assert caught.value.status == 400 and not decoded
    assert place is None or caught.value.param == f"messages[0].content[{place}]"


def test_nor_does_a_prompt_that_is_too_long(gateway, decoded):
    with pytest.raises(TooManyImageTokens):
        gateway().ask(PARTS[:3], limit=191)
    assert not decoded


def test_a_file_is_decoded_once_for_each_key_and_salt(gateway, decoded):
    ask = gateway().ask
    first = ask([PARTS[0], PARTS[1], PARTS[0]])
    assert len(decoded) == 2 and first.decoded[0] == first.decoded[2] != first.decoded[1]
    assert ask([PARTS[1]]).decoded == [first.decoded[1]] and len(decoded) == 2
    assert ask([PARTS[1]], tenant="b").decoded == [first.decoded[1]] and len(decoded) == 3
    assert ask([PARTS[1]], cache_salt="s").decoded == [first.decoded[1]] and len(decoded) == 4


def test_the_digest_tells_shapes_apart(gateway):
    parts = [image_part(picture(*size)) for size in ((32, 64), (64, 32))]
    one, other = gateway().ask(parts).decoded
    assert one.rgb == other.rgb and one.digest != other.digest


def test_a_key_that_fills_the_cache_evicts_its_own(gateway, decoded):
    ask = gateway(mm_processor_cache_gb=60000 / 2**30).ask  # four images
    ask(PARTS[:1], tenant="b")
    for part in PARTS:
        ask([part])
    decoded.clear()
    ask(PARTS[:1], tenant="b")
    ask(PARTS[-3:])
    assert not decoded
    ask([PARTS[-4]])
    assert len(decoded) == 1


def test_a_key_that_fills_its_memory_leaves_room_for_another(gateway):
    large = {"size": {"height": 1024, "width": 1024}}  # 3 MiB
    ask = gateway("gemma3", config=large, max_image_memory_mb=16).ask
    held = ask(PARTS[:2])
    with pytest.raises(ApiError, match="share of --max-image-memory-mb") as caught:
        ask(PARTS[:1])
    assert caught.value.status == 429
    ask(PARTS[:1], tenant="b").images.close()
    held.images.close()
    with pytest.raises(ApiError, match="half of --max-image-memory-mb") as caught:
        ask(PARTS[:3])
    assert caught.value.status == 413
    with pytest.raises(ApiError, match="half of --max-image-memory-mb"):  # files count too
        ask([image_part(saved(picture(1, 1)) + bytes(9 << 20))], tenant="b")


def test_a_request_counts_for_the_data_that_it_keeps(gateway):
    """One in the background has outlived its body's share of memory."""
    ask = gateway(max_image_memory_mb=16).ask
    padded = image_part(saved(picture(1, 1)) + bytes(2 << 20))
    ask([padded])
    ask([padded])
    with pytest.raises(ApiError, match="share of --max-image-memory-mb"):
        ask([padded])


def test_one_keys_decoding_holds_up_neither_another_key_nor_its_own_hits(gateway, monkeypatch):
    ask, real = gateway().ask, loader.decode
    small, stuck, release = [image_part(picture(8, 8))], threading.Semaphore(0), threading.Event()

    def slow(file, header):
        if header.height == 64:
            stuck.release()
            release.wait(60)
        return real(file, header)

    monkeypatch.setattr(loader, "decode", slow)
    ask(small)
    with ThreadPoolExecutor() as threads:
        many = threads.submit(ask, PARTS)
        try:
            assert all(stuck.acquire(timeout=60) for _ in range(4))
            assert ask(small, tenant="b").decoded and ask(small).decoded and not many.done()
        finally:
            release.set()
        assert len(many.result().decoded) == len(PARTS)
