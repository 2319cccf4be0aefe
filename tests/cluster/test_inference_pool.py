"""The router, started as the chart starts it, follows an InferencePool on a real API server."""

import json
from pathlib import Path

import pytest

from tests.support.cluster import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def crd(cluster):
    file = Path(__file__).with_name("inference_pool_crd.yaml")
    cluster.run("kubectl", "apply", "-f", file)
    wait_for(lambda: "inferencepools" in cluster.run("kubectl", "api-resources"))


def put_pool(namespace, name, app, *ports):
    spec = {
        "selector": {"matchLabels": {"app": app}},
        "targetPorts": [{"number": port} for port in ports],
        "endpointPickerRef": {"name": "other", "port": {"number": 9002}},
    }
    pool = {"apiVersion": "inference.networking.k8s.io/v1", "kind": "InferencePool", "spec": spec}
    namespace.kubectl("apply", "-f-", stdin=json.dumps(pool | {"metadata": {"name": name}}))


def expect(router, workers):
    wait_for(lambda: router.workers() == workers, lambda: str(router.workers()))


def test_the_router_follows_a_pools_selector_and_ports(namespace, node, add_engine):
    blue = add_engine("blue", app="blue")
    green = add_engine("green", app="green")
    put_pool(namespace, "llama", "blue", blue.server_port)
    put_pool(namespace, "unrelated", "green", green.server_port)
    router = node.start_router({"discovery": {"pool": "llama"}})
    expect(router, {"blue": "ready"})

    put_pool(namespace, "llama", "green", green.server_port)
    expect(router, {"green": "ready"})

    put_pool(namespace, "llama", "green", green.server_port, blue.server_port)
    expect(router, {f"green:{engine.server_port}": "ready" for engine in (blue, green)})

    namespace.kubectl("delete", "inferencepool", "llama")
    expect(router, {})
