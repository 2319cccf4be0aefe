import subprocess
import sys

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.router import (
    PATIENCE_SECONDS,
    Client,
    clean_environment,
    eventually,
    free_port,
)
from tests.support.tools import ROOT, need

expect.set_options(timeout=1000 * PATIENCE_SECONDS)

_FLAGS = [
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP router.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def demo_url():
    port = free_port()
    command = [sys.executable, "-m", "api", "demo", "--port", str(port)]
    # On a busy machine, a missed deadline for tokens would show as a problem.
    patient = clean_environment(KVROUTER_TOKENIZE_SECONDS=str(PATIENCE_SECONDS))
    with subprocess.Popen(command, cwd=ROOT, env=patient, stdout=subprocess.DEVNULL) as process:
        yield f"http://127.0.0.1:{port}"
        process.kill()


@pytest.fixture
async def demo(demo_url):
    client = Client(demo_url)
    async with client.http:
        yield await client.ready()


@pytest.fixture
async def browser():
    program = need("chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=_FLAGS)
        yield browser
        await browser.close()


@pytest.fixture
async def visit(browser, cleanup):
    """Opens a page. Any console error, or any request outside its URL, fails the test.

    It asks for `cleanup` so that pages close before their routers do.
    """
    faults, pages = [], []

    async def open_page(url, *, key=None, failed_requests=False, width=1200, **options):
        base = url.rstrip("/") + "/"
        page = await browser.new_page(viewport={"width": width, "height": 900}, **options)

        def on_console(message):
            is_expected = failed_requests and message.text.startswith("Failed to load resource")
            if message.type in ("error", "warning") and not is_expected:
                faults.append(message.text)

        page.on("console", on_console)
        page.on("pageerror", faults.append)
        page.on("request", lambda r: r.url.startswith(base) or faults.append(r.url))
        pages.append(page)
        if key:
            await page.add_init_script(f"sessionStorage.setItem('kvrouter-admin-key:/', {key!r})")
        await page.goto(base)
        return page

    yield open_page
    seen = list(faults)
    for page in pages:
        await page.unroute_all(behavior="ignoreErrors")
        await page.close()
    assert not seen


@pytest.fixture
def updates():
    """Waits until the page has drawn data that it asked for after this call."""

    async def wait(page):
        asked = []
        page.on("request", lambda r: r.url.endswith("/dashboard/data") and asked.append(r))
        await eventually(lambda: len(asked) >= 2)  # a poll starts after the last was drawn

    return wait
