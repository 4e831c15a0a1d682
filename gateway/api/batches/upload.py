"""POST /v1/files: a form whose file goes to the store as it arrives."""

from contextlib import suppress
from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from trunkline.gateway.api.base.body import convert
from trunkline.gateway.api.base.exchange import Exchange
from trunkline.gateway.api.batches.files import (
    CHUNK_BYTES,
    WRITING_SECONDS,
    Files,
    FileWriter,
    new_id,
)
from trunkline.gateway.errors import ApiError
from trunkline.protocol.batches import Expiry, File, UploadForm

MAX_FILE_BYTES = 200 << 20
MAX_FORM_BYTES = 64 << 10  # all but the file
_MAX_FILENAME = 255


async def upload(files: Files, exchange: Exchange) -> File:
    form, claimed = _Form(exchange.header(b"content-type")), exchange.declared_bytes
    _check_size(claimed - MAX_FORM_BYTES)
    exchange.hold(2 * CHUNK_BYTES)
    name, writer = new_id("file-"), FileWriter(files)
    try:
        await files.claim(name, claimed, WRITING_SECONDS)
        async for data in exchange.body_chunks():
            content = form.feed(data)
            _check_size(size := writer.size + len(content))
            if size > claimed:  # its length was not declared
                claimed = size + size // 8
                await files.claim(name, claimed, WRITING_SECONDS, new=False)
            await writer.write(content)
        asked = form.finish()
        if not writer.size:
            raise ApiError("`file` is empty.", param="file")
        seconds = kept_seconds(asked.expires_after, files.records.retention)
        return await writer.publish(name, asked.file[:_MAX_FILENAME], "batch", seconds)
    except BaseException:
        with suppress(ApiError):  # then they expire
            await writer.discard()
            await files.delete(name)
        raise


def kept_seconds(asked: Expiry | None, retention: float) -> float:
    return min(asked.seconds, retention) if asked else retention


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ApiError(f"`file` is over {MAX_FILE_BYTES >> 20} MiB.", status=413, param="file")


class _Form:
    """Keeps the small fields, and passes the file's content through."""

    def __init__(self, content_type: bytes) -> None:
        kind, options = parse_options_header(content_type)
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise ApiError(
                "Send the file as multipart/form-data, as `curl -F purpose=batch -F "
                "file=@requests.jsonl` does."
            )
        self._fields: dict[str, bytearray] = {}
        self._filename: str | None = None
        self._header = bytearray()  # as `name:value`
        self._content = bytearray()
        self._target = bytearray()  # where this part's data goes
        self._other_bytes = 0
        self._ended = False
        try:
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_part_begin": self._begin_part,
                    "on_header_field": lambda data, a, b: self._header.extend(data[a:b].lower()),
                    "on_header_value": lambda data, a, b: self._header.extend(data[a:b]),
                    "on_header_end": self._end_header,
                    "on_part_data": lambda data, a, b: self._target.extend(data[a:b]),
                    "on_end": self._end,
                },
            )
        except FormParserError as error:
            raise _malformed(str(error)) from None

    def feed(self, data: bytes) -> bytes:
        """Returns the file's next bytes."""
        try:
            self._parser.write(data)
        except FormParserError as error:
            raise _malformed(str(error)) from None
        content = bytes(self._content)
        self._content.clear()
        self._other_bytes += len(data) - len(content)
        if self._other_bytes > MAX_FORM_BYTES:
            message = f"Beside `file`, the form may hold at most {MAX_FORM_BYTES >> 10} KiB."
            raise ApiError(message, status=413)
        return content

    def finish(self) -> UploadForm:
        if not self._ended:
            raise _malformed("it ends before its last boundary")
        text = {name: one.decode(errors="replace").strip() for name, one in self._fields.items()}
        fields: dict[str, Any] = dict(text)
        if "file" in text:
            raise ApiError("`file` has no file name; with curl, write `file=@NAME`.", param="file")
        if text.get("purpose", "").lower() != "batch":
            message = "`purpose` must be 'batch': this server has no other use for a file."
            raise ApiError(message, param="purpose")
        if self._filename is not None:
            fields["file"] = self._filename
        for name in "anchor", "seconds":
            if value := text.get(f"expires_after[{name}]"):
                fields["expires_after"] = expiry = fields.get("expires_after") or {}
                if isinstance(expiry, dict):
                    expiry[name] = value
        return convert(fields | {"purpose": "batch"}, UploadForm)

    def _begin_part(self) -> None:
        self._target = bytearray()

    def _end_header(self) -> None:
        header = bytes(self._header)
        self._header.clear()
        if not header.startswith(b"content-disposition"):
            return
        _, options = parse_options_header(header.removeprefix(b"content-disposition"))
        name = options.get(b"name", b"").decode(errors="replace").lower()
        if name != "file" or b"filename" not in options:
            self._target = self._fields[name] = bytearray()
        elif self._filename is None:
            self._target = self._content
            self._filename = options[b"filename"].decode(errors="replace")
        else:
            raise ApiError("Send one `file` at a time.", param="file")

    def _end(self) -> None:
        self._ended = True


def _malformed(cause: str) -> ApiError:
    return ApiError(f"The body is not a valid multipart form: {cause[:200]}.")
