"""The Drain button: it acts once, on the worker that was meant, and says what became of it."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from tests.browser.pages import PHONE, worker_row
from tests.support.engines import COMPLETIONS
from tests.support.peers import TURN, leave_on_a, specs_of, start_peers
from tests.support.router import eventually

pytestmark = pytest.mark.slow


async def states(router):
    return {id: worker["state"] for id, worker in (await router.workers()).items()}


async def test_a_worker_is_drained_and_put_back_from_its_row(router, visit):
    odd = "pool/a b?#%"
    for id in (odd, "other"):
        await router.add(id)
    page = await visit(router.url)
    row = worker_row(page, odd)
    await row.get_by_role("button", name="Drain").click()
    await expect(row.locator(".state")).to_have_text("Draining")
    assert {(await router.route([n] * 40))["worker"] for n in range(4)} == {"other"}

    async with page.expect_event("dialog") as asked:
        page.once("dialog", lambda dialog: dialog.dismiss())
        await worker_row(page, "other").get_by_role("button", name="Drain").click()
    assert "last ready worker of m" in (await asked.value).message
    await row.get_by_role("button", name="Put back").press("Enter")
    await expect(row).to_contain_text("Ready")
    assert set((await states(router)).values()) == {"ready"}


async def test_a_draining_row_says_when_it_is_safe_to_stop(start_router, start_worker, visit):
    router = await start_router(*specs_of(*await start_peers(start_worker)))
    await leave_on_a(router)
    note = worker_row(await visit(router.url), "a").locator(".note")
    await expect(note).to_contain_text("Only it holds 100 tokens of 1 session")
    await router.post(COMPLETIONS, TURN)
    await expect(note).to_contain_text("Safe to stop")


async def test_a_second_press_does_not_undo_the_first(router, visit):
    for id in "abc":
        await router.add(id)
    page, sent, may_answer = await visit(router.url), [], asyncio.Event()
    page.on("request", lambda r: r.method == "PUT" and sent.append(r.post_data_json))
    button = worker_row(page, "a").locator("summary button")
    await button.dblclick(delay=100)
    await expect(button).to_have_text("Put back")
    assert sent == [{"draining": True}]

    async def answer_late(route):
        await may_answer.wait()
        await route.continue_()

    await page.route("**/v1/workers/a", answer_late)
    await button.press("Enter")
    await expect(button).to_have_text("Returning…")
    await expect(button).to_have_attribute("aria-disabled", "true")
    await page.keyboard.press("Enter")
    may_answer.set()
    await expect(button).to_have_text("Drain")
    assert sent == [{"draining": True}, {"draining": False}]


async def test_a_tapped_row_stays_under_the_finger(router, visit, updates):
    for id in "abc":
        await router.add(id)
    page = await visit(router.url, **PHONE)
    await page.evaluate("document.body.style.overflowAnchor = 'none'")  # As in Safari.
    button = worker_row(page, "c").locator("summary button")
    await button.evaluate("button => button.scrollIntoView({block: 'center'})")
    box = await button.bounding_box()
    spot = (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    await page.touchscreen.tap(*spot)
    await router.chat("This makes the banner taller", model="absent")
    await expect(page.locator("#causes li")).to_have_count(1)
    await updates(page)
    await expect(button).to_have_text("Put back")
    assert await button.bounding_box() == pytest.approx(box, abs=2)
    assert await states(router) == {"a": "ready", "b": "ready", "c": "draining"}


async def test_a_drain_that_the_router_refuses_says_why_at_its_row(router, visit):
    for id in "ab":
        await router.add(id)
    page = await visit(router.url, failed_requests=True, **PHONE)
    error = {"code": "store_down", "message": "Redis is down."}
    await page.route("**/v1/workers/b", lambda r: r.fulfill(status=503, json={"error": error}))
    await worker_row(page, "b").get_by_role("button", name="Drain").tap()
    note = worker_row(page, "b").get_by_role("alert")
    await expect(note).to_have_text("Not changed. Redis is down.")
    await expect(note).to_be_in_viewport()


async def test_an_unanswered_drain_is_in_doubt_until_the_router_shows_it(router, visit, updates):
    for id in "abc":
        await router.add(id)
    page = await visit(router.url, failed_requests=True)
    await page.route("**/v1/workers/a", lambda route: route.abort("timedout"))
    await page.route("**/v1/workers/b", lambda route: route.fulfill(status=504, body="nginx"))
    for id in "ab":
        await worker_row(page, id).get_by_role("button", name="Drain").click()
    await updates(page)
    await expect(page.locator("#workers .note")).to_have_text([re.compile("^Not known yet")] * 2)

    await router.ok("PUT", "/v1/workers/a", {"draining": True})
    await expect(worker_row(page, "a").locator(".state")).to_have_text("Draining")
    await expect(worker_row(page, "a").get_by_role("alert")).to_have_count(0)
    await page.clock.set_system_time(await page.evaluate("Date.now() / 1000 + 60"))
    await expect(worker_row(page, "b").get_by_role("alert")).to_contain_text("The call was lost")


async def test_stopping_a_drained_engine_is_no_problem(start_router, start_worker, visit):
    worker = await start_worker()
    router = await start_router(worker, await start_worker())
    page = await visit(router.url)
    row = worker_row(page, worker.id)
    await row.get_by_role("button", name="Drain").click()
    await router.until_state(worker.id, "draining")
    await worker.stop()
    await expect(row.locator(".chips")).to_have_text("DrainingEngine down")
    await expect(page.get_by_role("status")).to_have_text("No traffic yet")
    await row.get_by_role("button", name="Put back").click()
    await expect(page.locator("#problems")).to_contain_text("Unreachable")


async def test_a_drain_on_one_replica_is_undone_on_another(start_router, redis_server, visit):
    workers = [{"id": id, "model": "m"} for id in "ab"]
    routers = [await start_router(*workers, redis_url=redis_server.url) for _ in range(2)]
    first, second = [worker_row(await visit(router.url), "a") for router in routers]
    await first.get_by_role("button", name="Drain").click()
    await second.get_by_role("button", name="Put back").click()
    await expect(first.locator(".state")).to_have_text("Ready")
    for router in routers:
        await eventually(lambda router=router: router.route([1], exclude=["b"]))
