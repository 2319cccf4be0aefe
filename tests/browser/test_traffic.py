"""The dashboard on requests that wait, fail now and then, or are tried again."""

import asyncio
import json
import re

import pytest
from playwright.async_api import expect

from api.routes.reporting import failures
from tests.browser.pages import PHONE, try_prompt, worker_row
from tests.support.engines import CHAT, answer, words
from tests.support.events import stored_prompt

pytestmark = pytest.mark.slow

TENANTS = [{"name": "chat", "keys": ["c"]}, {"name": "jobs", "keys": ["j"], "priority": 5}]


def chat(router, text, key=None):
    body = {"model": "demo", "messages": [{"role": "user", "content": text}]}
    return asyncio.create_task(router.post(CHAT, body, key=key))


async def test_a_held_request_is_listed_and_gets_its_candidates(
    start_router, start_worker, visit, monkeypatch
):
    monkeypatch.setattr(failures, "LONG_WAIT_SECONDS", 0)
    worker = await start_worker(routes={"/is_paused": answer({"is_paused": True})})
    router = await start_router(worker)
    await router.until_state(worker.id, "paused")
    held = chat(router, words(100))
    page = await visit(router.url)
    await expect(worker_row(page, worker.id).locator(".state")).to_have_text("Paused")
    await expect(page.locator("#verdict-detail")).to_contain_text("Requests wait until")
    row = page.locator("#requests details")
    await expect(row.locator(".outcome")).to_have_text("Held")
    await page.get_by_role("button", name="1 held").click()
    await expect(page.get_by_label("Find a request")).to_have_value("held")
    await expect(row).to_contain_text("It waits in the router's queue")
    failing = (await router.ok("GET", "/dashboard/data"))["outcomes"]["failures"]
    assert [failure["title"] for failure in failing] == ["The model demo has no ready worker"]

    worker.routes["/is_paused"] = answer({"is_paused": False})
    assert (await held).status == 200
    await expect(row.locator(".candidates")).to_contain_text(f"{worker.id}Chosen")


async def test_a_starved_tenant_shows_while_it_waits(
    start_router, start_worker, visit, monkeypatch
):
    monkeypatch.setattr(failures, "LONG_WAIT_SECONDS", 1)
    router = await start_router(await start_worker(), tenants=TENANTS, admin_key="admin")
    router.key = "c"
    await router.back_up(range(400_000), "demo")
    waiting = [chat(router, words(2000, key), key) for key in "jc"]
    page = await visit(router.url, key="admin", **PHONE)
    await expect(page.get_by_role("status")).to_have_text("The tenant jobs is kept waiting")
    await expect(page.locator("#verdict-detail")).to_contain_text("chat goes first, by its prio")
    await expect(page.locator('#tenants [data-key="jobs"]')).to_contain_text(
        re.compile(r"Priority 5.*Held now 1Mean wait [\d.]+ sLongest wait [\d.]+ s")
    )
    assert await page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    for request in waiting:
        request.cancel()


async def test_a_few_errors_have_their_causes_listed_and_linked(start_router, start_worker, visit):
    router = await start_router(await start_worker())
    for model in ["absent"] * 2 + ["demo"] * 30:
        await router.chat(words(100), model=model)
    page = await visit(router.url)
    await expect(page.get_by_role("status")).to_have_text("Cache routing is working")
    cause = page.locator("#causes li")
    await expect(cause).to_contain_text(
        re.compile(r"Model not found2 requests, the last \d+ s ago")
    )
    statuses = page.locator("#requests .outcome")
    for link in ("2 requests", "2 of 32"):
        await page.get_by_label("Errors only").uncheck()
        await page.get_by_label("Find a request").fill("200")
        await expect(statuses).to_have_count(30)
        await page.get_by_role("button", name=link).click()
        await expect(statuses).to_have_text(["404"] * 2)


async def test_a_workers_row_has_its_last_error(start_router, start_worker, visit):
    error = {"error": {"type": "InternalServerError", "message": "CUDA out of memory"}}
    worker = await start_worker(routes={CHAT: answer(error, 500)})
    router = await start_router(worker)
    await router.chat("Hello")
    page = await visit(router.url)
    await expect(worker_row(page, worker.id).locator('[data-key="Last error"]')).to_contain_text(
        re.compile(r"\d+ s ago: it answered 500 \(InternalServerError, out of memory\)")
    )


async def test_retries_are_shown_apart(start_router, start_worker, visit):
    router = await start_router(await start_worker(routes={CHAT: answer(status=429)}))
    await router.chat("Hello")
    page = await visit(router.url)
    await page.get_by_role("button", name="retried a second").click()
    await expect(page.locator("#requests .outcome")).to_have_text(["429"])


async def test_an_estimated_length_is_marked(start_router, start_worker, visit):
    routes = {CHAT: answer({"choices": []}), "/tokenize": answer(status=404)}
    router = await start_router(await start_worker(routes=routes))
    await router.chat(words(100))
    page = await visit(router.url)
    await expect(page.locator("#requests summary")).to_contain_text(re.compile(r"~0 / ~[1-9]\d+"))


async def test_a_prompt_is_tried_as_a_tenant(start_router, visit):
    router, tokens = await start_router(tenants=TENANTS, admin_key="admin"), list(range(65))
    for id in "ab":
        await router.add(id)
    question = {"model": "m", "token_ids": tokens}
    salt = (await router.post("/v1/route", question, key="j")).json["cache_salt"]
    await router.push("b", stored_prompt(tokens, cache_salt=salt))
    page = await visit(router.url, key="admin", failed_requests=True)
    for tenant, expected in [
        ("", "0 of 65 tokens cached.*as the tenant default"),
        ("jobs", "It would go to b.*64 of 65"),
        ("chat", "0 of 65 tokens cached.*as the tenant chat"),
        ("jbos", "There is no tenant 'jbos'"),
    ]:
        await page.get_by_label("Ask as this tenant").fill(tenant)
        await try_prompt(page, str(tokens))
        await expect(page.locator("#answer")).to_contain_text(re.compile(expected))
        assert salt not in await page.content()


async def test_a_responses_body_is_tried_as_one(start_router, start_worker, visit):
    router = await start_router(await start_worker())
    await router.chat(words(100))
    page = await visit(router.url)
    items = [{"type": "message", "role": "user", "content": words(100)}]
    for pasted in ({"model": "demo", "input": words(100)}, items):
        async with page.expect_request("**/dashboard/v1/route*") as asked:
            await try_prompt(page, json.dumps(pasted))
        assert "input" in (await asked.value).post_data_json
        await expect(page.locator("#answer")).to_contain_text("It would go to")
