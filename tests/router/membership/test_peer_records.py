"""A worker's `peer` in the store, where replicas of earlier releases read and write too."""

import json
import shutil

import msgspec

from router.membership.discovery.pod import Pod
from router.membership.discovery.pod_specs import PodSpecs
from router.options import RouterOptions
from tests.router.membership.discovery.fake_api import pod
from tests.support.peers import TURN, leave_on_a, specs_of, start_peers
from tests.support.router import eventually
from tests.support.tools import ROOT

PEER = {"group": "rev3", "port": 5710, "host": "a.test"}


def records_in(folder):
    return {file: json.loads(file.read_bytes()) for file in folder.glob("records/*.json")}


async def test_the_first_folder_with_peers_opens_whole(start_router, tmp_path):
    shutil.copytree(ROOT / "tests/samples/state-dir-1-peers", tmp_path / "state")
    router = await start_router({"id": "b", "model": "m"}, state_dir=tmp_path / "state")
    peers = {id: worker["peer"] for id, worker in (await router.workers()).items()}
    assert peers == {"a": PEER, "b": {"group": "rev3", "port": 5711, "host": "b.test"}}


async def test_a_peer_stays_through_changes_and_goes_with_its_worker(start_router, tmp_path):
    router = await start_router(state_dir=tmp_path)
    await router.add("a", peer=PEER)
    for change in ({"draining": True}, {"model": "other"}):
        assert (await router.ok("PUT", "/v1/workers/a", change))["peer"] == PEER
    await router.stop()
    # An earlier release would leave out a worker whose own record had the field.
    (own,) = [record for record in records_in(tmp_path).values() if not record["overlay"]]
    assert "peer" not in own["fields"]
    router = await start_router(state_dir=tmp_path)
    assert (await router.worker("a"))["peer"] == PEER
    await router.ok("DELETE", "/v1/workers/a")
    assert [record["fields"] for record in records_in(tmp_path).values()] == [None, None]
    assert (await router.add("a"))["peer"] is None


async def test_a_listed_workers_peer_can_be_cleared_and_given_back(start_router):
    router = await start_router({"id": "a", "model": "m", "peer": PEER})
    for change, expected in (
        ({"peer": None}, None),
        ({"draining": True}, None),
        ({"peer": PEER}, PEER),
    ):
        assert (await router.ok("PUT", "/v1/workers/a", change))["peer"] == expected


async def test_a_worker_that_an_earlier_release_registered_anew_inherits_no_group(
    start_router, tmp_path
):
    shutil.copytree(ROOT / "tests/samples/state-dir-1-peers", tmp_path / "state")
    for file, record in records_in(tmp_path / "state").items():
        if record["id"] == "a":
            file.write_text(json.dumps(record | {"created": record["created"] + 1}))
    assert (await (await start_router(state_dir=tmp_path / "state")).worker("a"))["peer"] is None


async def test_every_replica_knows_the_peer_and_its_sessions(
    start_router, start_worker, redis_server
):
    one, two = [await start_router(redis_url=redis_server.url) for _ in range(2)]
    for spec in specs_of(*await start_peers(start_worker)):
        await one.ok("POST", "/v1/workers", spec)
    await two.until_state("b", "ready")

    async def has_met():
        return (await one.ok("GET", "/dashboard/data"))["replicas"] == 2

    async def knows_the_session():
        return ((await two.worker("a"))["handover"] or {}).get("tokens") == len(TURN["prompt"])

    await eventually(has_met)
    await leave_on_a(one)
    await eventually(knows_the_session)


def test_a_terminating_pod_is_a_source_even_to_a_router_that_never_saw_it_serve():
    specs = PodSpecs(RouterOptions())
    for name, peer in (("a", '{"port": 5710, "group": "rev3"}'), ("b", "rev3")):
        leaving = pod(name, deletionTimestamp="2026-01-01T00:00Z")
        leaving["metadata"]["annotations"] = {"kvrouter.io/peer": peer}
        specs.update(msgspec.convert(leaving, Pod))
    (found,) = specs.found
    assert (found.spec.draining, found.spec.peer.group) == (True, "rev3")
    assert "kvrouter.io/peer" in specs.complaints[0]
