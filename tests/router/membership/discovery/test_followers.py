"""The further Pods of a LeaderWorkerSet's group."""

import pytest

from tests.router.membership.discovery.fake_api import pod
from tests.support.cluster import following, until
from tests.support.engines import answer
from tests.support.router import free_port


def member(name, index, port):
    labels = {"leaderworkerset.sigs.k8s.io/worker-index": str(index)}
    return pod(name, {"port": str(port)}, ip="127.0.0.1", labels=labels)


def port_of(worker):
    return worker.url.rpartition(":")[2]


async def test_followers_without_a_server_are_no_workers(api, discover, start_worker):
    health_only = await start_worker(routes={"/v1/models": answer(status=404)})
    api.put(member("leader", 0, free_port()))
    api.put(member("sglang", 1, port_of(health_only)))
    api.put(member("headless", 2, free_port()))
    discovery = discover()
    async with following(discovery) as lists:
        await until(lambda: len(health_only.seen) > 2)
    assert [list(found) for found in lists] == [["leader"]]
    assert discovery.error is None


@pytest.mark.parametrize("key", [None, "secret"])
async def test_those_with_a_server_of_their_own_are(api, discover, start_worker, key):
    early = await start_worker(key=key)
    late = await start_worker(routes={"/v1/models": answer(status=503)})
    api.put(member("early", 1, port_of(early)))
    api.put(member("late", 2, port_of(late)))
    async with following(discover()) as lists:
        await until(lambda: lists)
        await early.stop()  # From now on it is a worker that is down.
        late.routes.clear()
        await until(lambda: "late" in lists[-1])
    assert [list(found) for found in lists] == [["early"], ["early", "late"]]
