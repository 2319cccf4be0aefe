"""What the chart renders and refuses, with no cluster."""

import json
import re

import pytest
import yaml

from api.config.settings import Settings
from router.fleet.spec import WorkerSpec
from tests.support.cluster import CHART, Refused, only, render, run

pytestmark = pytest.mark.slow
BUNDLED = {"redis": {"bundled": {"enabled": True}}}
PICKER = {"enabled": True, "pool": {"matchLabels": {"app": "vllm"}}}


def config_of(objects):
    return yaml.safe_load(only(objects, "ConfigMap")["data"]["config.yaml"])


def pod_of(objects):
    return only(objects, "Deployment", "demo-kvrouter")["spec"]["template"]


def test_the_chart_lints_with_its_example():
    assert "0 chart(s) failed" in run(
        "helm", "lint", "--strict", CHART, "-f", CHART / "examples" / "vllm-values.yaml"
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"replicaCount": 2}, "More than one replica needs Redis"),
        ({"autoscaling": {"enabled": True}}, "More than one replica needs Redis"),
        ({"autoscaling": {"enabled": True, "minReplicas": 9}} | BUNDLED, "is above"),
        ({"redis": {"url": "redis://r", "existingSecret": "s"}}, "only one of"),
        ({"redis": {"url": "r:6379"}}, "redis.url"),
        ({"keys": {"worker": "k"}}, "keys.worker needs keys.api"),
        ({"keys": {"api": "k", "existingSecret": "s"}}, "Move them into that Secret"),
        ({"workers": [{"url": "http://w", "api_key": "k"}]}, "Set keys.worker"),
        ({"workers": ["http://user:k@w"]}, "Set keys.worker"),
        ({"workers": [{"url": "http://w", "apiKey": "k"}]}, "apiKey"),
        ({"config": {"admin_key": "k"}}, "Set keys.admin in place of config.admin_key"),
        ({"config": {"redis_url": "redis://r"}}, "Set redis.url"),
        ({"config": {"drain_seconds": 900}}, "Set shutdown.drainSeconds"),
        ({"config": {"polcy": "overlap"}}, "polcy"),
        ({"config": {"policy": "best"}}, "balanced"),
        ({"config": {"picker_port": 9002}}, "Set picker.port"),
        ({"picker": PICKER | {"enabled": False}}, "needs picker.enabled"),
        ({"picker": PICKER | {"port": 8080}}, "must all differ"),
        ({"picker": PICKER, "discovery": {"pool": "own"}}, "only one of picker.pool"),
        ({"picker": PICKER, "discovery": {"podSelector": "a=b"}}, "Drop discovery.podSelector"),
        ({"picker": PICKER, "discovery": {"namespace": "gpu"}}, "share a namespace"),
        ({"config": {"tls_cert": "/x"}}, "Set tls.existingSecret"),
        ({"replicas": 1}, "replicas"),
        ({"listen": {"port": 99999}}, "listen.port"),
        ({"serviceAccount": {"create": False}}, "needs serviceAccount.name"),
        ({"podLabels": {"app.kubernetes.io/name": "x"}}, "podLabels may not set"),
        ({"networkPolicy": {"workers": {"matchLabels": {"a": "b"}}}}, "protects nothing"),
    ],
)
def test_values_that_would_not_work_are_refused(values, message):
    with pytest.raises(Refused, match=message):
        render(values)


def test_keys_appear_only_in_the_secret():
    keys = {name: f"s3cret-{name}" for name in ("admin", "api", "ingest", "worker", "huggingFace")}
    objects = render({"keys": keys, "redis": {"url": "redis://:s3cret@r"}})
    encoded = only(objects, "Secret")["data"].values()
    others = json.dumps([o for o in objects if o["kind"] != "Secret"])
    assert len(set(encoded)) == 6
    assert not any(secret in others for secret in ["s3cret", *encoded])


def test_own_secrets_replace_the_charts():
    objects = render({"keys": {"existingSecret": "keys"}, "redis": {"existingSecret": "redis"}})
    variables = pod_of(objects)["spec"]["containers"][0]["env"]
    named = {v["valueFrom"]["secretKeyRef"]["name"] for v in variables if "valueFrom" in v}
    assert named == {"keys", "redis"}
    assert "Secret" not in {o["kind"] for o in objects}


def test_settings_keep_their_types():
    config = {"hold": False, "max_held": 0, "max_body_bytes": 1 << 27, "tokenize_seconds": 0.5}
    rendered = config_of(render({"config": config}))
    assert {name: repr(rendered[name]) for name in config} == {
        name: repr(value) for name, value in config.items()
    }


