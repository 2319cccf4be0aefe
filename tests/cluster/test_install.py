"""Real Helm against a real API server."""

import base64
import json

import pytest
import yaml

from tests.support.cluster import CHART, Refused

pytestmark = pytest.mark.slow
PODS = {"discovery": {"podSelector": "app=vllm"}}
EVERYTHING = PODS | {
    "redis": {"bundled": {"enabled": True, "nodeSelector": {"pool": "cpu"}}},
    "keys": {"api": "client"},
    "commonLabels": {"team": "platform", "release": "other"},
    "envFrom": [{"configMapRef": {"name": "more", "optional": True}}],
    "autoscaling": {"enabled": True},
    "ingress": {"enabled": True, "className": "c", "host": "llm.example", "tlsSecretName": "tls"},
    "networkPolicy": {
        "enabled": True,
        "from": [{"podSelector": {}}],
        "workers": {"matchLabels": {"app": "vllm"}},
    },
    "monitoring": {
        "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
        "rules": {"enabled": True, "labels": {"release": "prometheus"}},
        "dashboard": {"enabled": True},
    },
    "imagePullSecrets": [{"name": "registry"}],
    "podLabels": {"team": "a"},
    "podAnnotations": {"note": "b"},
    "extraEnv": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "extraVolumes": [{"name": "more", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "more", "mountPath": "/more"}],
    "nodeSelector": {"pool": "cpu"},
    "tolerations": [{"operator": "Exists"}],
}


