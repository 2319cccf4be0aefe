"""The dashboard in front of empty, broken, oddly named and large fleets."""

import re

import pytest
from playwright.async_api import expect

from tests.support.engines import without_events
from tests.support.events import stored

pytestmark = pytest.mark.slow

TOKENS = list(range(65))


async def add_holder(router, id, model="m"):
    await router.add(id, model)
    await router.push(id, stored([1, 2, 3, 4], TOKENS[:64]))


async def test_the_verdict_follows_a_fleet_from_empty_to_finding_hits(start_process, visit):
    router = await start_process()
    page = await visit(router.url)
    verdict = page.get_by_role("status")
    await expect(verdict).to_have_text("No workers yet")
    await add_holder(router, "a")
    await expect(verdict).to_have_text("No traffic yet")
    await router.route([7, 8, 9])
    await expect(verdict).to_have_text("Prompts are shorter than a block")
    await expect(page.locator("#verdict")).to_contain_text("blocks of 16 tokens")
    for start in range(100, 110):
        await router.route(range(start, start + 64))
    await expect(verdict).to_have_text("Prompts share almost no cached prefix")
    for _ in range(10):
        await router.route(TOKENS)
    await expect(verdict).to_have_text("Cache routing is finding hits")
    await expect(page.locator("#verdict")).to_contain_text("No reply or engine counter confirms")
    await expect(page.locator("#figures > div").first).to_contain_text("unknown")
    await expect(page.locator("#legend")).to_have_text("Predicted")
    await router.ok("PUT", "/v1/workers/a", {"draining": True})
    await expect(verdict).to_have_text("No worker can take traffic")


async def test_a_policy_that_ignores_the_cache_is_named(start_process, visit):
    router = await start_process("--policy", "round-robin")
    await add_holder(router, "a")
    await router.route(TOKENS)
    page = await visit(router.url)
    await expect(page.get_by_role("status")).to_have_text("Cache routing is off")
    await page.locator("#decisions summary").click()
    await expect(page.locator("#decisions .candidates")).to_contain_text("Requests 0")


async def test_the_verdict_weighs_predictions_against_each_witness(start_process, visit):
    router = await start_process()
    await router.add("a")
    await router.route(TOKENS)
    data = await router.ok("GET", "/dashboard/data")
    unchecked = {"at": data["now"], "requests": 10, "prompt_tokens": 100, "predicted_tokens": 80}
    unchecked |= dict.fromkeys(["checked_requests", "checked_prompt_tokens", "actual_tokens"], 0)
    unchecked |= {"checked_predicted_tokens": 0, "engine_queried_tokens": 0, "engine_hit_tokens": 0}
    unchecked |= {"retries": 0}
    checked = {"checked_requests": 10, "checked_prompt_tokens": 100, "checked_predicted_tokens": 80}
    counted = {"engine_queried_tokens": 100}
    page = await visit(router.url)
    await page.route("**/dashboard/data", lambda route: route.fulfill(json=data))
    data["decisions"] = []
    for step, title in [
        (checked | {"actual_tokens": 80}, "Cache routing is working"),
        (checked | {"actual_tokens": 0}, "Engines find fewer hits than predicted"),
        (counted | {"engine_hit_tokens": 75}, "Cache routing is working"),
        (counted | {"engine_hit_tokens": 10}, "Engines find fewer hits than predicted"),
        (
            checked | {"checked_predicted_tokens": 0, "actual_tokens": 80},
            "The router misses hits that engines find",
        ),
        ({"at": data["now"] - 61}, "No traffic in the last minute"),
    ]:
        data["history"] = [unchecked | step]
        await expect(page.get_by_role("status")).to_have_text(title)


