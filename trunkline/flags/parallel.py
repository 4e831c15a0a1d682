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
    executor = flags.get("--distributed-executor-backend")
    if local and "--ray-address" not in flags and not (executor and executor.word == "ray"):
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
    """In both servers' lines, `--dp-size` may count the attention groups of one worker."""
    switch = flags.pop("--enable-dp-attention", None)
    switch = switch if switch and switch.on else None
    groups, ranks = _count(flags, "--dp-size"), _count(flags, "--tp-size")
    if groups == 1 or "--dp-attention-size" in flags:
        yield from [Ignored(switch.source)] if switch else ()
        return
    if switch:  # SGLang's --tp-size counts the ranks of all groups, and so do two of its limits
        copies = flags.pop("--dp-size")
        if ranks % groups:
            yield Ignored(copies.source, f"with {switch.source} it must divide --tp-size")
            return
        for flag in ("--chunked-prefill-size", "--max-running-requests"):
            if (total := _count(flags, flag)) > 0:
                flags[flag] = flags[flag].meaning(flag, str(max(total // groups, 1)))
    elif _spans_copies(flags):  # vLLM's counts those of each
        copies = flags.pop("--dp-size")
        flags["--tp-size"] = copies.meaning("--tp-size", str(ranks * groups))
        if _count(flags, "--ep-size") == ranks and _is_on(flags, "--enable-expert-parallel"):
            flags.pop("--ep-size", None)
    else:
        return
    flags["--dp-attention-size"] = copies.meaning("--dp-attention-size", str(groups))


def _spans_copies(flags: dict[str, Given]) -> bool:
    if _count(flags, "--prefill-workers"):
        return False
    by_hand = _count(flags, "--nnodes") > 1 and "--ray-address" not in flags
    return by_hand or _is_on(flags, "--enable-expert-parallel")


def _is_on(flags: dict[str, Given], flag: str) -> bool:
    return flag in flags and flags[flag].on


def _count(flags: dict[str, Given], flag: str) -> int:
    """A setting's value, or its default."""
    item = next(item for item in declared(Settings) if item.flag == flag)
    return int((parse(item, flags[flag]) if flag in flags else item.default) or 0)


def _whole(given: Given) -> int:
    if not (given.word.isascii() and given.word.isdecimal() and len(given.word) < 10):
        raise UsageError(f"{given.source} must be a whole number, not {given.word[:200]!r}")
    return int(given.word)
