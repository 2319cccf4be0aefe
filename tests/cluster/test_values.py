"""What the chart renders and refuses, with no cluster."""

import json
import re

import pytest
import yaml

from api.server.settings import Settings
from router.fleet.load.sessions import RECENT_SECONDS
from router.fleet.spec import PeerSpec, WorkerSpec
from tests.support.cluster import CHART, Refused, only, render, run

pytestmark = pytest.mark.slow
BUNDLED = {"redis": {"bundled": {"enabled": True}}}
PICKER = {"enabled": True, "pool": {"matchLabels": {"app": "vllm"}}}
GATEWAY = [{"podSelector": {"matchLabels": {"app": "gateway"}}}]
MONITORED = {"monitoring": {"serviceMonitor": {"enabled": True}}}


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
        ({"commonLabels": {"helm.sh/chart": "x"}}, "commonLabels may not set"),
        ({"config": {"tenant_header": "x-team"}}, "any Pod could act as any tenant"),
        ({"image": {"digest": "latest"}}, "image.digest"),
        ({"monitoring": {"port": 8080}}, "must all differ"),
        ({"config": {"metrics_port": 9090}}, "Set monitoring.port"),
        ({"networkPolicy": {"workers": {"matchLabels": {"a": "b"}}}}, "protects nothing"),
    ],
)
def test_values_that_would_not_work_are_refused(values, message):
    with pytest.raises(Refused, match=message):
        render(values)


@pytest.mark.parametrize(
    "published",
    [
        {"ingress": {"enabled": True}},
        *({"service": {"type": t}} for t in ("NodePort", "LoadBalancer")),
    ],
)
def test_a_published_router_needs_a_client_key_or_leave_by_name(published):
    for keyless in ({}, {"keys": {"admin": "k"}}, {"tenants": {"list": [{"name": "a"}]}}):
        with pytest.raises(Refused, match=r"Set keys\.api.*insecure\.publishWithoutKey"):
            render(published | keyless)
    assert render(published | {"keys": {"api": "k"}})
    assert render(published | {"tenants": {"list": [{"name": "a", "keys": ["k"]}]}})
    assert render(published | {"insecure": {"publishWithoutKey": True}})


def test_a_published_router_does_not_start_from_a_secret_that_lacks_its_client_key():
    def is_optional(values):
        pod = pod_of(render(values | {"keys": {"existingSecret": "own"}}))["spec"]
        (key,) = [v for v in pod["containers"][0]["env"] if v["name"] == "KVROUTER_API_KEY"]
        return key["valueFrom"]["secretKeyRef"]["optional"]

    ingress = {"ingress": {"enabled": True}}
    assert not is_optional(ingress)
    assert is_optional({})
    assert is_optional(ingress | {"tenants": {"list": [{"name": "a", "keys": ["k"]}]}})
    named = {"config": {"tenant_header": "x-team"}}
    assert not is_optional(named)
    assert is_optional(named | {"networkPolicy": {"enabled": True, "from": GATEWAY}})
    assert is_optional(named | {"insecure": {"tenantsOpenToAnyPod": True}})


@pytest.mark.parametrize(
    "tenants",
    [
        {"config": {"tenant_header": "x-team"}},
        {"extraEnv": [{"name": "KVROUTER_TENANT_HEADER", "value": "x-team"}]},
        {"tenants": {"list": [{"name": "a", "keys": ["k"]}]}},
        {"tenants": {"existingSecret": "teams"}},
    ],
)
def test_a_picker_with_tenants_needs_its_callers_named_or_leave_by_name(tenants):
    values = tenants | {"picker": PICKER}
    for policy in ({}, {"enabled": True}, {"from": GATEWAY}):
        with pytest.raises(Refused, match=r"networkPolicy\.from.*insecure\.tenantsOpenToAnyPod"):
            render(values | {"networkPolicy": policy})
    assert render(values | {"networkPolicy": {"enabled": True, "from": GATEWAY}})
    assert render(values | {"insecure": {"tenantsOpenToAnyPod": True}})


def test_the_metrics_port_is_closed_until_asked_for_and_never_published():
    assert "metrics" not in json.dumps(pod_of(render())["spec"])
    prometheus = [{"podSelector": {"matchLabels": {"app": "prometheus"}}}]
    policy = {"enabled": True, "from": GATEWAY, "metricsFrom": prometheus}
    published = {"service": {"type": "LoadBalancer"}, "keys": {"api": "k"}}
    objects = render(MONITORED | published | {"networkPolicy": policy})
    assert only(objects, "Service", "demo-kvrouter-metrics")["spec"]["type"] == "ClusterIP"
    assert len(only(objects, "Service", "demo-kvrouter")["spec"]["ports"]) == 1
    rule = {"ports": [{"port": 9090}], "from": prometheus}
    assert only(objects, "NetworkPolicy")["spec"]["ingress"][1] == rule
    (relabeling,) = only(objects, "ServiceMonitor")["spec"]["endpoints"][0]["relabelings"]
    assert (relabeling["targetLabel"], relabeling["replacement"]) == ("job", "demo-kvrouter")


@pytest.mark.parametrize("values", [BUNDLED, {"config": {"state_dir": "/own"}}])
def test_state_that_is_kept_elsewhere_gets_no_volume(values):
    objects = render(values)
    assert config_of(objects).get("state_dir") == values.get("config", {}).get("state_dir")
    assert "router-state" not in json.dumps(pod_of(objects))


def test_a_digest_pins_every_container_of_the_router():
    digest = "sha256:" + "ab" * 32
    objects = render({"image": {"repository": "r/kvrouter", "tag": "1", "digest": digest}})
    for pod in (pod_of(objects), only(objects, "Pod")):
        assert pod["spec"]["containers"][0]["image"] == f"r/kvrouter@{digest}"


