"""Who may call which path. A path that is not named here needs a key."""

import ipaddress
from collections.abc import Iterable
from hashlib import sha256

from starlette.types import Scope

from trunkline.gateway.errors import ApiError
from trunkline.shared.settings.server import ServerSettings

_PROBES = ("/health", "/health_generate", "/ready", "/readiness", "/liveness", "/ping")
OPEN_PATHS = frozenset({*_PROBES, "/dashboard"})  # the page holds no data, and asks for a key
POLLED_PATHS = frozenset({*_PROBES, "/metrics", "/load", "/dashboard/state"})  # by machines
_ADAPTER_PATHS = [f"{v1}/{verb}_lora_adapter" for v1 in ("", "/v1") for verb in ("load", "unload")]
_TRAINER_PREFIXES = """
    /update_weight /init_weight /destroy_weight /start_weight /finish_weight /weight_info
    /get_weight_version /get_world_size /pause /continue_generation /resume /is_paused
    /release_memory /sleep /wake_up /is_sleeping
""".split()  # noqa: SIM905
_CACHE_PATHS = "/flush_cache", "/reset_prefix_cache"
ADMIN_PREFIXES = ("/admin", *_CACHE_PATHS, *_ADAPTER_PATHS, *_TRAINER_PREFIXES)
# A proxy or a web page on this machine connects from loopback on behalf of someone else.
_RELAY_HEADERS = frozenset({b"origin", b"forwarded", b"x-forwarded-for", b"x-real-ip"})


class Access:
    """Keys are compared by their digests, so the time that takes says nothing about a key."""

    def __init__(self, settings: ServerSettings) -> None:
        self._open = OPEN_PATHS | {"/metrics"} if settings.public_metrics else OPEN_PATHS
        self._admin = _digest(settings.admin_api_key.encode()) if settings.admin_api_key else None
        self._tenants = {_digest(key.encode()) for key in settings.api_key}
        if self._tenants and self._admin:
            self._tenants.add(self._admin)

    @property
    def tenants(self) -> set[str]:
        return self._tenants or {""}

    def admit(self, scope: Scope, keys: Iterable[bytes]) -> str:
        """Return the caller's tenant, which is empty on a server without keys, or raise."""
        path: str = scope["path"]
        if path in self._open:
            return ""
        tenant = ""
        if self._tenants:
            tenant = next(filter(self._tenants.__contains__, map(_digest, keys)), "")
            if not tenant:
                raise _unauthorized("API key")
        if path.startswith(ADMIN_PREFIXES):
            self._admit_admin(scope, keys, tenant)
        return tenant

    def _admit_admin(self, scope: Scope, keys: Iterable[bytes], tenant: str) -> None:
        if self._admin is None:
            if not _is_local(scope):
                raise _forbidden("Without --admin-api-key, this route answers only on its machine.")
        elif self._admin not in map(_digest, keys):
            if tenant:
                raise _forbidden("This route needs the admin key.")
            raise _unauthorized("admin key")


def _digest(key: bytes) -> str:
    """Stored responses belong to this name, so it must stay the same in every release."""
    return sha256(key).hexdigest()[:32]


def _is_local(scope: Scope) -> bool:
    if not scope.get("client") or any(name in _RELAY_HEADERS for name, _ in scope["headers"]):
        return False
    return ipaddress.ip_address(scope["client"][0].removeprefix("::ffff:")).is_loopback


def _unauthorized(what: str) -> ApiError:
    message = f"The {what} is missing or wrong. Send it as `Authorization: Bearer KEY`."
    return ApiError(message, status=401, code="invalid_api_key")


def _forbidden(message: str) -> ApiError:
    return ApiError(message, status=403, code="permission_denied")
