"""Every route and metric of commit f4253b3 is still there. Add to these lists; never remove."""

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness.server import Server

ROUTES = {
    "POST": """
        /v1/chat/completions /v1/completions /v1/responses /v1/responses/input_tokens
        /v1/responses/NAME/cancel /v1/messages /v1/messages/count_tokens /generate /tokenize
        /detokenize /abort_request /flush_cache /ping /admin/workers/add /admin/workers/remove
        /admin/workers/drain /load_lora_adapter /unload_lora_adapter /v1/load_lora_adapter
        /v1/unload_lora_adapter /invocations /v1/tokenize /v1/detokenize /reset_prefix_cache
    """,
    "GET": """
        /v1/models /v1/models/NAME /v1/responses/NAME /v1/responses/NAME/input_items /flush_cache
        /model_info /get_model_info /server_info /get_server_info /health /ready /readiness /ping
        /health_generate /liveness /admin/workers /load /version /dashboard /dashboard/state
        /openapi.json /metrics
    """,
    "DELETE": """
        /v1/responses/NAME
    """,
    "PUT": """
        /generate
    """,
}
# By type and labels, without the prefix `trunkline_`.
METRICS = {
    ("gauge",): """
        gateways http_requests_in_flight
    """,
    ("counter", "status"): """
        http_requests
    """,
    ("counter", "outcome"): """
        generations
    """,
    ("counter",): """
        prompt_tokens cached_tokens output_tokens failovers
    """,
    ("histogram",): """
        time_to_first_token_seconds inter_token_seconds generation_seconds
    """,
    ("gauge", "worker"): """
        worker_up worker_running_requests worker_queued_requests worker_queued_tokens
        worker_kv_used_ratio worker_kv_cached_ratio worker_host_pages
    """,
    ("counter", "worker"): """
        worker_output_tokens worker_computed_tokens worker_preemptions worker_drafted_tokens
        worker_accepted_drafts worker_host_hit_pages worker_storage_hit_pages
        worker_storage_written_pages worker_storage_read_errors worker_storage_write_errors
        worker_storage_timeouts worker_transferred_pages worker_failed_handshakes
        worker_failed_transfers
    """,
    ("counter", "kind"): """
        restarts
    """,
}


@pytest.fixture(scope="module")
def gateway(tiny_model):
    """No worker joins it, so the routes that change something find nothing to change."""
    with Server(tiny_model, "--failover-timeout", 0.1, command="gateway") as server:
        yield server


def test_every_route_has_a_handler(gateway):
    def is_routed(method, path):
        reply = httpx.request(method, gateway.url + path, timeout=25)
        missed = reply.status_code == 404 and f"Not Found: {method} {path}" in reply.text
        return not missed and reply.status_code not in (405, 500)

    assert not is_routed("GET", "/v1/nothing")
    assert not is_routed("DELETE", "/health")
    routes = [(method, path) for method, paths in ROUTES.items() for path in paths.split()]
    assert [route for route in routes if not is_routed(*route)] == []


def test_every_metric_keeps_its_name_type_and_labels(tiny_server):
    httpx.get(tiny_server.url + "/health")
    text = httpx.get(tiny_server.url + "/metrics").text
    added = ("le", "worker_name")  # the latter follows from `worker`, so it splits no series
    found = {
        (family.name, family.type, *(label for label in sample.labels if label not in added))
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    released = {
        (f"trunkline_{name}", *kind) for kind, names in METRICS.items() for name in names.split()
    }
    assert released - found == set()
