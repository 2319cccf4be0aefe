"""Keys, a router that goes away, and a path prefix."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from playwright.async_api import expect

pytestmark = pytest.mark.slow

ADMIN_KEY, API_KEY = "admin-secret", "api-secret"


async def unlock(page, key):
    await expect(page.get_by_label("Admin key", exact=True).last).to_be_focused()
    await page.keyboard.type(key)
    await page.keyboard.press("Enter")


async def test_the_admin_key_is_asked_for_and_kept_in_the_tab(start_process, visit):
    router = await start_process("--admin-key", ADMIN_KEY, "--api-key", API_KEY, key=ADMIN_KEY)
    await router.add("guarded")
    page, urls = await visit(router.url, failed_requests=True), []
    page.on("request", lambda request: urls.append(request.url))
    await expect(page.get_by_role("status")).to_have_text("Enter the admin key")

    await unlock(page, "wrong ключ")
    await expect(page.get_by_role("alert")).to_have_text("The router refused that key.")
    await unlock(page, API_KEY)
    await expect(page.get_by_role("alert")).to_contain_text("Use the admin key")
    await unlock(page, ADMIN_KEY)
    await expect(page.locator("#workers")).to_contain_text("guarded")

    await page.reload()
    await page.get_by_label("Prompt", exact=True).fill("[1, 2, 3]")
    await page.keyboard.press("Control+Enter")
    await expect(page.locator("#answer")).to_contain_text("It would go to guarded")
    assert await page.evaluate("Object.values(sessionStorage)") == [ADMIN_KEY]
    assert await page.evaluate("[localStorage.length, document.cookie]") == [0, ""]
    assert not [url for url in [*urls, page.url] if "secret" in url]

    await page.get_by_role("button", name="Forget key").click()
    await expect(page.get_by_role("status")).to_have_text("Enter the admin key")
    assert await page.evaluate("sessionStorage.length") == 0


async def test_a_router_closed_for_want_of_a_key_says_so_itself(start_process, visit):
    router = await start_process()
    page = await visit(f"http://router.test:{router.port}", failed_requests=True)
    await expect(page.get_by_role("status")).to_have_text("The dashboard is closed")
    await expect(page.locator("#verdict")).to_contain_text("Without --admin-key this is open only")
    await expect(page.locator("#key-form")).to_be_hidden()

    error = {"code": "key_not_set", "message": "Off loopback this is closed."}
    await page.route("**/dashboard/data", lambda r: r.fulfill(status=403, json={"error": error}))
    await expect(page.locator("#verdict-detail")).to_have_text(error["message"])


async def test_a_router_that_stops_answering_is_reported_until_it_returns(start_process, visit):
    router = await start_process()
    await router.add("last-seen")
    page = await visit(router.url, failed_requests=True)
    await expect(page.get_by_role("status")).to_have_text("No traffic yet")
    await router.kill()
    await expect(page.get_by_role("status")).to_have_text("The router is not answering")
    await expect(page.locator("#verdict")).to_contain_text("The figures below are from")
    await expect(page.locator("#workers summary")).to_contain_text("last-seen")
    await router.start()
    await expect(page.get_by_role("status")).to_have_text("No workers yet")


async def test_the_page_works_behind_a_path_prefix(start_process, cleanup, visit):
    router = await start_process()
    await router.add("behind")

    async def forward(request):
        path = "/" + request.match_info["path"]
        reply = await router.call(request.method, path, await request.read() or None)
        headers = {"content-type": reply.headers["content-type"]}
        return web.Response(status=reply.status, body=reply.body, headers=headers)

    ingress = web.Application()
    ingress.router.add_route("*", "/team/router/{path:.*}", forward)
    server = await cleanup.enter_async_context(Server(ingress, host="127.0.0.1"))
    page = await visit(str(server.make_url("/team/router/")))
    await page.get_by_label("Prompt", exact=True).fill("[1, 2, 3]")
    await page.keyboard.press("Control+Enter")
    await expect(page.locator("#answer")).to_contain_text("It would go to behind")

    await page.get_by_role("link", name="API reference").click()
    await page.get_by_text("List Workers").click()
    await page.get_by_role("button", name="Try it out").click()
    await page.get_by_role("button", name="Execute").click()
    await expect(page.locator(".live-responses-table")).to_contain_text('"behind"')
