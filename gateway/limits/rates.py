"""Each key's requests and tokens a minute, and its running requests, on all gateways of a machine.

They are kept in one memory-mapped file, a row of doubles for each key. A rate is a token bucket
that holds a minute's worth, stored as the time at which it will be full again. Running requests
are counted in a column for each gateway. A gateway keeps a lock on its column's byte of the file,
which the kernel drops when it dies, so that others can tell when those counts are void.
"""

import fcntl
import math
import mmap
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trunkline.gateway.errors import ApiError
from trunkline.shared.settings.limits import LimitSettings

_MINUTE = 60.0
_REQUESTS, _TOKENS = 0, 1
_COLUMNS = range(2, 514)  # twice the most gateways: one may drain beside its replacement
_MUTEX = 0  # the byte whose lock guards every change


class KeyRates:
    def __init__(self, settings: LimitSettings, folder: str, tenants: Iterable[str]) -> None:
        self._settings = settings
        names, width = sorted(tenants), _COLUMNS.stop
        self._file = os.open(Path(folder, "key-rates"), os.O_RDWR | os.O_CREAT, 0o600)
        os.posix_fallocate(self._file, 0, 8 * width * len(names))
        values = memoryview(mmap.mmap(self._file, 0)).cast("d")
        self._rows = {name: values[k * width : (k + 1) * width] for k, name in enumerate(names)}
        with self._locked():
            self._column = next(filter(self._try_lock, _COLUMNS))
            for row in self._rows.values():
                row[self._column] = 0

    def __contains__(self, tenant: str) -> bool:
        return tenant in self._rows

    def begin(self, tenant: str, *, resumed: bool = False) -> None:
        """Count a request until `end`, or raise. One that another gateway began is not refused."""
        row, settings = self._rows[tenant], self._settings
        with self._locked():
            if not resumed:
                self.check_tokens(tenant)
                if rate := settings.key_requests_per_minute:
                    full_at = _after(row[_REQUESTS], 1, rate)
                    _check(full_at, f"{rate:,} requests a minute")
                if (most := settings.key_max_concurrency) and self._is_full(row, most):
                    raise _limited(f"{most:,} requests at a time", 1)
                if rate:
                    row[_REQUESTS] = full_at
            row[self._column] += 1

    def end(self, tenant: str) -> None:
        self._rows[tenant][self._column] -= 1  # no other writes there while this gateway lives

    def check_tokens(self, tenant: str) -> None:
        """An answer's length is not known beforehand, so any token left admits a request."""
        if rate := self._settings.key_tokens_per_minute:
            _check(_after(self._rows[tenant][_TOKENS], 1, rate), f"{rate:,} tokens a minute")

    def spend(self, tenant: str, tokens: int) -> None:
        """It may leave the key in debt. A negative count is a refund."""
        if tokens and (rate := self._settings.key_tokens_per_minute):
            row = self._rows[tenant]
            with self._locked():
                row[_TOKENS] = _after(row[_TOKENS], tokens, rate)

    def _is_full(self, row: "memoryview[float]", most: int) -> bool:
        counts = row[_COLUMNS.start :]
        if sum(counts) < most:
            return False
        for column, count in zip(_COLUMNS, counts, strict=True):
            if count and column != self._column and self._try_lock(column):
                row[column] = 0
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, column)
        return sum(counts) >= most

    def _try_lock(self, column: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, column)
        except (BlockingIOError, PermissionError):
            return False
        return True

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _MUTEX)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _MUTEX)


def _after(full_at: float, count: int, rate: int) -> float:
    return max(full_at, time.monotonic()) + count * _MINUTE / rate


def _check(full_at: float, limit: str) -> None:
    if (wait := full_at - _MINUTE - time.monotonic()) > 0:
        raise _limited(limit, math.ceil(wait))


def _limited(limit: str, seconds: int) -> ApiError:
    message = f"This API key has reached its limit of {limit}. Try again in {seconds} s."
    return ApiError(message, status=429, code="rate_limit_exceeded", retry_after=seconds)
