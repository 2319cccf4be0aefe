"""What a newcomer must be able to read: costs, tenants, first commands and the API's reference."""

import asyncio
import json
import re
import subprocess

import pytest
from playwright.async_api import expect

from tests.browser.pages import try_prompt
from tests.support.engines import words
from tests.support.events import stored
from tests.support.tools import need

pytestmark = pytest.mark.slow


async def run_copied(page, worker_url="", **variables):
    await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    await page.get_by_role("button", name="Copy").click()
    await expect(page.get_by_role("button", name="Copied")).to_be_visible()
    command = await page.evaluate("navigator.clipboard.readText()")
    script = command.replace("curl", f"{need('curl')} -sf --noproxy '*'", 1)
    script = script.replace("http://127.0.0.1:8000", worker_url)
    await asyncio.to_thread(subprocess.check_output, ["/bin/sh", "-c", script], env=variables)


async def test_the_reference_opens_with_no_internet(router, visit):
    """The browser resolves no outside name, and `visit` fails a test that asks for one."""
    page = await visit(router.url)
    await page.get_by_role("link", name="API reference").click()
    await page.get_by_text("Pick a worker").click()
    await expect(page.get_by_role("button", name="Try it out")).to_be_visible()
    await expect(page.get_by_text("/dashboard")).to_have_count(0)


async def test_expected_time_is_shown_apart_from_penalties(router, visit):
    tokens = list(range(16_000))
    for id in ("cold", "warm"):
        await router.add(id)
    await router.push("warm", stored(list(range(1, 1001)), tokens))
    cold = (await router.route([*tokens, 1], explain=True))["candidates"][1]
    assert cold["costs"]["total"] > 5 and cold["expected_seconds"] == pytest.approx(0.69, abs=0.01)
    page = await visit(router.url)
    await try_prompt(page, json.dumps([*tokens, 1]))
    item = page.locator("#answer li").filter(has_text="cold")
    await expect(item.locator(".expected")).to_contain_text("First token in 688 ms")
    await expect(item.locator(".penalties")).to_contain_text(re.compile(r"Recomputation [\d.]+ s"))
    await expect(page.get_by_text("another worker already holds this prefix")).to_be_visible()


async def test_a_tie_says_how_it_was_broken(router, visit):
    for id in "ab":
        await router.add(id)
        await router.push(id, stored([1, 2], list(range(32))))
    page = await visit(router.url)
    await try_prompt(page, str(list(range(100, 200))))
    await expect(page.locator("#answer")).to_contain_text("tie, and this one has gone longest")
    await try_prompt(page, str(list(range(33))))
    await expect(page.locator("#answer")).to_contain_text("tie, and the prompt is wholly cached")


@pytest.mark.parametrize(
    "keys", [{"api_key": "secret"}, {"tenants": [{"name": "a", "keys": ["secret"]}]}]
)
async def test_a_prompt_is_tried_with_the_admin_key_alone(keys, start_router, visit):
    router = await start_router(**keys, admin_key="admin")
    await router.add("guarded")
    page = await visit(router.url, key="admin")
    await try_prompt(page, "[1, 2, 3]")
    await expect(page.locator("#answer")).to_contain_text("It would go to guarded")
    assert (await router.ok("GET", "/dashboard/data"))["outcomes"]["requests"] == 0


async def test_the_empty_pages_commands_work_as_copied(start_router, start_worker, visit):
    router = await start_router(api_key="secret", admin_key="admin")
    worker = await start_worker(model="it's $mine")
    page = await visit(router.url, key="admin")
    await expect(page.get_by_role("status")).to_have_text("No workers yet")
    await run_copied(page, worker.url, KVROUTER_ADMIN_KEY="admin")
    await expect(page.get_by_role("status")).to_have_text("No traffic yet")
    await expect(page.locator("#verdict-detail code")).to_have_text(f"{router.url}/v1")
    await run_copied(page, KVROUTER_API_KEY="secret")
    await expect(page.locator("#requests summary")).to_contain_text("200")


async def test_a_long_pod_name_leaves_room_for_the_model(router, visit):
    await router.add(
        "inference/" + "vllm-llama-3-1-70b-instruct-" * 3 + "7d9f8c6b5-x2k4q", "llama-70b"
    )
    page = await visit(router.url)
    model = page.locator("#workers .identity .muted .name")
    for width in (320, 950, 1200):
        await page.set_viewport_size({"width": width, "height": 900})
        assert await model.evaluate("name => name.scrollWidth === name.clientWidth")


async def test_the_charts_axis_has_one_unit(router, visit):
    await router.add("a")
    await router.route([1, 2, 3])
    page = await visit(router.url)
    await expect(page.locator("#chart svg")).to_be_visible()
    data = await router.ok("GET", "/dashboard/data")
    step = next(point for point in data["history"] if point["requests"])
    await page.route("**/dashboard/data", lambda route: route.fulfill(json=data))
    for seconds, last, unit in [(120, "−120 s", " s"), (180, "−3 min", " min")]:  # noqa: RUF001
        data["history"] = [step | {"at": data["now"] - ago} for ago in range(seconds, -1, -2)]
        ticks = page.locator('#chart text[text-anchor="middle"]')
        await expect(ticks.last).to_have_text(last)
        assert all(tick.endswith(unit) for tick in await ticks.all_text_contents())


async def test_each_tenant_has_its_share_waits_and_hit_rate(start_router, start_worker, visit):
    tenants = [{"name": "chat", "keys": ["c"], "weight": 3}, {"name": "jobs", "keys": ["j"]}]
    router = await start_router(
        await start_worker(), tenants=tenants, max_wait_seconds=0.2, admin_key="admin"
    )
    router.key = "c"
    for _ in range(2):
        await router.chat(words(100))
    router.key = "j"
    await router.back_up(range(400_000), "demo")
    assert (await router.chat(words(2000, "late"))).status == 429
    page = await visit(router.url, key="admin")
    await expect(page.locator("#tenants .tenant")).to_contain_text(
        [
            re.compile(r"chatPriority 0Weight 3Prefill share <1%.*Longest wait 0 msHit rate 4\d%"),
            re.compile(
                r"jobsPriority 0Weight 1Prefill share >99%.*Errors 1.*Longest wait (\d{3} m|\S+ )s"
            ),
        ]
    )
