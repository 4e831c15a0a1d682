"""Files and batches: as clients ask for and see them, and as stores hold them, in version 1.

Fields are only ever added, with defaults.
"""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct, field

from trunkline.protocol.stored import TokenCounts

Ending = Literal["completed", "failed", "expired", "cancelled"]
Status = Literal["validating", "in_progress", "finalizing", "cancelling"] | Ending


class Expiry(Struct):
    seconds: Annotated[int, Meta(ge=1)]
    anchor: Literal["created_at"] = "created_at"


class UploadForm(Struct):
    file: Annotated[str, Meta(extra_json_schema={"format": "binary"})]
    purpose: Literal["batch"]
    expires_after: Expiry | None = None


class BatchBody(Struct):
    input_file_id: str
    endpoint: str
    completion_window: str | None = None
    metadata: dict[str, str] | None = None
    output_expires_after: Expiry | None = None


class FilePage(Struct):
    after: str = ""
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


class BatchPage(Struct):
    after: str = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


class File(Struct):
    id: str
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"] = "processed"
    object: Literal["file"] = "file"


class BatchError(Struct):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class BatchErrors(Struct):
    data: list[BatchError]
    object: Literal["list"] = "list"


class RequestCounts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class BatchUsage(Struct):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class Batch(Struct):
    id: str
    endpoint: str
    model: str
    input_file_id: str
    completion_window: str
    created_at: int
    expires_at: int
    metadata: dict[str, str] | None
    status: Status = "validating"
    request_counts: RequestCounts = field(default_factory=RequestCounts)
    usage: BatchUsage | None = None
    errors: BatchErrors | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None
    object: Literal["batch"] = "batch"


class FileList(Struct):
    object: Literal["list"]
    data: list[File]
    first_id: str | None
    last_id: str | None
    has_more: bool


class BatchList(Struct):
    object: Literal["list"]
    data: list[Batch]
    first_id: str | None
    last_id: str | None
    has_more: bool


class FileDeleted(Struct):
    id: str
    object: Literal["file"] = "file"
    deleted: bool = True


# The rest is only stored.


class StoredFile(Struct, omit_defaults=True):
    """Without `file`, it only claims part of its key's quota, for an upload or a batch."""

    size: int
    file: File | None = None
    content: str = ""  # names its chunks
    chunks: int = 0


class StoredBatch(Struct, omit_defaults=True):
    batch: Batch
    input_bytes: int
    output_seconds: float  # for which its files are kept
    attempt: int = 0  # the lease's, when it was last taken over; an earlier one may not write
    parts: int = 0  # of its copy of the input, once that has been read
    ending: Ending | None = None  # once no more lines will run
    file_ids: tuple[str, ...] = ()  # under which the last attempt writes its output and errors


class Entry(Struct, frozen=True, omit_defaults=True, gc=False):
    """A line of a batch file: a request, or the reason why it is none."""

    id: str  # follows from what the line asks, not from where it stands or how it was saved
    line: int
    custom_id: str | int | None
    route: str = ""
    body: bytes = b""
    error: tuple[str, str] | None = None  # a code and a message


class Result(Struct):
    line: Raw  # of the output file, or else of the error file
    usage: TokenCounts | None  # None: it failed
