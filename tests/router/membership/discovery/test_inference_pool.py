import pytest

from tests.router.membership.discovery.fake_api import pod
from tests.support.cluster import following, until

LABELS = {"app": "vllm", "model": "llama"}


def urls(found):
    return {id: one.spec.url for id, one in found.items()}


async def test_the_pool_gives_the_selector_and_the_port(api, discover):
    api.put_pool(LABELS, [8100])
    api.put(pod("a", {"port": "9"}))
    async with following(discover(discover_pool="llama")) as lists:
        await until(lambda: api.watches)
    assert urls(lists[-1]) == {"a": "http://127.0.0.2:8100"}
    assert api.requests[-1].query["labelSelector"] == "app=vllm,model=llama"


@pytest.mark.parametrize(
    ("given", "events"), [("5557", [5557, 5558]), ("6000, 7000", [6000, 7000])]
)
async def test_each_port_is_a_worker_with_its_own_events(api, discover, given, events):
    api.put_pool(LABELS, [8000, 8001])
    api.put(pod("a", {"events-port": given}))
    async with following(discover(discover_pool="llama")) as lists:
        await until(lambda: lists)
    assert {id: one.spec.events for id, one in lists[-1].items()} == {
        "a:8000": f"tcp://127.0.0.2:{events[0]}",
        "a:8001": f"tcp://127.0.0.2:{events[1]}",
    }


@pytest.mark.parametrize("prefix", ["llm-d.ai", "inference.networking.k8s.io"])
async def test_a_pod_narrows_the_ports_to_its_active_ones(api, discover, prefix):
    api.put_pool(LABELS, [8000, 8001, 8002])
    for name, active in {"a": "8000, 8002,9999", "idle": ""}.items():
        api.put(pod(name))
        api.pods[name]["metadata"]["annotations"][f"{prefix}/active-ports"] = active
    discovery = discover(discover_pool="llama")
    async with following(discovery) as lists:
        await until(lambda: discovery.error)
    assert list(lists[-1]) == ["a:8000", "a:8002"]
    assert "The Pod idle is left out" in discovery.error


async def test_event_ports_that_no_longer_fit_the_pool_are_reported(api, discover):
    api.put_pool(LABELS, [8000, 8001])
    api.put(pod("a", {"events-port": "6000,7000"}))
    discovery = discover(discover_pool="llama")
    async with following(discovery) as lists:
        await until(lambda: api.watches)
        api.put_pool(LABELS, [8000, 8001, 8002])
        await until(lambda: discovery.error)
    assert "one for each of the pool's 3 ports" in discovery.error
    assert lists[-1] == {}


async def test_a_change_of_ports_is_followed_and_a_change_of_status_is_not(api, discover):
    api.put_pool(LABELS, [8000])
    api.put(pod("a"))
    async with following(discover(discover_pool="llama")) as lists:
        await until(lambda: api.watches)
        api.put_pool(LABELS, [8000], status={"parents": []})
        api.put(pod("b"))
        await until(lambda: "b" in lists[-1])
        assert len(api.requests) == 2
        api.put_pool(LABELS, [8001])
        await until(lambda: len(lists) == 3)
    assert set(urls(lists[-1]).values()) == {"http://127.0.0.2:8001"}


async def test_a_pool_may_come_late_and_go(api, discover):
    api.put(pod("a"))
    discovery = discover(discover_pool="llama")
    async with following(discovery) as lists:
        await until(lambda: discovery.error)
        assert "The InferencePool llama does not exist in the namespace llm" in discovery.error
        api.put_pool(LABELS, [8000])
        await until(lambda: discovery.error is None)
        api.delete_pool()
        await until(lambda: discovery.error)
    assert [list(found) for found in lists] == [[], ["a"], []]


async def test_a_pool_without_labels_names_no_pod(api, discover):
    api.put_pool({}, [8000])
    api.put(pod("a"))
    discovery = discover(discover_pool="llama")
    async with following(discovery) as lists:
        await until(lambda: discovery.error)
    assert "has no selector" in discovery.error
    assert lists == [{}]


@pytest.mark.parametrize(
    ("status", "remedy"),
    [(403, "may list and watch inferencepools in llm"), (404, "Install the InferencePool CRD")],
)
async def test_a_pool_that_cannot_be_read_keeps_its_workers(api, discover, status, remedy):
    api.put_pool(LABELS, [8000])
    api.put(pod("a"))
    discovery = discover(discover_pool="llama")
    async with following(discovery) as lists:
        await until(lambda: api.watches)
        api.refuse_pool = lambda query: status
        api.drop_watches()
        await until(lambda: discovery.error)
    assert remedy in discovery.error
    assert [list(found) for found in lists] == [["a"]]
