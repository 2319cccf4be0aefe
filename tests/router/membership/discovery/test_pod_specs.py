import msgspec
import pytest

from router.membership.discovery.pod import Pod
from router.membership.discovery.pod_specs import PodSpecs
from router.options import RouterOptions
from tests.router.membership.discovery.fake_api import pod


def after(*pods, **options):
    specs = PodSpecs(RouterOptions(**options))
    for one in pods:
        specs.update(msgspec.convert(one, Pod))
    return specs


def incarnation(*pods):
    return after(*pods).found[0].incarnation


@pytest.mark.parametrize("change", [{"ready": False}, {"deletionTimestamp": "2026-01-01T00:00Z"}])
def test_a_member_that_is_unready_or_terminating_drains_and_keeps_its_cache(change):
    (found,) = after(pod("a"), pod("a", **change)).found
    assert found.spec.draining
    assert found.incarnation == incarnation(pod("a"))


def test_a_member_that_is_ready_again_takes_traffic():
    assert after(pod("a"), pod("a", ready=False), pod("a")).found == after(pod("a")).found


def test_a_pod_that_loses_its_address_leaves():
    assert after(pod("a"), pod("a", ip=None)).found == []


def test_an_evicted_pod_leaves_although_it_still_shows_an_address():
    evicted = pod("a", ready=False)
    evicted["status"]["phase"] = "Failed"
    assert after(pod("a"), evicted).found == []


def test_a_pending_pod_with_no_status_is_read():
    assert after({"metadata": {"name": "a", "uid": "1"}}).found == []


def test_a_replacement_of_the_same_name_joins_afresh():
    assert after(pod("a"), pod("a", uid="2", ready=False)).found == []
    assert incarnation(pod("a"), pod("a", uid="2")) != incarnation(pod("a"))


@pytest.mark.parametrize(
    ("annotations", "restarted", "loses_cache"),
    [
        ({}, "engine", True),
        ({}, "sidecar", False),
        ({"container": "sidecar"}, "sidecar", True),
        ({"container": "sidecar"}, "engine", False),
        ({"port": "9000"}, "engine", True),
        ({"port": "9000"}, "sidecar", True),
    ],
)
def test_the_cache_goes_with_whichever_container_may_be_the_engine(
    annotations, restarted, loses_cache
):
    first, later = pod("a", annotations), pod("a", annotations, restarts={restarted: 1})
    assert (incarnation(first, later) != incarnation(first)) == loses_cache


def test_annotations_override_the_defaults():
    annotations = {
        "port": "30000",
        "events-port": "6000, 6001",
        "replay-port": "",
        "role": "prefill",
        "model": "m",
        "engine": "sglang",
        "draining": "true",
        "block-size": "64",
        "capacity-tokens": "1000",
        "report-mode": "full",
        "routing-group": "g",
        "pool": '{"master": "http://127.0.0.1:9003", "model": "m"}',
    }
    specs = after(pod("a", annotations, ip="::1"), discover_replay_port=5657)
    assert specs.complaints == []
    assert specs.found[0].spec.model_dump(exclude_defaults=True) == {
        "id": "a",
        "url": "http://[::1]:30000",
        "events": ["tcp://[::1]:6000", "tcp://[::1]:6001"],
        "role": "prefill",
        "model": "m",
        "engine": "sglang",
        "draining": True,
        "block_size": 64,
        "capacity_tokens": 1000,
        "report_mode": "full",
        "routing_group": "g",
        "pool": {"master": "http://127.0.0.1:9003", "model": "m"},
    }


@pytest.mark.parametrize(
    ("key", "value", "fix"),
    [
        ("port", "0", "from 1 to 65535"),
        ("port", "", "from 1 to 65535"),
        ("port", "9" * 5000, "from 1 to 65535"),
        ("port", "80@127.0.0.9", "from 1 to 65535"),
        ("events-port", "70000", "from 1 to 65535"),
        ("replay-port", "1,2", "of the same rank"),
        ("role", "Prefill", "'prefill'"),
        ("model", "a\nb", "printable"),
        ("block-size", "big", "integer"),
        ("container", "vllm", "sidecar, engine"),
        ("pool", "{", "JSON"),
        ("pool", "{}", "master"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_annotation_is_named_with_its_fix(key, value, fix):
    specs = after(pod("a", {key: value}), discover_events_port=5557)
    (complaint,) = specs.complaints
    assert specs.found == []
    assert f"kvrouter.io/{key} is" in complaint
    assert fix in complaint
    assert complaint.isprintable() and len(complaint) < 300


def test_a_member_outlives_a_bad_annotation_and_still_drains():
    specs = after(pod("a", {"role": "decode"}), pod("a", {"role": "oops"}, ready=False))
    assert (specs.found[0].spec.role, specs.found[0].spec.draining) == ("decode", True)
    assert "keeps its earlier settings" in specs.complaints[0]


def test_a_misspelt_annotation_is_reported_and_the_pod_joins():
    specs = after(pod("a", {"event-port": "5557"}))
    assert specs.found == after(pod("a")).found
    assert "unknown annotation kvrouter.io/event-port" in specs.complaints[0]
