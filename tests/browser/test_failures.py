"""The dashboard while requests fail, and its tools for finding and mending the cause."""

import re

import pytest
from playwright.async_api import expect

from tests.browser.pages import figure, worker_row
from tests.support.engines import CHAT, answer, words

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("status", [500, 429])
async def test_failing_requests_come_before_a_good_hit_rate(
    status, start_router, start_worker, visit
):
    worker = await start_worker()
    router = await start_router(worker)
    for _ in range(10):
        await router.chat(words(100))
    page = await visit(router.url)
    await expect(page.get_by_role("status")).to_have_text("Cache routing is working")
    await expect(figure(page, "Errors")).to_have_text("0%")

    worker.routes[CHAT] = answer(status=status)
    for _ in range(10):
        assert (await router.chat(words(100))).status == status
    await expect(page.get_by_role("status")).to_have_text("50% of requests fail")
    await expect(page.locator("#verdict")).to_have_attribute("data-tone", "bad")
    await expect(page.locator("#causes li")).to_contain_text(
        [re.compile(f"{status}.*10 requests.*{worker.id}")]
    )
    await expect(figure(page, "Errors")).to_have_text("50%")


async def test_one_of_two_models_without_a_ready_worker_comes_first(
    start_router, start_worker, visit
):
    failing = await start_worker(model="big")
    router = await start_router(await start_worker(), failing)
    for _ in range(10):
        await router.chat(words(100))
    page = await visit(router.url)
    await expect(page.get_by_role("status")).to_have_text("Cache routing is working")
    await failing.stop()
    await expect(page.get_by_role("status")).to_have_text("The model big has no ready worker")
    await expect(page.locator("#verdict-detail")).to_contain_text("1 unhealthy")


async def test_requests_for_a_wrong_model_are_shown_with_their_cause(router, visit):
    await router.add("a")
    for _ in range(30):
        await router.chat("Hello", model="<i>gpt-4")
    page = await visit(router.url)
    await expect(page.get_by_role("status")).to_have_text("All requests are refused")
    cause = page.locator("#causes li")
    await expect(cause).to_contain_text(re.compile("404.*Model not found.*30 requests"))
    await expect(cause).to_contain_text("No worker serves the model '<i>gpt-4'. Models: m.")


async def test_a_request_is_found_by_its_id_behind_hundreds(start_router, start_worker, visit):
    worker = await start_worker()
    router = await start_router(worker)
    sought = (await router.chat(words(100), max_tokens=1)).headers["x-request-id"]
    refused = (await router.chat("Hello", model="absent")).headers["x-request-id"]
    for _ in range(300):
        await router.chat("Hello", max_tokens=1)
    page = await visit(router.url)
    rows, search = page.locator("#requests details"), page.get_by_label("Find a request")
    await expect(rows).to_have_count(8)

    await search.fill(f" {sought} ")
    await expect(rows).to_have_count(1)
    await rows.locator("summary").click()
    await expect(rows.locator(".facts")).to_contain_text(re.compile(f"{sought}.*{worker.id}"))
    await search.fill("no-such-request")
    await expect(page.locator("#requests")).to_contain_text("No recent request matches")
    await search.fill("")
    await page.get_by_label("Errors only").check()
    await expect(rows).to_have_text([re.compile(f"{refused}.*Model not found")])


async def test_a_workers_row_leads_to_its_requests(start_router, start_worker, visit):
    big = await start_worker(model="big")
    router = await start_router(await start_worker(), big)
    for model in ("demo", "big", "demo"):
        await router.chat("Hello", model=model)
    page = await visit(router.url)
    await worker_row(page, big.id).locator(".identity").click()
    await worker_row(page, big.id).get_by_role("button", name="Show its requests").click()
    await expect(page.locator("#requests summary")).to_have_text([re.compile(big.id)])


async def test_a_worker_that_breaks_shows_while_another_row_is_open(
    start_router, start_worker, visit
):
    router, failing = await start_router(), await start_worker(model="m")
    for number in range(20):
        await router.add(f"a-{number}")
    await router.add("z", url=failing.url)
    await router.until_state("z", "ready")
    page = await visit(router.url)
    await worker_row(page, "a-0").locator(".identity").click()
    await expect(worker_row(page, "z")).to_have_count(0)
    await failing.stop()
    await expect(worker_row(page, "z")).to_contain_text("1 problem")
    await expect(page.locator("#workers details").first).to_have_attribute("data-key", "a-0")
    notice = "list => getComputedStyle(list.parentNode, '::after').content"
    assert await page.locator("#workers").evaluate(notice) == '"Order paused while you read"'

    for sought in ("problem", failing.url.rpartition(":")[2]):
        await page.get_by_label("Filter workers").fill("a-")
        await page.get_by_label("Filter workers").fill(sought)
        await expect(page.locator("#workers .identity")).to_have_text(["zm"])
