"""Files as people save them, and data URLs as they write them."""

import base64
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.harness.pictures import picture, saved
from trunkline.gateway.images.decode import BadImage, decode, read_data, read_header

# Flat blocks, which every format keeps nearly as they are.
BLOCKS = picture(2, 3).resize((96, 64), Image.Resampling.NEAREST)
GREY = BLOCKS.convert("L")
CLEARED = np.asarray(BLOCKS).copy()
CLEARED[:32, :32] = 255


def read(file):
    header = read_header(file, 10**6)
    image = decode(file, header)
    assert (image.mode, image.height, image.width) == ("RGB", header.height, header.width)
    return np.asarray(image).astype(int)


def with_clear_corner(image):
    alpha = Image.new("L", image.size, 255)
    alpha.paste(0, (0, 0, 32, 32))
    return Image.merge(f"{image.mode}A", (*image.split(), alpha))


def png(width, height, depth, colour, rows):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    data = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + head + data + chunk(b"IEND", b"")


def test_every_kind_of_file_shows_what_a_viewer_shows():
    palette, grey = BLOCKS.quantize(), np.asarray(GREY.convert("RGB"))
    clear = {"transparency": palette.getpixel((0, 0))}
    frames = {"save_all": True, "append_images": [picture(64, 96, seed=1)]}
    deep_grey = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
    deep = (np.asarray(BLOCKS).astype(np.uint16) * 257).astype(">u2")
    cleared_grey = np.where(CLEARED == BLOCKS, grey, 255)
    cases = {
        "jpeg": (saved(BLOCKS, "JPEG", quality=95), BLOCKS),
        "progressive": (saved(BLOCKS, "JPEG", quality=95, progressive=True), BLOCKS),
        "cmyk": (saved(BLOCKS.convert("CMYK"), "JPEG", quality=95), BLOCKS),
        "grey jpeg": (saved(GREY, "JPEG"), grey),
        "two pictures in a jpeg": (saved(BLOCKS, "MPO", quality=95, **frames), BLOCKS),
        "a video after a jpeg": (saved(BLOCKS, "JPEG", quality=95) + b"\xff\xda" * 999, BLOCKS),
        "damaged exif": (saved(BLOCKS, "JPEG", quality=95, exif=b"Exif\0\0oops"), BLOCKS),
        "large metadata": (saved(BLOCKS, icc_profile=bytes(2 << 20)), BLOCKS),
        "palette": (saved(palette), BLOCKS),
        "clear palette": (saved(palette, **clear), CLEARED),
        "clear colour": (saved(BLOCKS, transparency=BLOCKS.getpixel((0, 0))), CLEARED),
        "alpha": (saved(with_clear_corner(BLOCKS)), CLEARED),
        "grey alpha": (saved(with_clear_corner(GREY)), cleared_grey),
        "one bit": (saved(GREY.convert("1")), GREY.convert("1").convert("RGB")),
        "16 bits": (png(96, 64, 16, 2, [row.tobytes() for row in deep]), BLOCKS),
        "16 bits of grey": (saved(deep_grey), grey),
        "and clear": (saved(deep_grey, transparency=deep_grey.getpixel((0, 0))), cleared_grey),
        "animated png": (saved(BLOCKS, **frames), BLOCKS),
        "gif": (saved(palette, "GIF", **clear), CLEARED),
        "animated gif": (saved(palette, "GIF", **frames), BLOCKS),
        "webp": (saved(BLOCKS, "WEBP", quality=95), BLOCKS),
        "webp alpha": (saved(with_clear_corner(BLOCKS), "WEBP", lossless=True), CLEARED),
        "animated webp": (saved(BLOCKS, "WEBP", lossless=True, **frames), BLOCKS),
        "one pixel wide": (saved(picture(9, 1)), picture(9, 1)),
    }
    for name, (file, expected) in cases.items():
        assert np.abs(read(file) - np.asarray(expected)).mean() < 2, name


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_it_upright(kind):
    for orientation in range(10):
        (exif := Image.Exif())[0x0112] = orientation
        stored = BLOCKS.copy()
        stored.info["exif"] = exif.tobytes()
        upright = np.asarray(ImageOps.exif_transpose(stored))
        assert np.abs(read(saved(BLOCKS, kind, exif=exif, quality=95)) - upright).mean() < 2


def test_every_spelling_of_data_gives_the_file():
    file = saved(picture(20, 21))
    file += b"\0" * (1 - len(file) % 3 + 3)  # so that its base64 is padded
    text = base64.b64encode(file).decode()
    for url in (
        f"data:image/png;base64,{text}",
        f"data:image/jpg;charset=utf-8;base64,{text}",
        f" DATA:application/octet-stream;BASE64, {text}\n",
        f"data:image/png;base64,data:image/png;base64,{text}",
        f"data:image/png,{text}",
        f"data:;base64,{text.rstrip('=')}",
        f"data:;base64,{base64.urlsafe_b64encode(file).decode()}",
        f"data:;base64,{base64.encodebytes(file).decode()}".replace("\n", "\r\n"),
        text,
    ):
        assert read_data(url) == file, url[:60]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("file:///etc/hostname", "no local files"),
        ("/home/me/cat.png", "no local files"),
        ("data:image/png;base64,b'iVBOR'", "decode"),
        ("data:image/png;base64,iVBOR", "cut off"),
        ("data:,", "is empty"),
        ("data:image/png;base64,iVBOR%2Bw%3D", "percent-encoded"),
        (b"<?xml version='1.0'?>\n<svg/>", "is SVG"),
        (b"\0\0\0\x18ftypheic", "is HEIC"),
        (b"\0\0\0\x18ftypmp42", "is video"),
        (b"<!DOCTYPE html>", "is HTML"),
        (saved(BLOCKS, "BMP"), "is BMP"),
        (saved(BLOCKS, "TIFF"), "is TIFF"),
        (saved(picture(50, 50), "JPEG")[:-500], "cut-off JPEG"),
        (saved(picture(50, 50))[:-500], "cut-off PNG"),
        (png(60000, 60000, 8, 6, []), "60,000 x 60,000 pixels, and --max-image-pixels"),
        (png(1, 900000, 8, 6, []), "a side may have"),
        (saved(BLOCKS, "JPEG") + b"\xff\xda\x00\x08" * 300, "scans"),
        (saved(BLOCKS, "JPEG")[:20] + bytes(2**18), "too much padding"),
        (saved(BLOCKS)[:-12] + b"\0\0\0\0abCd\0\0\0\0" * 2**16, "too many chunks"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "file",
)
def test_what_cannot_be_read_is_named(given, cause):
    with pytest.raises(BadImage, match=cause):
        read(read_data(given) if isinstance(given, str) else given)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_damaged_file_is_read_at_the_size_of_its_header_or_refused(kind):
    rng, sound, refused = random.Random(kind), saved(picture(9, 11), kind), 0
    for _ in range(200):
        file = bytearray(sound[: rng.choice([None, None, rng.randrange(1, len(sound))])])
        for _ in range(rng.randint(1, 3)):
            file[rng.randrange(len(file))] = rng.randrange(256)
        try:
            read(bytes(file))
        except BadImage:
            refused += 1
    assert refused > 20
