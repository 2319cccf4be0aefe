import asyncio
import shutil
from contextlib import closing

import pytest
from aiohttp import web

from indexer.kernel.packed import pack_tokens
from router.errors import CannotStart
from router.state.folder import Folder
from router.state.snapshots import Snapshots
from tests.support.bench import Bench
from tests.support.engines import without_events
from tests.support.events import removed_prompt, stored_prompt
from tests.support.router import eventually, free_port
from tests.support.tools import ROOT

PROMPT = list(range(70_000, 70_100))
OTHER = list(range(500, 600))


def snapshots(folder):
    return sorted((folder / "snapshots").iterdir())


async def test_a_restart_restores_workers_and_catches_up_before_ready(
    start_router, start_publisher, tmp_path
):
    publisher, first = start_publisher(), await start_router(state_dir=tmp_path)
    await first.add("live", events=publisher.endpoint, replay=publisher.replay_endpoint)
    await first.add("pushed", draining=True)
    await first.add("gone")
    await first.ok("DELETE", "/v1/workers/gone")
    await first.push("pushed", stored_prompt(PROMPT, cache_salt="tenant-secret"), rank=1, seq=4)
    await first.until_applied("live", publisher.publish(stored_prompt(PROMPT)))
    publisher.publish(stored_prompt(OTHER))
    await first.until_applied("live", 1)
    await first.stop()

    publisher.forget(before=1)
    publisher.publish(*removed_prompt(PROMPT, start=4))
    publisher.replay_delay = 0.1
    second = await start_router(state_dir=tmp_path)
    assert await second.overlap(PROMPT) == {"live": 64, "pushed": 0}
    assert await second.overlap(PROMPT, cache_salt="tenant-secret") == {"live": 0, "pushed": 96}
    pushed = await second.worker("pushed")
    assert (pushed["state"], pushed["ranks"]["1"]["last_seq"]) == ("draining", 4)

    everything = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"tenant-secret" not in everything
    assert pack_tokens(PROMPT[:2]) not in everything


async def test_what_was_acknowledged_or_saved_survives_sigkill(start_process, tmp_path):
    router = await start_process("--state-dir", tmp_path / "state", "--snapshot-seconds", 0.1)
    await router.add("a")
    await router.push("a", stored_prompt(PROMPT))
    await router.until(lambda: router.metric("snapshots_total", outcome="saved"), 1)
    await router.add("b")
    await router.kill()
    await router.start()
    assert await router.overlap(PROMPT) == {"a": 96, "b": 0}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-5], "cut short"),
        (lambda data: data[:8] + b"\x63" + data[9:], "version 99"),
    ],
)
async def test_a_bad_snapshot_is_set_aside_whole_with_a_message(
    start_router, tmp_path, damage, cause
):
    first = await start_router(state_dir=tmp_path)
    await first.add("a")
    await first.push("a", stored_prompt(PROMPT))
    await first.stop()
    (file,) = snapshots(tmp_path)
    file.write_bytes(damaged := damage(file.read_bytes()))

    second = await start_router(state_dir=tmp_path)
    assert await second.overlap(PROMPT) == {"a": 0}
    assert cause in (await second.problems("a"))["snapshot_unused"]
    await second.push("a", stored_prompt(OTHER))
    await second.stop()
    assert [file.read_bytes() for file in snapshots(tmp_path) if file.suffix == ".bad"] == [damaged]


async def test_a_good_save_ends_the_report_of_a_torn_snapshot(start_router, tmp_path):
    first = await start_router({"id": "a", "model": "m"}, state_dir=tmp_path)
    await first.push("a", stored_prompt(PROMPT))
    await first.stop()
    snapshots(tmp_path)[0].write_bytes(b"torn")
    second = await start_router(
        {"id": "a", "model": "m"}, state_dir=tmp_path, snapshot_seconds=0.05
    )
    assert list(await second.problems("a")) == ["snapshot_unused"]
    await second.push("a", stored_prompt(OTHER))
    await second.until(lambda: second.problems("a"), {})


async def test_a_model_whose_only_worker_is_down_at_a_restart_is_unavailable_not_unknown(
    start_router, start_worker, tmp_path
):
    worker, first = await start_worker(), await start_router(state_dir=tmp_path)
    await first.add("a")
    await first.ok("POST", "/v1/workers", {"id": "down", "url": worker.url})
    await first.stop()
    await worker.stop()
    second = await start_router(state_dir=tmp_path)
    reply = await second.chat("hi")
    assert (reply.status, "no answer yet from down" in reply.message) == (503, True)
    await second.ok("DELETE", "/v1/workers/down")
    assert (await second.chat("hi")).status == 404


@pytest.mark.parametrize("stale_rank", [0, 1])
async def test_a_rank_saved_before_its_engine_restarted_is_not_trusted(
    start_router, start_worker, tmp_path, stale_rank
):
    async def metrics(request):
        return web.Response(text=f"process_start_time_seconds {started_at}")

    async def restart_and_fill():
        router = await start_router({"id": "a", "url": worker.url}, state_dir=tmp_path)
        for rank in (0, 1):
            await router.push("a", stored_prompt(PROMPT if started_at == 1 else OTHER), rank=rank)
        await router.stop()

    worker, started_at = await start_worker(routes=without_events() | {"/metrics": metrics}), 1
    await restart_and_fill()
    file = snapshots(tmp_path)[stale_rank]
    stale, started_at = file.read_bytes(), 2
    await restart_and_fill()
    file.write_bytes(stale)
    router = await start_router({"id": "a", "url": worker.url}, state_dir=tmp_path)
    assert await router.overlap(PROMPT, "demo") == {"a": 0}