async def test_a_problem_is_shown_with_its_fix_until_it_is_gone(start_process, start_worker, visit):
    healthy, silent = await start_worker(), await start_worker(routes=without_events())
    router = await start_process("--worker", healthy.url)
    await router.add("<u>silent", "demo", url=silent.url)
    message = await router.until_problem("<u>silent", "no_events")
    page = await visit(router.url)
    await expect(page.get_by_role("status")).to_have_text("1 problem needs attention")
    problem = page.get_by_role("list", name="Problems").get_by_role("listitem")
    await expect(problem).to_contain_text("<u>silent")
    await expect(problem).to_contain_text(message.replace("`", ""))
    await expect(problem).to_contain_text("--kv-events-config")
    await expect(page.locator("#workers summary").first).to_contain_text(
        re.compile("silent.*1 problem")
    )
    await router.ok("DELETE", "/v1/workers/<u>silent")
    await expect(page.get_by_role("status")).to_have_text("No traffic yet")
    await expect(problem).to_have_count(0)


async def test_names_that_look_like_markup_stay_text(start_process, visit):
    worker, model = "<img src=x onerror=alert(1)>&amp;", '"><marquee>m</marquee>'
    router = await start_process()
    await router.add(worker, model)
    await router.push(worker.replace("&", "%26"), stored([1, 2, 3, 4], TOKENS[:64]))
    await router.route(TOKENS, model)
    page = await visit(router.url)
    await page.get_by_label("Prompt", exact=True).fill(str(TOKENS))
    await page.keyboard.press("Control+Enter")
    for region in ("#workers", "#decisions", "#prefixes", "#answer"):
        await expect(page.locator(region)).to_contain_text(worker)
    for region in ("#workers", "#decisions", "#prompt-model"):
        await expect(page.locator(region)).to_contain_text(model)
    await expect(page.locator("main img, marquee")).to_have_count(0)


async def test_pasted_json_cannot_make_the_prompt_box_add_load(start_process, visit):
    router = await start_process()
    await router.add("a")
    page = await visit(router.url)
    pasted = '{"token_ids": [1, 2, 3], "reserve": true, "explain": false}'
    await page.get_by_label("Prompt", exact=True).fill(pasted)
    await page.keyboard.press("Control+Enter")
    await expect(page.locator("#answer")).to_contain_text("It would go to a")
    assert await router.active() == 0
    assert (await router.ok("GET", "/dashboard/data"))["reasons"] == {}


async def test_500_workers_with_long_names_are_paged_and_fit_any_width(start_process, visit):
    router, model = await start_process(), "m" * 256
    names = [f"{'w' * 250}-{n}" for n in range(1, 501)]
    for name in names:
        await router.add(name, model)
    await router.push(names[-1], stored([1, 2, 3, 4], TOKENS[:64]))
    await router.route(TOKENS, model, reserve=True)
    page = await visit(router.url)
    rows = page.locator("#workers summary")
    await expect(rows).to_have_count(12)
    await page.get_by_role("button", name="Next").click()
    await expect(rows.first).to_contain_text(names[12])
    await page.get_by_label("Order of workers").select_option("load")
    await expect(rows.first).to_contain_text(names[-1])
    await page.get_by_label("Filter workers").fill("w-377")
    await expect(rows).to_contain_text([names[376]])
    await expect(rows).to_have_count(1)

    await rows.click()
    await page.locator("#decisions summary").click()
    await page.get_by_label("Prompt", exact=True).fill(str(TOKENS))
    await page.keyboard.press("Control+Enter")
    await expect(page.locator("#answer")).to_contain_text("And 492 more")
    for width in (320, 620, 950, 1200):
        await page.set_viewport_size({"width": width, "height": 900})
        assert await page.evaluate("document.documentElement.scrollWidth") <= width


async def test_an_opened_worker_keeps_its_place_as_others_join(start_process, visit):
    router = await start_process()
    await router.add("z")
    page = await visit(router.url)
    await page.locator("#workers summary").click()
    for number in range(20):
        await router.add(f"a-{number}")
    await expect(page.locator("#worker-range")).to_contain_text("of 21")
    first = page.locator("#workers details").first
    await expect(first.locator(".name").first).to_have_text("z")
    await expect(first).to_have_attribute("open", "")