def test_common_labels_reach_every_object_and_pod_but_no_selector():
    values = BUNDLED | MONITORED | {"picker": PICKER, "networkPolicy": {"enabled": True}}
    objects = render(values | {"commonLabels": {"team": "a", "n": "1"}, "podLabels": {"team": "b"}})
    redis = only(objects, "Deployment", "demo-kvrouter-redis")["spec"]["template"]
    for each in [*objects, redis]:
        assert each["metadata"]["labels"].items() >= {("team", "a"), ("n", "1")}
        assert "team" not in json.dumps(each.get("spec", {}).get("selector"))
    assert pod_of(objects)["metadata"]["labels"].items() >= {("team", "b"), ("n", "1")}


def test_more_containers_and_variables_go_into_the_pod():
    first, beside = [{"name": "first", "image": "a"}], [{"name": "beside", "image": "b"}]
    sources = [{"secretRef": {"name": "otel"}}]
    values = {"initContainers": first, "extraContainers": beside, "envFrom": sources}
    pod = pod_of(render(values))["spec"]
    router, *others = pod["containers"]
    assert (pod["initContainers"], others, router["envFrom"]) == (first, beside, sources)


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
    published = {"service": {"type": "NodePort"}, "keys": {"api": "k"}}
    objects = render({"picker": picker, "networkPolicy": policy} | published)

    def open_ports(name):
        return [
            p["port"] for p in only(objects, "NetworkPolicy", name)["spec"]["ingress"][0]["ports"]
        ]

    assert "--no-picker-tls" in pod_of(objects)["spec"]["containers"][0]["args"]
    assert only(objects, "Service", "demo-kvrouter-picker")["spec"]["type"] == "ClusterIP"
    assert len(only(objects, "Service", "demo-kvrouter")["spec"]["ports"]) == 1
    assert open_ports("demo-kvrouter") == [8080, 9002, 9003]
    assert open_ports("demo-kvrouter-workers.llm") == [8000, 8001]


def test_values_kept_from_an_older_chart_still_render():
    def pod(values):
        return pod_of(render(values))["spec"]

    assert pod({"picker": None, "discovery": {"pool": None}}) == pod({})
    assert pod(dict.fromkeys(["insecure", "commonLabels", "envFrom", "initContainers"])) == pod({})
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
    engines = {"matchLabels": {"app": "vllm"}}
    objects = render({"networkPolicy": {"enabled": True, "workers": engines}})
    policy = only(objects, "NetworkPolicy", "demo-kvrouter-workers.llm")["spec"]
    router = only(objects, "Deployment")["spec"]["selector"]
    anyone, trusted = policy["ingress"]
    assert policy["podSelector"] == engines
    assert anyone == {"ports": [{"port": 8000}]}
    assert [peer["podSelector"] for peer in trusted["from"]] == [router, engines]


def test_the_examples_engines_close_their_event_ports_to_all_but_the_router_and_each_other():
    engines, policy = yaml.safe_load_all((CHART / "examples" / "vllm.yaml").read_text())
    (container,) = engines["spec"]["template"]["spec"]["containers"]
    ports = {port["name"]: {"port": port["containerPort"]} for port in container["ports"]}
    anyone, trusted, peers = policy["spec"]["ingress"]
    assert peers == {"from": [{"podSelector": engines["spec"]["selector"]}]}
    assert policy["spec"]["podSelector"] == engines["spec"]["selector"]
    assert anyone == {"ports": [ports["http"]]}
    assert trusted["ports"] == [ports["events"], ports["replay"]]
    (peer,) = trusted["from"]
    router = pod_of(render())["metadata"]["labels"]
    assert peer["podSelector"]["matchLabels"].items() <= router.items()


def test_the_examples_engines_stay_to_hand_their_sessions_over():
    template = next(yaml.safe_load_all((CHART / "examples" / "vllm.yaml").read_text()))["spec"][
        "template"
    ]
    (container,) = template["spec"]["containers"]
    peer = PeerSpec.model_validate_json(template["metadata"]["annotations"]["kvrouter.io/peer"])
    transfer = json.loads(container["args"][container["args"].index("--kv-transfer-config") + 1])
    assert transfer["kv_connector_extra_config"]["secondary_tiers"][0]["port"] == peer.port
    sleep = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert RECENT_SECONDS <= sleep < template["spec"]["terminationGracePeriodSeconds"]


def test_the_schema_knows_the_routers_settings_and_a_workers_fields():
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    (set_elsewhere,) = schema["config"]["patternProperties"]
    settings = {name for name in Settings.model_fields if not re.match(set_elsewhere, name)}
    assert schema["config"]["properties"].keys() == settings
    assert schema["workers"]["items"]["properties"].keys() == WorkerSpec.model_fields.keys()


def test_with_a_certificate_everything_that_calls_the_main_port_uses_https():
    objects = render({"tls": {"existingSecret": "cert"}} | MONITORED)
    pod = pod_of(objects)["spec"]
    (router,) = pod["containers"]
    assert "--tls-cert=/etc/kvrouter-tls/tls.crt" in router["args"]
    assert {"name": "tls", "secret": {"secretName": "cert"}} in pod["volumes"]
    assert "/etc/kvrouter-tls" in [mount["mountPath"] for mount in router["volumeMounts"]]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert router[probe]["httpGet"]["scheme"] == "HTTPS"
    assert "scheme" not in only(objects, "ServiceMonitor")["spec"]["endpoints"][0]
    assert only(objects, "Pod")["spec"]["containers"][0]["env"][0]["value"].startswith("https://")
