"""Who gets in, for each combination of keys. tests/e2e/test_operating.py tries the real routes."""

import pytest

from trunkline.gateway.errors import ApiError
from trunkline.gateway.http.access import Access
from trunkline.shared.settings.server import ServerSettings

USERS = {"api_key": ("user", "other")}
ADMIN = {"admin_api_key": "admin"}
HERE, AWAY = "127.0.0.1", "192.0.2.7"


def admit(keys, path, client=HERE, key=None, headers=()):
    scope = {"path": path, "client": (client, 1), "headers": list(headers)}
    try:
        return Access(ServerSettings(**keys)).admit(scope, [key.encode()] if key else [])
    except ApiError as error:
        return error.status


@pytest.mark.parametrize(
    ("keys", "client", "key", "ordinary", "admin"),
    [
        ({}, HERE, None, 200, 200),
        ({}, "::1", None, 200, 200),
        ({}, "::ffff:127.0.0.1", None, 200, 200),
        ({}, AWAY, "anything", 200, 403),
        (USERS, HERE, None, 401, 401),
        (USERS, HERE, "use", 401, 401),
        (USERS, HERE, "user", 200, 200),
        (USERS, AWAY, "other", 200, 403),
        (ADMIN, HERE, None, 200, 401),
        (ADMIN, AWAY, "admin", 200, 200),
        (USERS | ADMIN, HERE, "user", 200, 403),
        (USERS | ADMIN, AWAY, "admin", 200, 200),
    ],
)
def test_who_gets_in(keys, client, key, ordinary, admin):
    paths = ("/v1/models", "/not-yet-written", "/admin/workers", "/flush_cache", "/health")
    results = [admit(keys, path, client, key) for path in paths]
    statuses = [200 if isinstance(result, str) else result for result in results]
    assert statuses == [ordinary, ordinary, admin, admin, 200]


@pytest.mark.parametrize("header", [b"origin", b"x-forwarded-for", b"forwarded", b"x-real-ip"])
def test_a_local_proxy_or_web_page_is_no_loopback_client(header):
    assert admit({}, "/flush_cache", headers=[(header, b"x")]) == 403


def test_a_tenants_name_is_a_stored_format():
    assert admit(USERS, "/v1/models", key="user") == "04f8996da763b7a969b1028ee3007569"
    assert admit({}, "/v1/models", key="user") == ""
