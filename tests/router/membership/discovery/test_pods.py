import time

import pytest

from tests.router.membership.discovery.fake_api import pod
from tests.support.cluster import following, until


async def test_ready_pods_join_with_the_default_ports(api, discover):
    api.put(pod("a"))
    api.put(pod("loading", ready=False))
    api.put(pod("leaving", deletionTimestamp="2026-01-01T00:00:00Z"))
    async with following(discover(discover_events_port=5557, discover_replay_port=5657)) as lists:
        await until(lambda: api.watches)
    assert list(lists[0]) == ["a"]
    assert lists[0]["a"].spec.model_dump(exclude_defaults=True) == {
        "id": "a",
        "url": "http://127.0.0.2:8000",
        "events": "tcp://127.0.0.2:5557",
        "replay": "tcp://127.0.0.2:5657",
    }
    watch = api.requests[-1]
    assert watch.match_info["namespace"] == "llm"
    assert (watch.query["labelSelector"], watch.query["resourceVersion"]) == ("app=vllm", "7")


async def test_an_empty_fleet_is_published_and_explained(api, discover):
    discovery = discover(discover_namespace="gpu")
    async with following(discovery) as lists:
        await until(lambda: discovery.error)
        assert lists == [{}]
        assert "No Pod in the namespace gpu has the labels 'app=vllm'" in discovery.error
        api.put(pod("a"))
        await until(lambda: lists[-1])
        assert discovery.error is None


async def test_only_changes_are_published(api, discover):
    api.put(pod("a"))
    async with following(discover()) as lists:
        await until(lambda: api.watches)
        api.put(pod("a", labels={"unrelated": "change"}))
        api.send({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "9"}}})
        api.delete("a")
        await until(lambda: not lists[-1])
    assert [list(found) for found in lists] == [["a"], []]


async def test_a_pod_of_a_megabyte_is_read(api, discover):
    async with following(discover()) as lists:
        await until(lambda: api.watches)
        api.put(pod("a", managedFields="x" * 2**20))
        await until(lambda: "a" in lists[-1])
    assert len(api.requests) == 2


async def test_half_a_list_is_never_published(api, discover):
    for number in range(250):
        api.put(pod(f"p{number}"))
    api.refuse = lambda query: 500 if "continue" in query else None
    discovery = discover()
    async with following(discovery) as lists:
        await until(lambda: discovery.error)
        api.refuse = lambda query: None
        await until(lambda: lists)
    assert len(lists[0]) == 250


@pytest.mark.parametrize(
    "ending",
    [None, {"type": "ERROR", "object": {"code": 410, "message": "too old"}}, b"<html>"],
    ids=["dropped", "expired", "garbled"],
)
async def test_a_deletion_that_the_watch_missed_is_found_by_relisting(api, discover, ending):
    api.pods = {"a": pod("a"), "b": pod("b")}
    async with following(discover()) as lists:
        await until(lambda: api.watches)
        del api.pods["a"]
        api.send(ending) if ending else api.drop_watches()
        await until(lambda: len(lists) == 2)
    assert list(lists[-1]) == ["b"]


async def test_an_expired_version_is_no_problem(api, discover):
    api.put(pod("a"))
    api.refuse = lambda query: 410 if "watch" in query else None
    discovery = discover()
    async with following(discovery):
        await until(lambda: len(api.requests) > 4)
    assert discovery.error is None


async def test_a_watch_that_falls_silent_is_replaced(api, discover):
    api.put(pod("a"))
    async with following(discover(relist_seconds=1)) as lists:
        await until(lambda: api.watches)
        api.pods.clear()
        await until(lambda: len(lists) == 2)
    assert lists[-1] == {}


async def test_the_fleet_is_kept_while_the_server_is_away(api, discover):
    api.put(pod("a"))
    discovery = discover()
    async with following(discovery) as lists:
        await until(lambda: api.watches)
        api.put(pod("a", ready=False))
        await until(lambda: lists[-1]["a"].spec.draining)
        api.refuse = lambda query: 503
        api.drop_watches()
        await until(lambda: discovery.error)
        assert "it answered 503, 'not now'. Known workers are kept." in discovery.error
        api.refuse = lambda query: None
        await until(lambda: discovery.error is None)
    assert len(lists) == 2


@pytest.mark.parametrize("where", ["header", "watch"])
async def test_a_busy_server_is_left_alone_for_as_long_as_it_asks(api, discover, where):
    async with following(discover()):
        await until(lambda: api.watches)
        asked_at = time.monotonic()
        if where == "header":
            api.refusal_headers = {"Retry-After": "1"}
            api.refuse = lambda query: 429
            api.drop_watches()
        else:
            status = {"code": 429, "details": {"retryAfterSeconds": 1}}
            api.send({"type": "ERROR", "object": status})
        await until(lambda: len(api.requests) > 3)
    assert time.monotonic() - asked_at >= 1


async def test_an_account_that_cannot_watch_is_told_so_throughout(api, discover, caplog):
    api.put(pod("a"))
    discovery, errors = discover(), []

    def refuse(query):
        errors.append(discovery.error)
        return 403 if "watch" in query else None

    api.refuse = refuse
    async with following(discovery):
        await until(lambda: len(errors) > 5)
    assert all("a Role that may list and watch pods in llm" in error for error in errors[2:])
    assert caplog.messages == [errors[-1]]


async def test_bad_annotations_are_reported_until_mended(api, discover):
    api.pods = {"a": pod("a", {"port": "x"}), "b": pod("b", {"port": "y"}), "c": pod("c")}
    discovery = discover()
    async with following(discovery) as lists:
        await until(lambda: discovery.error)
        assert list(lists[-1]) == ["c"]
        assert discovery.error == (
            "The Pod a is left out, as kvrouter.io/port is 'x': a port is a number from 1 to "
            "65535. Other Pods with faults: 1."
        )
        api.put(pod("a"))
        api.delete("b")
        await until(lambda: discovery.error is None)
    assert list(lists[-1]) == ["a", "c"]
