"""The README's and the manual's examples, run as they are written but for their ports."""

import asyncio
import json
import re
import shlex
import subprocess

import pytest

from api.server.settings import load_settings
from tests.support.engines import words
from tests.support.router import run_command
from tests.support.tools import ROOT, need

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


async def run_curl(example, router):
    script = example.replace("curl", f"{need('curl')} --noproxy '*'")
    script = re.sub(r"(http://)?127\.0\.0\.1:8080", router.url, script)
    return await asyncio.to_thread(subprocess.check_output, ["sh", "-ec", script], text=True)


async def test_the_readmes_commands_put_a_router_in_front_of_engines(start_process, start_worker):
    (example,) = [block for block in blocks("README.md", "sh") if "serve" in block]
    for port in (8000, 8001):
        example = example.replace(f"http://127.0.0.1:{port}", (await start_worker()).url)
    doctor, serve = (shlex.split(line)[1:] for line in example.splitlines())
    assert (await run_command(*doctor))[0] == 0
    router = await start_process(*serve[1:])
    home = (await router.chat(words(100))).worker
    again = await router.chat(words(100))
    assert (len(await router.workers()), again.worker, again.overlap) == (2, home, 96)


async def test_the_gateway_example_gives_the_answer_shown(router):
    page = "docs/getting-started.md"
    (example,) = [block for block in blocks(page, "sh") if "/v1/route" in block]
    assert (await run_curl(example, router)).endswith(blocks(page, "json")[0].strip())


async def test_the_first_chat_gets_the_headers_shown(start_process, start_worker):
    page = "docs/getting-started.md"
    router = await start_process("--worker", (await start_worker()).url)
    (example,) = [block for block in blocks(page, "sh") if "/v1/chat/completions" in block]
    output = await run_curl(example, router)
    shown = re.findall(r"^\| `(x-kvrouter-[\w-]+)`", (ROOT / page).read_text(), re.M)
    assert output.startswith("HTTP/1.1 200")
    assert re.findall(r"^(x-kvrouter-[\w-]+):", output, re.M) == shown


@pytest.mark.parametrize("page", ["docs/settings.md", "docs/engines.md"])
def test_the_settings_examples_load(page, tmp_path):
    (example,) = blocks(page, "yaml")
    (tmp_path / "settings.yaml").write_text(example)
    assert load_settings({}, tmp_path / "settings.yaml").workers[0].url == "http://127.0.0.1:8000"


async def test_the_prefix_example_is_accepted(router):
    (example,) = [block for block in blocks("docs/api.md", "json") if "copies" in block]
    await router.add("a", json.loads(example)["model"])
    assert (await router.post("/v1/prefixes", example.encode())).status == 201


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_source_path_leads_somewhere(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for path in re.findall(r"`((?:api|router|indexer|tests)/[\w/.]+)`", text):
        assert (ROOT / path).exists(), path


def code_spans(*pages):
    text = "".join(page.read_text() for page in pages)
    return set(re.findall(r"`(?:kvrouter_)?(\w+)[`{]", text))


def test_every_problem_is_explained():
    files = [*(ROOT / "api").rglob("*.py"), *(ROOT / "router").rglob("*.py")]
    source = "".join(file.read_text() for file in files)
    codes = set(re.findall(r'(?:\bProblem\(\s*|ProblemView\(code=|notices\[)"(\w+)"', source))
    assert {"no_workers", "stalled", "tokens_differ", "warming_failed"} <= codes
    assert codes - code_spans(ROOT / "docs/operations.md") == set()


async def test_every_metric_is_named(router):
    page = (await router.get("/metrics")).body.decode()
    names = set(re.findall(r"^# TYPE kvrouter_(\w+)", page, re.M))
    assert {"blocks", "requests_total"} <= names
    assert names - code_spans(*PAGES) == set()
