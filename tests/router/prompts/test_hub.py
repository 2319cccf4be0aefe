"""A router whose tokenizer comes from a model hub, played here by a small server."""

import hashlib
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.router import eventually
from tests.support.tokenizer import TEMPLATE, write_letter_tokenizer

pytestmark = pytest.mark.slow

CHAT_BODY = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}


class Hub:
    def __init__(self, folder):
        self.folder, self.refusal = Path(write_letter_tokenizer(folder, None)), lambda file: None
        (self.folder / "chat_template.jinja").write_text(TEMPLATE)

    async def handle(self, request):
        file = self.folder / request.match_info["file"]
        headers = {"x-repo-commit": "0" * 40}
        if (refusal := self.refusal(file.name)) is not None:
            return refusal
        if not file.exists():
            return web.Response(status=404, headers=headers | {"x-error-code": "EntryNotFound"})
        etag = hashlib.sha1(file.read_bytes()).hexdigest()
        return web.Response(body=file.read_bytes(), headers=headers | {"etag": f'"{etag}"'})


@pytest.fixture
async def hub(tmp_path, cleanup, start_process):
    hub, app = Hub(tmp_path / "hub"), web.Application()
    app.router.add_get("/org/model/resolve/main/{file}", hub.handle)
    server = await cleanup.enter_async_context(TestServer(app, host="127.0.0.1"))
    variables = {"HF_ENDPOINT": str(server.make_url("")), "HF_HUB_OFFLINE": "0"}
    variables |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "cache")}
    hub.start_router = lambda: start_process("--tokenizer", "org/model", **variables)
    return hub


async def test_a_template_that_an_outage_withheld_is_fetched_when_the_hub_is_back(hub):
    hub.refusal = lambda file: web.Response(status=520) if "template" in file else None
    router = await hub.start_router()
    await router.add("a")
    assert (await router.ok("POST", "/v1/overlap", CHAT_BODY))["exact"] is False
    assert await router.metric("router_problem", code="tokenizer_failed") == 1
    hub.refusal = lambda file: None

    async def is_exact():
        return "exact" not in await router.ok("POST", "/v1/overlap", CHAT_BODY)

    await eventually(is_exact)
    assert await router.metric("router_problem", code="tokenizer_failed") == 0


async def test_a_gated_model_names_the_token_that_it_needs(hub):
    hub.refusal = lambda file: web.Response(status=401, headers={"x-error-code": "GatedRepo"})
    router = await hub.start_router()
    problems = (await router.ok("GET", "/dashboard/data"))["problems"]
    assert "gated; set HF_TOKEN" in {p["code"]: p["message"] for p in problems}["tokenizer_failed"]
