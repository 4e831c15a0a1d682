"""The files in deploy/, against the real parser, routes and metrics. No cluster runs here."""

import json
import re

import pytest
import yaml

from tests.harness.server import ROOT
from trunkline import commands
from trunkline.cli import launch_settings
from trunkline.gateway.http.access import OPEN_PATHS
from trunkline.gateway.monitoring.scrape import Scrape
from trunkline.protocol.wire import Load
from trunkline.shared.metrics import GatewayMetrics, WorkerSample
from trunkline.shared.settings import Settings
from trunkline.shared.settings.declare import declared
from trunkline.shared.transport.addresses import parse_address
from trunkline.shared.transport.keys import GatewayKeys, WorkerKeys

DEPLOY = ROOT / "deploy"
KUSTOMIZATION = yaml.safe_load((DEPLOY / "kubernetes/kustomization.yaml").read_text())
OBJECTS = {
    (one["kind"], one["metadata"]["name"]): one["spec"]
    for name in (*KUSTOMIZATION["resources"], "monitoring.yaml")
    for one in yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text())
}


def assignments(words):
    return dict(word.split("=", 1) for word in words if not word.startswith("#"))


def stage(target):
    """The variables and the default arguments of one of the Dockerfile's images."""
    text = (DEPLOY / "Dockerfile").read_text().partition(f" AS {target}\n")[2].split("\nFROM")[0]
    assert json.loads(re.search("^ENTRYPOINT (.*)", text, re.M)[1])[-1] == "trunkline"
    variables = assignments(" ".join(re.findall("^ENV (.*)", text, re.M)).split())
    return variables, json.loads(re.search("^CMD (.*)", text, re.M)[1])


def parsed(arguments, variables):
    known = {item.variable for item in declared(Settings)}
    assert {name for name in variables if name.startswith("TRUNKLINE_")} <= known
    reading = launch_settings(arguments[0], arguments[1:], variables)
    assert not reading.warnings
    return reading.settings


@pytest.fixture
def tier(capsys):
    """A deployment's pod, its container, and the settings that it would start with."""
    commands.keys()
    secrets = {
        "trunkline-mesh": assignments(capsys.readouterr().out.splitlines()),
        "trunkline-api": {"clients": "a,b", "metrics": "m", "admin": "z"},
        "huggingface": {"token": "t"},
    }

    def read(name, target):
        pod = OBJECTS["Deployment", name]["template"]["spec"]
        (container,) = pod["containers"]
        (shared,) = KUSTOMIZATION["configMapGenerator"]
        assert container["envFrom"] == [{"configMapRef": {"name": shared["name"]}}]
        variables = stage(target)[0] | assignments(shared["literals"])
        for entry in container["env"]:
            if "value" in entry:
                value = re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], entry["value"])
            else:
                source = entry["valueFrom"]["secretKeyRef"]
                value = secrets[source["name"]][source["key"]]
            variables[entry["name"]] = value
        return pod, container, parsed(container["args"], variables)

    return read


@pytest.mark.parametrize("target", ["gateway", "server"])
def test_an_image_listens_beyond_its_container_by_default(target):
    variables, arguments = stage(target)
    assert parsed(arguments, variables).server.host == "0.0.0.0"


def test_the_two_tiers_start_and_find_each_other(tier):
    tiers = tier("trunkline-gateways", "gateway"), tier("trunkline-workers", "server")
    for pod, container, settings in tiers:
        assert container["ports"][0]["containerPort"] == settings.server.port
        assert pod["terminationGracePeriodSeconds"] >= settings.server.drain_timeout + 5
    (_, front, gateway), (_, back, worker) = tiers
    assert gateway.model.model_path == worker.model.model_path
    assert gateway.server.api_key == ("a", "b", "m")
    assert {front[name]["httpGet"]["path"] for name in front if "Probe" in name} <= OPEN_PATHS
    assert back["resources"]["limits"]["nvidia.com/gpu"] == worker.model.tp_size

    (address,) = map(parse_address, gateway.pool.worker_urls)
    assert (OBJECTS["Service", address.host]["clusterIP"], address.port) == (
        "None",
        worker.server.port,
    )
    GatewayKeys(gateway.pool).check(address)  # each raises if a key is missing
    WorkerKeys(worker.pool, parse_address(f"tcp://{worker.server.host}:{worker.server.port}"))
    assert gateway.pool.worker_secret_key is worker.pool.gateway_secret_key is None

    store, port = gateway.store.store.removeprefix("redis://").split(":")
    assert OBJECTS["Service", store]["ports"][0]["port"] == int(port)


def test_every_selector_and_scaler_finds_one_deployment():
    pods = [
        spec["template"]["metadata"]["labels"] for spec in OBJECTS.values() if "template" in spec
    ]
    for name, spec in OBJECTS.items():
        if target := spec.get("scaleTargetRef"):
            assert ("Deployment", target["name"]) in OBJECTS, name
        else:
            selector = spec.get("selector") or spec["podSelector"]
            assert pods.count(selector.get("matchLabels", selector)) == 1, name


def test_queries_name_only_metrics_and_labels_that_exist():
    metrics = GatewayMetrics()
    metrics.workers = lambda: [WorkerSample("w", "worker-0", True, Load(), None)]
    metrics.request_ended(200)
    samples = [
        sample for family in Scrape(metrics, Settings()).collect() for sample in family.samples
    ]
    labels = {sample.name: set(sample.labels) for sample in samples}

    grafana = json.loads((DEPLOY / "grafana.json").read_text())
    queries = [one["expr"] for panel in grafana["panels"] for one in panel.get("targets", ())]
    queries.append(grafana["templating"]["list"][-1]["query"])
    queries.append(OBJECTS["ScaledObject", "trunkline-workers"]["triggers"][0]["metadata"]["query"])
    assert len(queries) > 20
    for query in queries:
        names = re.findall(r"trunkline_\w+", query)
        assert names, query
        for name in names:
            grouped_by = " ".join(re.findall(r"by \((.*?)\)", query)).replace(",", "").split()
            assert set(grouped_by) <= labels[name], query
            # Every host reports every worker, so a plain sum would count each many times.
            assert not name.startswith("trunkline_worker_") or "max by (worker" in query
