"""The router, started as the chart starts it, follows Pods on a real API server."""

import itertools
import json
import re
import urllib.error

import pytest

from tests.cluster.engine import Engine
from tests.cluster.node import Router
from tests.support.cluster import PATIENCE_SECONDS, wait_for
from tests.support.router import free_port

pytestmark = pytest.mark.slow
PODS = {"discovery": {"podSelector": "app=vllm"}}
TAKING_TURNS = PODS | {"config": {"policy": "round-robin"}}
PROMPT = list(range(100))
_fresh = itertools.count(1000)


def expect(router, field="state", **workers):
    wait_for(lambda: router.workers(field) == workers, lambda: str(router.workers(field)))


def answerers(router, key=None):
    bodies = ({"model": "m", "prompt": [next(_fresh)] * 40} for _ in range(8))
    return {router.json("/v1/completions", body, key)["choices"][0]["text"] for body in bodies}


def has_problem(router):
    return re.search(r"^kvrouter_router_problem\{.*\} 1", router.text("/metrics"), re.MULTILINE)


def start_stream(router):
    stream = router.open("/v1/completions", {"model": "m", "prompt": PROMPT, "stream": True})
    assert stream.readline().startswith(b"data: {")
    return stream


def test_traffic_follows_pods_that_come_turn_unready_and_go(namespace, node, add_engine):
    add_engine("a")
    add_engine("b", ready=False)
    add_engine("stranger", app="other")
    router = node.start_router(TAKING_TURNS)
    assert answerers(router) == {"a"}

    namespace.set_status("b", ready=True)
    add_engine("c")
    expect(router, a="ready", b="ready", c="ready")
    assert answerers(router) == {"a", "b", "c"}

    namespace.set_status("a", ready=False)
    expect(router, a="draining", b="ready", c="ready")
    assert answerers(router) == {"b", "c"}

    namespace.set_status("a", ready=True)
    namespace.delete_pod("b")
    expect(router, a="ready", c="ready")
    assert answerers(router) == {"a", "c"}
    assert 'worker="b"' not in router.text("/metrics")


def test_a_pod_deleted_while_the_watch_was_down_leaves(namespace, node, add_engine):
    add_engine("a")
    add_engine("b")
    router = node.start_router(TAKING_TURNS)
    expect(router, a="ready", b="ready")
    assert not has_problem(router)

    node.api_link.is_cut = True
    wait_for(lambda: has_problem(router))
    # Its engine still answers, so only discovery can tell that it is gone.
    namespace.delete_pod("a")
    add_engine("c")
    assert answerers(router) == {"a", "b"}

    node.api_link.is_cut = False
    expect(router, b="ready", c="ready")
    assert answerers(router) == {"b", "c"}
    wait_for(lambda: not has_problem(router))


def test_a_terminating_pod_gets_nothing_new_and_finishes_its_stream(namespace, node, add_engine):
    leaving = add_engine("a")
    router = node.start_router(TAKING_TURNS)
    with start_stream(router) as stream:
        add_engine("b")
        namespace.terminate_pod("a")
        expect(router, a="draining", b="ready")
        assert answerers(router) == {"b"}
        leaving.may_finish.set()
        assert b"[DONE]" in stream.read()


def test_a_terminating_router_finishes_its_stream(node, add_engine):
    engine = add_engine("a")
    router = node.start_router(PODS)

    def has_stopped_listening():
        try:
            return not router.text("/healthz")
        except OSError:
            return True

    with start_stream(router) as stream:
        router.process.terminate()
        wait_for(has_stopped_listening)
        engine.may_finish.set()
        assert b"[DONE]" in stream.read()
    router.process.wait(PATIENCE_SECONDS)
    assert all(json.loads(line) for line in router.log.read_text().splitlines())


