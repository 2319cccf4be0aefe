"""`kvrouter drain`, and what `status` and `doctor` say of peers."""

import asyncio
from functools import partial

import pytest

from api.commands.doctor_peers import examine_pulls
from api.commands.drain import drain
from api.commands.remote import with_router
from api.commands.status import print_status
from tests.support.engines import COMPLETIONS
from tests.support.peers import TURN, leave_on_a, specs_of, start_peers
from tests.support.router import free_port, run_command


@pytest.fixture
async def router(start_router, start_worker):
    return await start_router(*specs_of(*await start_peers(start_worker)))


def run_drain(router, id, wait_seconds=None, undo=False):
    return with_router(
        router.url, None, None, partial(drain, id=id, undo=undo, wait_seconds=wait_seconds)
    )


async def test_a_wait_ends_when_the_last_session_has_moved(router, capsys):
    await leave_on_a(router)
    await print_status(router.url, None)
    assert "a is draining: only it holds 100 tokens of 1 session" in capsys.readouterr().out
    waiting = asyncio.create_task(run_drain(router, "a", 60))
    assert not (await asyncio.wait([waiting], timeout=0.2))[0]
    await router.post(COMPLETIONS, TURN)
    assert await waiting
    assert capsys.readouterr().out.endswith("a is draining: it can be stopped.\n")


async def test_a_wait_that_reaches_its_deadline_exits_with_1(router):
    await leave_on_a(router)
    code, output = await run_command("drain", "a", "--wait", "--timeout", 0, "--url", router.url)
    assert (code, "100 tokens" in output, "Gave up" in output) == (1, True, True)


async def test_a_wait_fails_if_the_drain_is_undone(router, capsys):
    await leave_on_a(router)
    await router.ok("PUT", "/v1/workers/a", {"draining": False})
    waiting = asyncio.create_task(run_drain(router, "a", 60))
    await router.until_state("a", "draining")
    assert await run_drain(router, "a", undo=True)
    assert not await waiting
    assert "do not stop it" in capsys.readouterr().err


async def test_any_id_can_be_drained_and_a_mistyped_one_creates_nothing(start_router, capsys):
    router = await start_router({"id": "pool/a b?[1]", "model": "m"})
    assert await run_drain(router, "pool/a b?[1]", 60)
    assert not await run_drain(router, "typo")
    assert "No worker has the id" in capsys.readouterr().err
    assert [worker["state"] for worker in (await router.workers()).values()] == ["draining"]


async def test_doctor_proves_a_pull_in_each_direction(start_worker, capsys):
    pair = await start_peers(start_worker)
    assert await examine_pulls([w.url for w in pair], [w.port for w in pair], None)
    output = capsys.readouterr().out
    assert output.count("predicted 256 cached tokens, and the engine had 256") == 2
    assert "Run 0.34 or later" in output


async def test_doctor_names_no_closed_port_to_an_engine(start_worker, capsys):
    pair = await start_peers(start_worker)
    assert not await examine_pulls([w.url for w in pair], [free_port()], None)
    assert "is not open" in capsys.readouterr().out
    assert not any(worker.sent_to(COMPLETIONS) for worker in pair)


@pytest.mark.parametrize(("cpu_blocks", "advice"), [(0, "self_describing"), (100, "`p2p` tier")])
async def test_doctor_says_what_to_change(start_worker, capsys, monkeypatch, cpu_blocks, advice):
    monkeypatch.setattr("api.commands.doctor_peers.WAIT_SECONDS", 5 if cpu_blocks else 0.5)
    strangers = [await start_worker(cpu_blocks=cpu_blocks) for _ in range(2)]
    assert not await examine_pulls([w.url for w in strangers], [w.port for w in strangers], None)
    assert advice in capsys.readouterr().out
