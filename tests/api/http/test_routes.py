import pytest

from api.http.application import Application
from api.http.routes import Routes

PUBLIC = {"/healthz", "/readyz", "/readyz/workers", "/metrics", "/health"}


async def test_every_documented_route_needs_a_key_but_the_probes(start_router):
    router = await start_router(api_key="api", admin_key="admin")
    paths = (await router.get("/openapi.json")).json["paths"]
    replies = {
        (method, path): await router.call(method.upper(), path, {}, key=None)
        for path, methods in paths.items()
        for method in methods
    }
    assert ("post", "/v1/route") in replies
    assert {path for (_, path), reply in replies.items() if reply.status != 401} == PUBLIC


@pytest.mark.parametrize("in_group", [True, False])
async def test_a_route_that_names_no_key_needs_the_admin_key(start_router, monkeypatch, in_group):
    build_table = Application.build_table

    def with_another_route(app):
        routes = Routes() if in_group else app
        routes.get("/new")(lambda: {"open": True})
        if in_group:
            app.add(routes)
        build_table(app)

    monkeypatch.setattr(Application, "build_table", with_another_route)
    router = await start_router(api_key="api", admin_key="admin")
    statuses = [(await router.get("/new", key=key)).status for key in (None, "api", "admin")]
    assert statuses == [401, 403, 200]


async def test_a_wrong_method_is_told_the_right_ones(router):
    reply = await router.call("PATCH", "/v1/workers/a")
    assert (reply.status, reply.headers["allow"]) == (405, "DELETE, GET, PUT")
