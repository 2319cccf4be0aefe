"""A real router with traffic flowing, while workers turn busy, slow, frozen or broken."""

import asyncio
import itertools
import random
from collections import Counter

import pytest
from aiohttp import web

from tests.support.engines import CHAT, Worker, hang_up, words
from tests.support.router import eventually

pytestmark = pytest.mark.slow
HEALTHY = ["well", "busy", "slow"]
SICK = ["frozen", "stalled", "answers 500", "hangs up"]
SLOWER_THAN_A_CHECK_SECONDS = 6


class Patient:
    """Gives a worker a condition, which can change at any time."""

    def __init__(self, worker: Worker, rng):
        self.worker, self.rng = worker, rng
        self.condition, self.served, self.turned_away = "well", 0, 0
        worker.routes = {CHAT: self._chat} | {
            "/health": self._check(worker._health),
            "/v1/models": self._check(worker._models),
            "/metrics": self._check(self._metrics),
        }

    async def _until_not(self, *conditions):
        while self.condition in conditions:
            await asyncio.sleep(0.05)

    async def _metrics(self, request):
        return web.Response(text=f"vllm:generation_tokens_total {self.served}\n")

    def _check(self, handler):
        async def check(request):
            await self._until_not("frozen")
            if self.condition == "slow":
                await asyncio.sleep(SLOWER_THAN_A_CHECK_SECONDS)
            return await handler(request)

        return check

    async def _chat(self, request):
        await self._until_not("frozen", "stalled")
        if self.condition == "busy":
            self.turned_away += 1
            return web.Response(status=self.rng.choice([429, 503]))
        if self.condition == "hangs up":
            await hang_up(request)
        if self.condition == "answers 500" or (await request.json()).get("user") == "poison":
            return web.Response(status=500)
        await asyncio.sleep(0.5 if self.condition == "slow" else 0.01)
        self.served += 1
        return await self.worker.generate(request)


@pytest.mark.parametrize("seed", [1, 2])
async def test_good_requests_succeed_and_only_sick_workers_are_ejected(
    start_process, start_worker, seed
):
    rng = random.Random(seed)
    patients = [Patient(await start_worker(), rng) for _ in range(5)]
    flags = [flag for patient in patients for flag in ("--worker", patient.worker.url)]
    # The default policy would rightly leave a slow worker idle, and so untested.
    flags += ["--policy", "round-robin"]
    router = await start_process(*flags, "--probe-seconds", 0.2, "--stall-seconds", 6)
    outcomes, requests, numbers = Counter(), set(), itertools.count()

    async def ask(user, **fields):
        reply = await router.chat(words(50, f"{next(numbers)}-"), user=user, **fields)
        outcomes[user, reply.status] += 1

    async def keep_asking():
        """Requests arrive whether or not earlier ones have ended, as they do in production."""
        while True:
            user = "poison" if rng.random() < 0.1 else "good"
            requests.add(asyncio.create_task(ask(user, stream=rng.random() < 0.5)))
            await asyncio.sleep(0.04)

    async def ejections(patient):
        return await router.metric("worker_ejections_total", worker=patient.worker.id)

    traffic = asyncio.create_task(keep_asking())
    try:
        for silent, failing in zip(rng.sample(SICK[:2], 2), rng.sample(SICK[2:], 2), strict=True):
            rng.shuffle(patients)
            healthy, sick = patients[:3], patients[3:]
            before = [await ejections(patient) for patient in patients]
            for patient, condition in zip(patients, [*HEALTHY, silent, failing], strict=True):
                patient.condition = condition
            await router.until_state(sick[0].worker.id, "unhealthy")
            # Whatever was sent before the ejection must end while the worker is still silent.
            await asyncio.wait_for(asyncio.gather(*requests), 60)
            after = [await ejections(patient) for patient in patients]
            assert after[:3] == before[:3] and healthy[1].turned_away
            assert all(now > then for now, then in zip(after[3:], before[3:], strict=True))
            for patient in patients:
                patient.condition = "well"
            for patient in patients:
                await until_serving(patient)
    finally:
        traffic.cancel()
    await asyncio.wait_for(asyncio.gather(*requests), 60)
    assert {status for user, status in outcomes if user == "good"} == {200}, outcomes
    assert outcomes["poison", 500] and not outcomes["poison", 200]
    await router.until(router.active, 0)
    assert await router.metric("backlog_seconds") == 0
    assert "Traceback" not in router.log.read_text()


async def until_serving(patient):
    served = patient.served
    await eventually(lambda: patient.served > served + 1, 60)