async def test_a_bad_registration_is_set_aside_and_the_rest_load(start_router, tmp_path):
    first = await start_router(state_dir=tmp_path)
    await first.add("a")
    await first.stop()
    (tmp_path / "records" / "torn.json").write_text('{"kind": "wor')
    second = await start_router(state_dir=tmp_path)
    assert list(await second.workers()) == ["a"]
    assert await second.metric("router_problem", code="record_unreadable") == 1
    assert len(list((tmp_path / "records").glob("torn.json.*.bad"))) == 1


async def test_a_worker_made_anew_starts_empty_and_the_old_snapshot_goes(start_router, tmp_path):
    router = await start_router(state_dir=tmp_path, snapshot_seconds=0.05)
    await router.add("a")
    await router.push("a", stored_prompt(PROMPT))
    await router.until(lambda: router.metric("snapshots_total", outcome="saved"), 1)
    await router.ok("DELETE", "/v1/workers/a")
    await router.add("a")
    assert await router.overlap(PROMPT) == {"a": 0}
    await eventually(lambda: not snapshots(tmp_path))


async def test_the_settings_decide_whether_a_configured_worker_is_there(start_router, tmp_path):
    configured = [{"id": id, "model": "m"} for id in ("deleted", "drained", "dropped")]
    first = await start_router(*configured, state_dir=tmp_path)
    await first.ok("DELETE", "/v1/workers/deleted")
    for id in ("drained", "dropped"):
        await first.ok("PUT", f"/v1/workers/{id}", {"draining": True})
    assert list(await first.workers()) == ["drained", "dropped"]
    await first.stop()
    second = await start_router(*configured[:2], state_dir=tmp_path)
    assert {id: w["state"] for id, w in (await second.workers()).items()} == {
        "deleted": "ready",
        "drained": "draining",
    }


async def test_a_change_that_cannot_be_stored_is_refused(start_router, tmp_path):
    router = await start_router(state_dir=tmp_path)
    shutil.rmtree(tmp_path / "records")
    assert (await router.post("/v1/workers", {"id": "a", "model": "m"})).status == 503
    assert await router.workers() == {}
    assert await router.metric("router_problem", code="state_dir_failed") == 1


async def test_two_routers_cannot_share_a_folder(start_router, tmp_path):
    await start_router(state_dir=tmp_path)
    with pytest.raises(CannotStart, match="Another router"):
        await start_router(state_dir=tmp_path)


async def test_a_replay_that_never_answers_delays_ready_only_so_long(start_router):
    silent = {
        "events": f"tcp://127.0.0.1:{free_port()}",
        "replay": f"tcp://127.0.0.1:{free_port()}",
    }
    router = await start_router({"id": "a", "model": "m", **silent}, startup_seconds=0.1)
    assert (await router.route(PROMPT))["worker"] == "a"


async def test_the_first_releases_folder_opens_whole(start_router, tmp_path):
    shutil.copytree(ROOT / "tests/samples/state-dir-1", tmp_path / "state")
    router = await start_router(state_dir=tmp_path / "state")
    assert await router.overlap(range(100)) == {"a": 96, "b": 32}
    assert (await router.worker("b"))["state"] == "draining"
    assert (await router.worker("a"))["ranks"]["0"]["last_seq"] == 7
    assert (await router.ok("GET", "/v1/prefixes/greeting"))["copies"] == 2


async def test_a_renewed_overlay_still_finds_its_snapshot(start_router, tmp_path):
    shutil.copytree(ROOT / "tests/samples/state-dir-1-renewed", tmp_path / "state")
    router = await start_router({"id": "a", "model": "m"}, state_dir=tmp_path / "state")
    assert await router.overlap(range(9)) == {"a": 8}


class SlowFolder(Folder):
    """Lists its snapshots only once `is_free` is set."""

    def __init__(self, path):
        super().__init__(path)
        self.is_asked, self.is_free = asyncio.Event(), asyncio.Event()

    async def snapshot_names(self):
        self.is_asked.set()
        await self.is_free.wait()
        return await super().snapshot_names()


async def test_a_restore_that_is_given_up_costs_the_other_workers_nothing(tmp_path):
    before, after = Bench("ab"), Bench("ab")
    with closing(Folder(tmp_path)) as folder:
        snapshots = Snapshots(before.fleet, [folder])
        for id, worker in before.fleet.workers.items():
            await snapshots.restore(worker)
            before.store(id, PROMPT)
        await snapshots.save(None)
    with closing(SlowFolder(tmp_path)) as folder:
        snapshots = Snapshots(after.fleet, [folder])
        a, b = (asyncio.create_task(snapshots.restore(w)) for w in after.fleet.workers.values())
        await folder.is_asked.wait()
        a.cancel()  # as deleting the worker does
        folder.is_free.set()
        await b
    decision = after.decide(PROMPT)
    assert (decision.target.worker.id, decision.overlap_tokens) == ("b", 96)
