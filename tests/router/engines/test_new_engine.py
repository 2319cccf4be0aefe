"""The recipe in docs/contributing.md, followed in a copy of the package."""

import json
import re
import shutil

from aiohttp import web

from router.engines.known import ENGINES
from tests.support.engines import words
from tests.support.tools import ROOT


def add_toy_to(engines):
    recipe = (ROOT / "docs/contributing.md").read_text().partition("## Add an engine")[2]
    (engines / "toy.py").write_text(re.search(r"```python\n(.*?)```", recipe, re.S)[1])
    known = (engines / "known.py").read_text().replace("OTHER)}", "TOY, OTHER)}")
    (engines / "known.py").write_text(f"from router.engines.toy import TOY\n{known}")


async def test_an_engine_is_added_in_one_folder(start_process, start_worker, tmp_path):
    async def models(request):
        return web.json_response({"data": [{"id": "demo", "owned_by": "toy-server"}]})

    async def about(request):
        return web.json_response({"events": toy.engine.publisher.endpoint, "block_size": 16})

    async def metrics(request):
        return web.Response(text="toy_running 0\ntoy_kv_tokens 384\n")

    add_toy_to(shutil.copytree(ROOT / "router", tmp_path / "router") / "engines")
    toy = await start_worker(routes={"/v1/models": models, "/about": about, "/metrics": metrics})
    paths = f"{tmp_path}:{ROOT}"
    router = await start_process("--worker", toy.url, PYTHONPATH=paths, PYTHONSAFEPATH="1")
    view = await router.worker(toy.id)
    assert (view["engine"], view["events"]) == ("toy", [toy.engine.publisher.endpoint])
    assert (await router.chat(words(100))).status == 200

    async def cache_fill():
        return (await router.worker(toy.id))["cache_fill"]

    await router.until(cache_fill, 0.25)  # Six blocks of 16 tokens, in a cache of 384.
    assert (await router.chat(words(100))).overlap == 96
    assert (await router.add("named", engine="toy"))["engine"] == "toy"


async def test_an_unknown_engine_is_refused_with_the_known_ones(router):
    reply = await router.post("/v1/workers", {"id": "a", "model": "m", "engine": "toy"})
    assert reply.status == 400
    assert all(name in reply.message for name in ENGINES)


def test_the_chart_lists_every_engine():
    schema = (ROOT / "charts/kvrouter/values.schema.json").read_text()
    assert json.loads(re.search(r'"engine": \{"enum": (\[.*?\])', schema)[1]) == list(ENGINES)