def test_an_unready_pod_keeps_its_cache_and_a_restarted_one_loses_it(namespace, node, add_engine):
    engine = add_engine("a")
    router = node.start_router(PODS)
    engine.store(PROMPT)
    expect(router, "blocks", a=6)
    # With nothing to replay, blocks that are dropped cannot come back.
    engine.publisher.forget()

    namespace.set_status("a", ready=False)
    expect(router, a="draining")
    assert router.workers("blocks") == {"a": 6}

    namespace.set_status("a", restarts=1)
    expect(router, a="ready")
    assert router.workers("blocks") == {"a": 0}


def test_an_upgrade_brings_new_settings_and_keys_and_keeps_the_admin_key(node):
    old = node.start_router({})
    assert old.workers() == {}

    engine = node.enter_context(Engine("fixed"))
    workers = [{"id": "fixed", "url": f"http://127.0.0.1:{engine.server_port}"}]
    new = node.start_router({"workers": workers, "keys": {"api": "client", "worker": "engine"}})
    assert new.admin_key == old.admin_key
    assert answerers(new, key="client") == {"fixed"}
    assert engine.keys == {"Bearer engine"}
    for refused in (lambda: answerers(new, key=""), lambda: new.text("/v1/workers", key="client")):
        with pytest.raises(urllib.error.HTTPError, match=r"40[13]"):
            refused()


def test_drains_and_registrations_outlive_the_routers_container(node, add_engine):
    add_engine("a")
    router = node.start_router(PODS)
    expect(router, a="ready")
    router.open("/v1/workers/a", {"draining": True}, method="PUT").close()
    router.json("/v1/workers", {"id": "registered", "model": "other"})
    expect(node.restart_container(router), a="draining", registered="ready")


def test_the_metrics_port_has_tenants_series_and_nothing_else(node, add_engine):
    add_engine("a")
    port, tenants = free_port(), {"list": [{"name": "search", "keys": ["k"], "isolated": False}]}
    router = node.start_router(PODS | {"monitoring": {"port": port}, "tenants": tenants})
    assert answerers(router, key="k") == {"a"}
    prometheus = Router(router.process, port, "", router.log)
    assert 'tenant="search"' in prometheus.text("/metrics")
    assert 'tenant="search"' not in router.text("/metrics", key="")
    with pytest.raises(urllib.error.HTTPError, match="404"):
        prometheus.text("/v1/models")


def test_the_helm_test_fails_a_published_router_that_takes_no_client_key(namespace, node):
    keys = {"admin-key": "k", "api-key": ""}
    namespace.call("POST", "secrets", {"metadata": {"name": "own"}, "stringData": keys})
    ingress = {"ingress": {"enabled": True}}
    node.start_router(ingress | {"keys": {"existingSecret": "own"}})
    assert "asks clients for no key" in node.run_helm_test().stderr
    node.start_router(ingress | {"keys": {"api": "client"}})
    assert node.run_helm_test().returncode == 0


def test_replicas_meet_through_the_bundled_redis(node, add_engine):
    values = PODS | {"replicaCount": 2, "redis": {"bundled": {"enabled": True}}}
    engine = add_engine("a")
    first = node.start_router(values)
    first.json("/v1/workers", {"id": "registered", "model": "other"})
    second = node.start_router(values)
    expect(second, a="ready", registered="ready")
    with start_stream(first):
        expect(second, "active_requests", a=1, registered=0)
        engine.may_finish.set()


def test_dns_discovery_needs_no_account(node):
    port = node.enter_context(Engine("a")).server_port
    assert answerers(node.start_router({"discovery": {"dns": f"localhost:{port}"}})) == {"a"}


def test_the_helm_test_passes_only_once_a_worker_is_ready(node, add_engine):
    router = node.start_router(PODS)
    failed = node.run_helm_test()
    assert failed.returncode
    assert "No worker takes traffic" in failed.stderr

    add_engine("a")
    expect(router, a="ready")
    passed = node.run_helm_test()
    assert passed.returncode == 0
    assert "a: ready" in passed.stdout
