"""Reads image files as people save them, into upright RGB. Blocks, so call it on a thread."""

import binascii
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import islice
from typing import NamedTuple

from PIL import ExifTags, Image, ImageChops, PngImagePlugin
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.WebPImagePlugin import WebPImageFile

MAX_SIDE = 65535  # resizing takes memory for each row and column, however thin the image is
MAX_SCANS = 256  # of a progressive JPEG. Encoders write about ten, and each may cover every pixel
MAX_READS = 2**17  # Pillow walks a PNG's chunks and a JPEG's padding in Python, a read at a time
PngImagePlugin.MAX_TEXT_CHUNK = 2**24  # editors' metadata and colour profiles exceed its 1 MiB

# No other of Pillow's decoders ever sees a client's bytes.
_FORMATS: dict[bytes, type[ImageFile]] = {
    rb"\x89PNG": PngImagePlugin.PngImageFile,
    rb"\xff\xd8\xff": JpegImageFile,
    rb"RIFF....WEBP": WebPImageFile,
    rb"GIF8": GifImageFile,
}
_OTHER_FORMATS = {
    rb"....ftyp(hei|hev|mif1|msf1)": "HEIC",
    rb"....ftypavi": "AVIF",
    rb"....ftyp|\x1a\x45\xdf\xa3": "video",
    rb"BM": "BMP",
    rb"II\*\0|MM\0\*": "TIFF",
    rb"%PDF": "PDF",
    rb"(?i).{0,300}<svg": "SVG",
    rb"(?i).{0,300}<(!doctype )?html": "HTML",
}
_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")
_TURNS = {  # by EXIF orientation; from 5 on, height and width change places
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DATA_HEAD = re.compile(rb"(?i)(?:data:[^,]{0,256},){1,2}")  # some clients add it a second time
_BARE_BASE64 = b"iVBOR", b"/9j/", b"_9j_", b"UklGR", b"R0lGO"  # how the four formats begin
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class BadImage(Exception):
    """Its message goes on from the image's name: "is empty"."""


class Header(NamedTuple):
    height: int  # when upright
    width: int
    orientation: int


class _File(BytesIO):
    reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self.reads += 1
        if self.reads > MAX_READS:
            raise OSError("it has too many chunks, or too much padding")
        return super().read(size)


def read_data(url: str) -> bytes:
    """The file in a data URL, or in bare base64. The declared type is often wrong, and ignored."""
    text = url.encode(errors="replace").lstrip()
    if head := _DATA_HEAD.match(text):
        text = text[head.end() :]
    elif not text.startswith(_BARE_BASE64):
        raise BadImage(
            "is neither an http(s) URL nor a data URL such as data:image/png;base64,... The "
            "server reads no local files"
        )
    if text.startswith((b"b'", b'b"')):
        raise BadImage("holds Python's b'...' in place of base64; call .decode() on it")
    if b"%" in text:
        raise BadImage("is percent-encoded; send plain base64")
    try:
        return binascii.a2b_base64(text.translate(_URL_SAFE) + b"==")  # skips line breaks
    except binascii.Error:
        raise BadImage("is not valid base64; it may have been cut off") from None


def check_bytes(size: int, most: int) -> None:
    if size > most:
        raise BadImage(f"is over --max-image-mb, {most >> 20} MiB")


def read_header(file: bytes, max_pixels: int) -> Header:
    """Decodes no pixel."""
    with _opened(file) as image:
        (width, height), orientation = image.size, _orientation(image)
    if width * height > max_pixels:
        raise BadImage(
            f"has {width:,} x {height:,} pixels, and --max-image-pixels is {max_pixels:,}"
        )
    if max(width, height) > MAX_SIDE:
        raise BadImage(f"has {width:,} x {height:,} pixels, and a side may have {MAX_SIDE:,}")
    if image.format == "JPEG" and any(islice(_SCAN.finditer(file), MAX_SCANS, None)):
        raise BadImage(f"is a JPEG of more than {MAX_SCANS} scans")
    return Header(*((width, height) if orientation >= 5 else (height, width)), orientation)


def decode(file: bytes, header: Header) -> Image.Image:
    """Of an animation, the first frame. What is transparent becomes white, as in transformers."""
    with _opened(file) as opened:
        opened.load()
        image = _from_16_bits(opened) if opened.mode == "I;16" else opened
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, _in_mode(image, "RGBA"))
        image = _in_mode(image, "RGB")
    turn = _TURNS.get(header.orientation)
    return image if turn is None else image.transpose(turn)


@contextmanager
def _opened(file: bytes) -> Iterator[ImageFile]:
    kind = next((kind for start, kind in _FORMATS.items() if re.match(start, file, re.S)), None)
    if kind is None:
        names = (name for start, name in _OTHER_FORMATS.items() if re.match(start, file, re.S))
        what = next(names, "of an unknown format") if file else "empty"
        raise BadImage(f"is {what}; send PNG, JPEG, WebP or GIF")
    try:
        yield kind(_File(file))
    except Exception as error:  # Pillow raises many kinds for a damaged file
        cause = str(error)[:200].rstrip(".")
        raise BadImage(f"is a damaged or cut-off {kind.format} file: {cause}") from None


def _orientation(image: ImageFile) -> int:
    with suppress(Exception):  # viewers show a picture whose EXIF is damaged
        # A PNG's own method would decode it all, in search of more metadata at its end.
        if (value := Image.Image.getexif(image).get(ExifTags.Base.Orientation)) in _TURNS:
            return int(value)
    return 1


def _from_16_bits(image: Image.Image) -> Image.Image:
    """Grey. Pillow's conversion would make all above 255 white; colour it scales as it reads."""
    raw = image.tobytes()
    low, high = (Image.frombytes("L", image.size, raw[start::2]) for start in (0, 1))
    if (clear := image.info.get("transparency")) is not None:
        alphas = (
            half.point([255 * (value != byte) for value in range(256)])
            for half, byte in zip((high, low), divmod(clear, 256), strict=True)
        )
        high.putalpha(ImageChops.lighter(*alphas))
    return high


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)