def test_the_grace_period_covers_the_delay_and_the_streams():
    objects = render({"shutdown": {"preStopSeconds": 7, "drainSeconds": 600}})
    pod = pod_of(objects)["spec"]
    assert pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"] == ["sleep", "7"]
    assert config_of(objects)["drain_seconds"] == 600
    assert pod["terminationGracePeriodSeconds"] > 607


def test_without_pod_discovery_the_router_has_no_token_and_no_role():
    objects = render({"discovery": {"dns": "engines:8000"}})
    assert config_of(objects)["discover_dns"] == "engines:8000"
    assert pod_of(objects)["spec"]["automountServiceAccountToken"] is False
    assert "Role" not in {o["kind"] for o in objects}


def test_the_picker_stays_inside_the_cluster_and_its_policy():
    picker = PICKER | {"tls": False, "pool": PICKER["pool"] | {"targetPorts": [8000, 8001]}}
    policy = {"enabled": True, "workers": {"matchLabels": {"app": "vllm"}}}
    objects = render({"picker": picker, "networkPolicy": policy, "service": {"type": "NodePort"}})

    def open_ports(name):
        return [
            p["port"] for p in only(objects, "NetworkPolicy", name)["spec"]["ingress"][0]["ports"]
        ]

    assert "--no-picker-tls" in pod_of(objects)["spec"]["containers"][0]["args"]
    assert only(objects, "Service", "demo-kvrouter-picker")["spec"]["type"] == "ClusterIP"
    assert len(only(objects, "Service", "demo-kvrouter")["spec"]["ports"]) == 1
    assert open_ports("demo-kvrouter") == [8080, 9002, 9003]
    assert open_ports("demo-kvrouter-workers.llm") == [8000, 8001]


def test_values_kept_from_a_chart_without_the_picker_still_render():
    def pod(values):
        return pod_of(render(values))["spec"]

    assert pod({"picker": None, "discovery": {"pool": None}}) == pod({})
    unset = dict.fromkeys(["port", "healthPort", "tls", "pool"])
    assert pod({"picker": unset | {"enabled": True}}) == pod({"picker": {"enabled": True}})


def test_the_autoscaler_owns_the_replica_count():
    objects = render({"autoscaling": {"enabled": True}} | BUNDLED)
    assert "replicas" not in only(objects, "Deployment", "demo-kvrouter")["spec"]


def test_releases_that_share_a_redis_stay_apart():
    values = {"redis": {"url": "redis://r"}}
    places = [("a", "x"), ("a", "y"), ("b", "x")]
    assert len({config_of(render(values, *place))["redis_prefix"] for place in places}) == 3


def test_event_ports_are_open_only_to_the_router_and_the_engines():
    objects = render(yaml.safe_load((CHART / "examples" / "vllm-values.yaml").read_text()))
    policy = only(objects, "NetworkPolicy", "demo-kvrouter-workers.llm")["spec"]
    engines = yaml.safe_load((CHART / "examples" / "vllm.yaml").read_text())["spec"]["selector"]
    router = only(objects, "Deployment")["spec"]["selector"]
    anyone, trusted = policy["ingress"]
    assert policy["podSelector"] == engines
    assert anyone == {"ports": [{"port": 8000}]}
    assert [peer["podSelector"] for peer in trusted["from"]] == [router, engines]


def test_the_schema_knows_the_routers_settings_and_a_workers_fields():
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    (set_elsewhere,) = schema["config"]["patternProperties"]
    settings = {name for name in Settings.model_fields if not re.match(set_elsewhere, name)}
    assert schema["config"]["properties"].keys() == settings
    assert schema["workers"]["items"]["properties"].keys() == WorkerSpec.model_fields.keys()


def test_with_a_certificate_everything_that_calls_the_router_uses_https():
    monitoring = {"serviceMonitor": {"enabled": True}}
    objects = render({"tls": {"existingSecret": "cert"}, "monitoring": monitoring})
    pod = pod_of(objects)["spec"]
    (router,) = pod["containers"]
    assert "--tls-cert=/etc/kvrouter-tls/tls.crt" in router["args"]
    assert {"name": "tls", "secret": {"secretName": "cert"}} in pod["volumes"]
    assert "/etc/kvrouter-tls" in [mount["mountPath"] for mount in router["volumeMounts"]]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert router[probe]["httpGet"]["scheme"] == "HTTPS"
    assert only(objects, "ServiceMonitor")["spec"]["endpoints"][0]["scheme"] == "https"
    assert only(objects, "Pod")["spec"]["containers"][0]["env"][0]["value"].startswith("https://")
