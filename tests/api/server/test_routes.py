"""What holds for every route, whether FastAPI serves it or a plain endpoint does."""

import gzip
import re

import pytest
from fastapi import APIRouter, HTTPException
from fastapi.routing import iter_route_contexts

from api.commands.serve import running
from api.server.settings import Settings
from tests.support.engines import CHAT, answer
from tests.support.router import Client
from tests.support.tools import ROOT

PUBLIC = {
    *("/healthz", "/readyz", "/readyz/workers", "/health", "/metrics"),
    *("/", "/docs", "/openapi.json", "/dashboard/static", "/dashboard/viewer"),
}
SITE = "https://app.test"


@pytest.fixture
async def guarded(cleanup):
    """A router with keys, and its application."""
    settings = Settings(port=0, api_key="api", admin_key="admin")
    router = await cleanup.enter_async_context(running(settings))
    client = Client(router.url)
    await cleanup.enter_async_context(client.http)
    return await client.ready(), router.server.config.app


async def test_no_route_is_open_by_accident(guarded):
    router, app = guarded
    routes = [(endpoint.method, endpoint.path) for endpoint in app.endpoints]
    for route in iter_route_contexts(app.fastapi.routes):
        routes += [(method, route.path) for method in route.methods or ["GET"]]
    assert {("POST", "/v1/route"), ("GET", "/dashboard/data")} <= set(routes)
    statuses = {route: (await router.call(*route)).status for route in routes}
    assert {path for (_, path), status in statuses.items() if status != 401} == PUBLIC


async def test_the_manuals_new_route_works_as_written(guarded):
    router, app = guarded
    manual = (ROOT / "docs/contributing.md").read_text()
    (example,) = re.findall(r"^```python\n(from fastapi.*?)^```", manual, re.S | re.M)
    exec(example, module := {})
    app.fastapi.include_router(module["routes"])
    await router.post("/v1/workers", {"id": "a", "model": "m"}, key="admin")
    replies = [await router.get("/v1/fleet/m", key=key) for key in (None, "api", "admin")]
    assert [reply.status for reply in replies] == [401, 403, 200]
    assert replies[-1].json == {"workers": 1}
    assert (await router.get("/v1/fleet/absent", key="admin")).status == 404


async def test_a_routes_own_errors_take_the_routers_shape(guarded):
    router, app = guarded
    routes = APIRouter()

    @routes.get("/fails/{status}")
    async def fail(status: int):
        raise HTTPException(status, "Not today.") if status else ValueError("secret")

    app.fastapi.include_router(routes)
    for status in (400, 404, 409):
        reply = await router.get(f"/fails/{status}")
        assert (reply.status, reply.message) == (status, "Not today.")
    reply = await router.get("/fails/0")
    assert (reply.status, "secret" in reply.message) == (500, False)


@pytest.mark.parametrize(
    "path", ["/v1/workers", "/v1/prefixes", "/register", "/v1/workers/a/events"]
)
async def test_a_key_is_checked_before_the_body_is_read(guarded, dial, path):
    head = b"POST %b HTTP/1.1\r\ncontent-length: 9\r\n\r\n" % path.encode()
    reader, _ = await dial(guarded[0], head)
    assert (await reader.readline()).startswith(b"HTTP/1.1 401")


async def test_a_wrong_method_is_told_the_right_ones(router):
    for path, allowed in [("/v1/workers/a", "DELETE, GET, PUT"), (CHAT, "POST")]:
        reply = await router.call("PATCH", path)
        assert (reply.status, reply.headers["allow"]) == (405, allowed)


@pytest.mark.parametrize("path", ["/v1/models", "/v1/workers", "/metrics", "/health", "/"])
async def test_whatever_answers_get_answers_head(router, path):
    reply = await router.call("HEAD", path)
    assert (reply.status, reply.body) == (200, b"")


@pytest.mark.parametrize("path", [CHAT, "/v1/route", "/v1/workers", "/v1/workers/a/events"])
async def test_a_compressed_body_is_refused_by_its_encodings_name(router, path):
    reply = await router.post(path, gzip.compress(b"{}"), {"content-encoding": "gzip"})
    assert (reply.status, reply.headers["accept-encoding"]) == (415, "identity")
    assert "'gzip'" in reply.message


async def test_a_websocket_probe_is_told_to_use_http(router):
    offer = {"connection": "Upgrade", "upgrade": "websocket"}
    assert (await router.get("/v1/responses", headers=offer)).status == 426


async def test_every_reply_has_one_date_and_a_clients_has_both_ids(start_router, start_worker):
    router = await start_router(await start_worker(routes={"/v1/messages": answer()}))
    served = await router.post("/v1/messages", {"model": "demo", "messages": []})
    refused = await router.post("/v1/messages", b"x")
    quick = await router.post("/v1/route", {"model": "demo", "token_ids": [1]})
    assert [reply.status for reply in (served, refused, quick)] == [200, 400, 200]
    for reply in (served, refused, quick, await router.get("/healthz")):
        assert len(reply.headers.getall("date")) == 1
    for reply in (served, refused):
        assert reply.headers["request-id"] == reply.headers["x-request-id"]


def preflight(router, path, site=SITE):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    return router.call("OPTIONS", path, None, {"origin": site} | asked, key=None)


async def test_a_listed_sites_page_passes_its_preflight_and_can_read_replies(
    start_router, start_worker
):
    open_to_all = answer(headers={"access-control-allow-origin": "*"})  # As vLLM is by default.
    worker = await start_worker(routes={CHAT: open_to_all})
    router = await start_router(worker, api_key="k", admin_key="admin", cors_origins=SITE)
    allowed = await preflight(router, CHAT)
    assert (allowed.status, allowed.headers["access-control-allow-headers"]) == (200, "x-api-key")
    question = {"model": "demo", "token_ids": [1]}
    for path, body, key, status in [
        (CHAT, {"model": "demo", "messages": []}, "k", 200),
        (CHAT, {}, "wrong", 401),
        ("/v1/route", question, "k", 200),
    ]:
        reply = await router.post(path, body, {"origin": SITE}, key=key)
        assert (reply.status, reply.headers.getall("access-control-allow-origin")) == (
            status,
            [SITE],
        )
    unlisted = await preflight(router, CHAT, "https://elsewhere.test")
    assert (unlisted.status, "cors_origins" in unlisted.message) == (403, True)
    assert "access-control-allow-origin" not in (await preflight(router, "/v1/workers")).headers


async def test_every_type_that_the_schema_names_is_in_it(router):
    schema = await router.get("/openapi.json")
    named = set(re.findall(r"#/components/schemas/(\w+)", schema.body.decode()))
    assert {"Registration", "RouteQuestion", "WorkerView"} <= named
    assert named <= schema.json["components"]["schemas"].keys()
