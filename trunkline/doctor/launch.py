"""What the processes refuse of a launch line, whatever the model. Each check is their own."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from trunkline.doctor.finding import Finding
from trunkline.gateway.http.server import tls_context
from trunkline.gateway.pool.pool import worker_address
from trunkline.shared.adapters import preload
from trunkline.shared.child import StartupError
from trunkline.shared.settings import Settings
from trunkline.shared.transport.keys import GatewayKeys, PeerKeys
from trunkline.supervision.port import Port, PortTakenError
from trunkline.supervision.roles import check_nodes, worker_endpoints


def check_port(settings: Settings) -> Finding:
    try:
        Port(settings.server.host, settings.server.port)
    except PortTakenError as error:  # perhaps by the very server that is being examined
        return Finding("warning", "port", str(error))
    except StartupError as error:
        return Finding("FAILED", "port", str(error))
    return Finding("ok", "port", f"{settings.server.port} is free on {settings.server.host}")


def check_launch(settings: Settings, capability: tuple[int, int] | None) -> Iterator[Finding]:
    """For a GPU of this compute capability, or the CPU. No connection is opened."""
    from trunkline.workers.checks import check_settings

    checks: list[Callable[[Settings], object]] = [_worker_alone]
    if not settings.disaggregation.enabled:
        checks = [lambda settings: tls_context(settings.server), _worker_urls, _store]
    checks += [lambda settings: check_settings(settings, capability), _transfers, _adapters]
    for check in [check_nodes, *checks]:
        try:
            check(settings)
        except StartupError as error:
            yield Finding("FAILED", "flags", str(error))


def _worker_alone(settings: Settings) -> None:
    with suppress(PortTakenError):
        worker_endpoints(settings)


def _worker_urls(settings: Settings) -> None:
    keys = GatewayKeys(settings.pool)
    try:
        for url in settings.pool.worker_urls:
            worker_address(url, keys)
    except ValueError as error:
        raise StartupError(str(error)) from None


def _store(settings: Settings) -> None:
    if settings.store.store:
        with suppress(ModuleNotFoundError):  # which has a finding of its own
            from trunkline.gateway.store.redis import RedisStore

            RedisStore(settings.store.store)


def _transfers(settings: Settings) -> None:
    from trunkline.workers.features.kv_transfer.build import bootstrap_port

    split, ranks = settings.disaggregation, settings.model.ranks
    if split.enabled or split.prefill_workers:
        PeerKeys(settings.pool)
    alone = settings.server.dp_size if split.role == "prefill" else 0
    if offering := split.prefill_workers or alone:
        bootstrap_port(settings, offering * ranks - 1, networked=split.enabled)


def _adapters(settings: Settings) -> None:
    if settings.lora.enabled:
        preload(settings)