@pytest.fixture(scope="module", autouse=True)
def prometheus_operator_kinds(cluster):
    """Stand-ins that take any fields."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in ("ServiceMonitor", "PrometheusRule"):
        plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
        version = {"name": "v1", "served": True, "storage": True, "schema": schema}
        names = {"kind": kind, "plural": plural}
        spec = {"group": group, "scope": "Namespaced", "names": names, "versions": [version]}
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        cluster.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    cluster.run("kubectl", "wait", "--for=condition=Established", "crd", "--all")


def pods_of(namespace, release):
    """Every Pod that the release would run."""
    listed = namespace.kubectl(
        "get", "deployments", "-l", f"app.kubernetes.io/instance={release}", "-o", "json"
    )
    templates = [item["spec"]["template"] for item in json.loads(listed)["items"]]
    return [*templates, yaml.safe_load(namespace.helm("get", "hooks", release))]


def test_every_option_installs_and_its_pods_meet_the_restricted_standard(cluster):
    namespace = cluster.namespace(**{"pod-security.kubernetes.io/enforce": "restricted"})
    namespace.install("demo", EVERYTHING)
    pods = pods_of(namespace, "demo")
    assert len(pods) == 3
    for pod in pods:
        body = {"metadata": {"name": "trial"}, "spec": pod["spec"]}
        spec = namespace.call("POST", "pods?dryRun=All&fieldValidation=Strict", body)["spec"]
        assert spec["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
        assert spec["enableServiceLinks"] is False
    monitor = namespace.get("servicemonitor", "demo-kvrouter")
    service = namespace.get("service", "demo-kvrouter-metrics")
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    )
    assert monitor["spec"]["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]


def test_generated_keys_outlive_upgrades_and_only_real_changes_roll_the_pods(namespace):
    def upgrade(values):
        namespace.install("demo", {"redis": {"bundled": {"enabled": True}}} | values)
        template = namespace.get("deployment", "demo-kvrouter")["spec"]["template"]
        return namespace.get("secret", "demo-kvrouter")["data"], template

    secret, template = upgrade({})
    assert len(base64.b64decode(secret["admin-key"])) >= 32
    assert upgrade({"replicaCount": 3}) == (secret, template)

    kept, reconfigured = upgrade({"config": {"policy": "overlap"}})
    assert kept == secret
    assert reconfigured != template

    changed, rekeyed = upgrade({"keys": {"admin": "chosen"}})
    assert changed == secret | {"admin-key": base64.b64encode(b"chosen").decode()}
    assert rekeyed != template


def test_more_replicas_without_redis_leave_the_release_as_it_was(namespace):
    namespace.install("demo")
    with pytest.raises(Refused, match=r"redis\.bundled\.enabled=true"):
        namespace.install("demo", {"replicaCount": 2})
    assert namespace.get("deployment", "demo-kvrouter")["spec"]["replicas"] == 1


def test_upgrades_with_the_autoscaler_keep_the_running_replicas(namespace):
    def upgrade(values):
        namespace.install("demo", {"redis": {"url": "redis://r"}} | values)
        return namespace.get("deployment", "demo-kvrouter")["spec"]["replicas"]

    autoscaled = {"autoscaling": {"enabled": True}}
    assert [upgrade({"replicaCount": 3}), upgrade(autoscaled)] == [3, 3]
    namespace.kubectl("scale", "deployment/demo-kvrouter", "--replicas=5")
    assert upgrade(autoscaled) == 5


def test_the_strategy_can_change_on_upgrade(namespace):
    namespace.install("demo")
    namespace.install("demo", {"strategy": {"type": "Recreate"}})
    assert namespace.get("deployment", "demo-kvrouter")["spec"]["strategy"] == {"type": "Recreate"}


def test_releases_share_a_namespace_and_each_service_selects_only_its_own_pods(namespace):
    releases = ["kvrouter", "kvrouter-redis", "1.0", "x" * 52 + "a", "x" * 52 + "b"]
    for release in releases:
        namespace.install(release, EVERYTHING)
    labels = [pod["metadata"]["labels"] for name in releases for pod in pods_of(namespace, name)]
    services = namespace.call("GET", "services")["items"]
    assert len(services) == 3 * len(releases)
    for service in services:
        assert sum(service["spec"]["selector"].items() <= own.items() for own in labels) == 1


def test_one_release_name_watches_one_fleet_from_two_namespaces(cluster):
    engines, homes = cluster.namespace(), [cluster.namespace(), cluster.namespace()]
    discovery = {"podSelector": "app=vllm", "namespace": engines.name}
    for home in homes:
        home.install("demo", EVERYTHING | {"discovery": discovery})
    homes[0].helm("uninstall", "demo")
    token = homes[1].token("demo-kvrouter")
    assert engines.may(token, "GET", "pods")
    assert not homes[1].may(token, "GET", "pods")


def test_the_routers_account_only_reads_pods(namespace):
    namespace.install("demo", PODS)
    namespace.add_pod("a")
    token = namespace.token("demo-kvrouter")
    assert namespace.may(token, "GET", "pods")
    assert not namespace.may(token, "GET", "secrets")
    assert not namespace.may(token, "DELETE", "pods/a")


def test_the_example_is_accepted_and_its_engines_match_the_routers_selector(namespace):
    namespace.kubectl("apply", "--validate=strict", "-f", CHART / "examples" / "vllm.yaml")
    values = yaml.safe_load((CHART / "examples" / "vllm-values.yaml").read_text())
    notes = namespace.install("kvrouter", values | {"image": {"repository": "example/kvrouter"}})
    template = namespace.get("deployment", "vllm")["spec"]["template"]
    template["metadata"]["name"] = "engine"
    namespace.call("POST", "pods", template)
    assert "engine" in namespace.kubectl("get", "pods", "-l", values["discovery"]["podSelector"])
    assert f"http://kvrouter.{namespace.name}.svc:8080/v1" in notes
    assert "WARNING" not in notes


def test_an_ingress_is_refused_if_the_tenants_secret_holds_no_key(namespace):
    values = {"ingress": {"enabled": True}, "tenants": {"existingSecret": "teams"}}
    file = {"tenants.yaml": "tenants: [{name: a}]"}
    namespace.call("POST", "secrets", {"metadata": {"name": "teams"}, "stringData": file})
    with pytest.raises(Refused, match="no client key"):
        namespace.install("demo", values)
    file = {"tenants.yaml": "tenants: [{name: a, keys: [k]}]"}
    namespace.call("PATCH", "secrets/teams", {"stringData": file})
    namespace.install("demo", values)
    assert namespace.get("ingress", "demo-kvrouter")


def test_the_notes_warn_of_what_is_missing(namespace):
    notes = namespace.install("demo")
    for warning in ("has no workers", "No kvrouter image is published"):
        assert warning in notes
