"""A Redis user that may do only what the manual lists, or less."""

import asyncio
import re
import shlex

import pytest

from tests.support.events import stored_prompt
from tests.support.tools import ROOT

PROMPT = list(range(100))
(COMMAND,) = re.findall(r"redis-cli (ACL [^`]+)", (ROOT / "docs" / "redis.md").read_text())
RULES = shlex.split(COMMAND.replace("\\\n", ""))


@pytest.fixture
def start_replica(start_router, redis_server):
    def start(*changes):
        redis_server.client.execute_command(*RULES, *changes)
        url = f"redis://kvrouter:PASSWORD@127.0.0.1:{redis_server.port}/1"
        return start_router(redis_url=url, snapshot_seconds=0.1)

    return start


async def redis_problems(router):
    page = (await router.get("/metrics")).body.decode()
    return re.findall(r'^kvrouter_router_problem\{code="(redis\w+)"\} 1', page, re.MULTILINE)


async def test_the_manuals_user_is_enough(start_replica, redis_server):
    first = await start_replica()
    await first.post("/v1/workers", {"id": "a", "model": "m"})
    await first.push("a", stored_prompt(PROMPT))
    await first.until(lambda: first.metric("snapshots_total", outcome="saved"), 1)
    second = await start_replica()
    await second.until(lambda: second.overlap(PROMPT), {"a": 96})
    assert await redis_problems(first) == await redis_problems(second) == []


def test_the_manual_lists_every_command_of_the_scripts():
    source = "".join(file.read_text() for file in (ROOT / "router").rglob("*.py"))
    called = {f"+{name.lower()}" for name in re.findall(r"redis\.p?call\('(\w+)'", source)}
    assert "+xtrim" in called
    assert called <= set(RULES)


@pytest.mark.slow
@pytest.mark.parametrize("lack", ["resetchannels", "-time", "-eval", "-hlen", "-set"])
async def test_a_missing_permission_is_one_lasting_problem(start_replica, caplog, lack):
    router = await start_replica(lack)
    await router.until(lambda: redis_problems(router), ["redis_denied"])
    for _ in range(25):
        await asyncio.sleep(0.1)
        assert await redis_problems(router) == ["redis_denied"]
    assert caplog.text.count("Redis denies") == 1


@pytest.mark.slow
async def test_the_problem_ends_after_the_permission_is_given(start_replica, redis_server):
    router = await start_replica("resetchannels")
    await router.until(lambda: redis_problems(router), ["redis_denied"])
    redis_server.client.execute_command(*RULES)
    await asyncio.sleep(8)
    await router.until(lambda: redis_problems(router), [])
