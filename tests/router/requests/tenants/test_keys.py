"""Whose a request is, and what its tenant may have."""

import pytest

from tests.support.engines import CHAT

TENANTS = [
    {"name": "search", "keys": ["s1", "s2"], "cache_salt": "search-salt", "max_requests": 2},
    {"name": "batch", "keys": ["b"], "cache_salt": "batch-salt"},
    {"name": "default", "cache_salt": "default-salt"},
]
QUESTION = {"model": "m", "token_ids": [1, 2, 3]}


@pytest.fixture
async def router(start_router):
    router = await start_router(
        tenants=TENANTS, tenant_header="X-Team", api_key="api", admin_key="admin"
    )
    await router.add("a")
    return router


async def salt_of(router, key, headers=None):
    """Each tenant's salt shows who the router took the caller for."""
    reply = await router.post("/v1/route", QUESTION, headers, key=key)
    return reply.json.get("cache_salt") if reply.status == 200 else reply.status


async def test_a_key_names_its_tenant_and_opens_only_the_api(router):
    assert await salt_of(router, "s1") == await salt_of(router, "s2") == "search-salt"
    assert await salt_of(router, None, {"x-api-key": "b"}) == "batch-salt"
    assert await salt_of(router, "api") == await salt_of(router, "admin") == "default-salt"
    assert await salt_of(router, None) == await salt_of(router, "s3") == 401
    assert (await router.get("/v1/workers", key="s1")).status == 403
    assert (await router.post("/v1/route", QUESTION | {"explain": True}, key="s1")).status == 403


async def test_the_header_is_believed_only_from_a_gateway(router, start_router):
    named = {"x-team": "search"}
    assert await salt_of(router, "api", named) == "search-salt"
    assert await salt_of(router, "admin", named) == "search-salt"
    assert await salt_of(router, "b", named) == "batch-salt"
    assert await salt_of(router, None, named) == 401
    keyless = [{"name": "search", "cache_salt": "search-salt"}]
    open_router = await start_router(tenants=keyless, tenant_header="x-team")
    await open_router.add("a")
    assert await salt_of(open_router, None, named) == "search-salt"
    assert await salt_of(open_router, None) is None


async def test_a_header_that_is_ambiguous_or_huge_is_refused(router):
    assert await salt_of(router, "api", {"x-team": "x" * 129}) == 400
    twice = [("authorization", "Bearer api"), ("x-team", "search"), ("x-team", "batch")]
    async with router.http.post("/v1/route", json=QUESTION, headers=twice) as reply:
        assert reply.status == 400


async def test_unlisted_names_count_as_other(router):
    for name in ("x", "y"):
        await router.post("/v1/route", QUESTION | {"reserve": True}, {"x-team": name}, key="api")
    data = await router.get("/dashboard/data")
    names = {tenant["name"] for tenant in data.json["tenants"]}
    assert names == {"search", "batch", "default", "other"}
    assert b"-salt" not in data.body + (await router.get("/metrics")).body


async def test_reservations_count_against_the_limit_until_released(router):
    async def reserve(key):
        return await router.post("/v1/route", QUESTION | {"reserve": True}, key=key)

    first, _, third = [await reserve(key) for key in ("s1", "s2", "s1")]
    assert (third.status, third.json["error"]["code"]) == (429, "tenant_limit")
    assert "retry-after" in third.headers
    assert (await reserve("b")).status == 200
    await router.call("DELETE", f"/v1/reservations/{first.json['reservation']}", key="s2")
    assert (await reserve("s1")).status == 200


async def test_a_tenants_key_closes_the_router_and_stays_in_it(start_router, start_worker):
    worker = await start_worker()
    router = await start_router(worker, tenants=TENANTS)
    assert (await router.chat("Hello")).status == 401
    router.key = "b"
    assert (await router.chat("Hello")).status == 200
    assert "authorization" not in worker.sent_to(CHAT)[0].headers
