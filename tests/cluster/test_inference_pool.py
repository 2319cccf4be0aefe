"""The router, started as the chart starts it, follows an InferencePool on a real API server."""

import json
import urllib.error
from pathlib import Path

import pytest
import yaml

from tests.cluster.node import Router
from tests.support.cluster import CHART, wait_for
from tests.support.envoy import EnvoyConfig, running_envoy
from tests.support.router import free_port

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


def test_the_chart_makes_a_pool_whose_picker_serves_envoy(namespace, node, add_engine, tmp_path):
    blue = add_engine("blue", app="blue")
    green = add_engine("green", app="green")

    def values(engine):
        pool = {"matchLabels": {"app": engine.name}, "targetPorts": [engine.server_port]}
        return {"picker": {"enabled": True, "pool": pool, **ports}}

    ports = {"port": free_port(), "healthPort": free_port()}
    router = node.start_router(values(blue))
    reference = namespace.get("inferencepool", "demo-kvrouter")["spec"]["endpointPickerRef"]
    service = namespace.get("service", reference["name"])["spec"]
    (port,) = [port for port in service["ports"] if port["port"] == reference["port"]["number"]]
    pod = namespace.get("deployment", "demo-kvrouter")["spec"]["template"]
    named = {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
    assert (reference["failureMode"], port["appProtocol"]) == ("FailClose", "http2")
    assert service["selector"].items() <= pod["metadata"]["labels"].items()

    config = EnvoyConfig(free_port(), named[port["targetPort"]])
    gateway = Router(
        node.enter_context(running_envoy(config, tmp_path / "envoy")), config.port, "", None
    )
    body = {"model": "m", "prompt": [1, 2, 3]}
    assert gateway.json("/v1/completions", body)["choices"][0]["text"] == "blue"

    namespace.install("demo", values(green))
    expect(router, {"green": "ready"})
    assert gateway.json("/v1/completions", body)["choices"][0]["text"] == "green"


def test_the_example_route_names_the_example_pool_which_alone_may_be_read(namespace):
    examples = CHART / "examples"
    namespace.install("kvrouter", yaml.safe_load((examples / "gateway-values.yaml").read_text()))
    (rule,) = yaml.safe_load((examples / "httproute.yaml").read_text())["spec"]["rules"]
    (backend,) = rule["backendRefs"]
    pool = namespace.get(f"{backend['kind']}.{backend['group']}", backend["name"])["spec"]
    engines = next(yaml.safe_load_all((examples / "vllm.yaml").read_text()))["spec"]["selector"]
    assert (pool["selector"], pool["targetPorts"]) == (engines, [{"number": 8000}])

    token = namespace.token("kvrouter")
    pools = f"/apis/inference.networking.k8s.io/v1/namespaces/{namespace.name}/inferencepools"
    assert namespace.cluster.call(
        "GET", f"{pools}?fieldSelector=metadata.name=kvrouter", token=token
    )
    with pytest.raises(urllib.error.HTTPError, match="403"):
        namespace.cluster.call("GET", pools, token=token)
