import asyncio
import re

import pytest

from api.commands.demo.traffic import send_traffic
from tests.support.router import eventually, run_command


async def test_the_demos_clients_outlast_a_fleet_that_is_all_draining(start_router, start_worker):
    worker = await start_worker()
    router = await start_router(worker)
    await router.ok("PUT", f"/v1/workers/{worker.id}", {"draining": True})
    traffic = asyncio.create_task(send_traffic(router.url, 2, 0.0))
    await eventually(lambda: router.metric("requests_total", route="chat", status="503"))
    await router.ok("PUT", f"/v1/workers/{worker.id}", {"draining": False})
    await traffic
    assert len(worker.sent_to("/v1/chat/completions")) == 2


@pytest.mark.slow
async def test_the_agents_demo_shows_the_cliff_and_its_absence():
    code, output = await run_command("demo", "--agents", "--port", "0")
    few, collapsed, admitted = map(int, re.findall(r"(\d+)%", output))
    assert code == 0
    assert few > admitted > collapsed


@pytest.mark.slow
async def test_the_restart_demo_has_cold_turns_only_without_peers():
    code, output = await run_command("demo", "--restart", "--port", "0")
    alone, with_peers = map(int, re.findall(r"peers +\d+ +(\d+)", output))
    assert code == 0
    assert alone > 10 * max(1, with_peers)


@pytest.mark.parametrize(
    ("path", "fields", "status", "cause"),
    [
        ("/v1/completions", {"prompt": ["a", "b"]}, 400, "one prompt at a time"),
        ("/v1/completions", {"prompt": [1, "b"]}, 400, "Expected `int`"),
        ("/v1/completions", {"prompt": "a", "max_tokens": "5"}, 400, "max_tokens"),
        ("/v1/responses", {"input": "a"}, 404, "The demo's workers serve only"),
    ],
)
async def test_a_demo_worker_says_what_it_cannot_do(
    start_router, start_worker, path, fields, status, cause
):
    router = await start_router(await start_worker())
    reply = await router.post(path, {"model": "demo", **fields})
    assert reply.status == status
    assert cause in reply.json["error"]["message"]
