"""The flags by which SGLang and vLLM lay ranks out over nodes and attention groups."""

from collections.abc import Iterator

from trunkline.flags.given import Given, Ignored, Shape, UsageError
from trunkline.flags.values import parse
from trunkline.shared.settings import Settings
from trunkline.shared.settings.declare import declared

FLAGS = {
    "--data-parallel-address": Shape.ONE,
    "--data-parallel-rpc-port": Shape.ONE,
    "--data-parallel-size-local": Shape.ONE,
    "--data-parallel-start-rank": Shape.ONE,
    "--enable-dp-attention": Shape.SWITCH,
    "--headless": Shape.SWITCH,
    "--master-addr": Shape.ONE,
    "--master-port": Shape.ONE,
}
# vLLM's names for node 0's host and port, and its default port. The first pair wins.
_ADDRESSES = (
    ("--master-addr", "--master-port", "29501"),
    ("--data-parallel-address", "--data-parallel-rpc-port", "29550"),
)


def reconcile_ranks(flags: dict[str, Given]) -> Iterator[Ignored]:
    """Turn all of `FLAGS` into settings."""
    _address(flags)
    yield from _nodes(flags)
    yield from _attention(flags)


def _address(flags: dict[str, Given]) -> None:
    for host_flag, port_flag, default in _ADDRESSES:
        host, port = flags.pop(host_flag, None), flags.pop(port_flag, None)
        if host:
            name = f"[{host.word}]" if ":" in host.word and "[" not in host.word else host.word
            address = host.meaning("--dist-init-addr", f"{name}:{port.word if port else default}")
            flags.setdefault(address.flag, address)


def _nodes(flags: dict[str, Given]) -> Iterator[Ignored]:
    """vLLM may also say how many of the groups run here, and which is the first."""
    local = flags.pop("--data-parallel-size-local", None)
    start = flags.pop("--data-parallel-start-rank", None)
    if local and "--ray-address" not in flags:
        groups, here = _count(flags, "--dp-size"), _whole(local)
        first = _whole(start) if start else 0
        if not here or groups % here or first % here:
            raise UsageError(
                f"every node runs equally many ranks, so {local.source} must divide "
                "--data-parallel-size and --data-parallel-start-rank"
            )
        flags.setdefault("--nnodes", local.meaning("--nnodes", str(groups // here)))
        flags.setdefault("--node-rank", local.meaning("--node-rank", str(first // here)))
    else:
        yield from (Ignored(given.source) for given in (local, start) if given)
    headless = flags.pop("--headless", None)
    if headless and headless.on and not _count(flags, "--node-rank"):
        raise UsageError(
            f"{headless.source} needs a --node-rank above 0; to run node 0 without gateways, use "
            "`trunkline worker`"
        )


def _attention(flags: dict[str, Given]) -> Iterator[Ignored]:
    if (attention := flags.pop("--enable-dp-attention", None)) and attention.on:
        yield Ignored(attention.source)
        if copies := flags.pop("--dp-size", None):
            yield Ignored(copies.source, f"with {attention.source} it only divides --tp-size")


def _count(flags: dict[str, Given], flag: str) -> int:
    """A setting's value, or its default."""
    item = next(item for item in declared(Settings) if item.flag == flag)
    return int((parse(item, flags[flag]) if flag in flags else item.default) or 0)


def _whole(given: Given) -> int:
    if not (given.word.isascii() and given.word.isdecimal() and len(given.word) < 10):
        raise UsageError(f"{given.source} must be a whole number, not {given.word[:200]!r}")
    return int(given.word)
