"""What the dashboard shows. Counts only grow, and the page turns them into rates.

Stores hold `Host` in version 1, so its fields are only ever added, with defaults.
"""

from msgspec import Struct


class Gateway(Struct):
    name: str
    pid: int
    health: str
    in_flight: int
    generations: int
    cpu_seconds: float
    memory_bytes: int


class Host(Struct):
    """The gateways of one command, with the sums of their counts."""

    id: str
    name: str
    time: float
    gateways: list[Gateway]
    counts: dict[str, int]
    first_token: list[int]  # generations in each of `Overview.buckets`, and above the last
    inter_token: list[int]
    held: int = 0  # requests that wait in its gateways, which no worker reports


class Worker(Struct):
    url: str
    health: str
    reason: str  # why it is not ready
    role: str | None  # unknown before its first handshake
    total_pages: int
    load: dict[str, int]


class Overview(Struct):
    model: str
    version: str
    buckets: tuple[float, ...]  # upper bounds in seconds
    hosts: list[Host]
    workers: list[Worker]
    warning: str  # why this may be incomplete
    images: bool = False  # whether the model takes them
    pooling: str = ""  # what it answers, if it does not generate
