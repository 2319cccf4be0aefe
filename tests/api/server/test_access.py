import asyncio

import pytest

from api.server.settings import load_settings
from router.errors import CannotStart
from tests.support.engines import CHAT
from tests.support.events import stored_prompt
from tests.support.router import Client, free_port

QUESTION = {"model": "m", "token_ids": [1]}
OPEN = [
    ("GET", path, None)
    for path in ("/healthz", "/readyz", "/metrics", "/docs", "/openapi.json", "/", "/health")
]
API = [
    ("POST", "/v1/route", QUESTION),
    ("POST", "/v1/overlap", QUESTION),
    ("DELETE", "/v1/reservations/x", None),
    ("GET", "/v1/models", None),
    *(
        ("POST", path, {})
        for path in (CHAT, "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings")
    ),
    ("POST", "/query", {}),
    ("POST", "/query_by_hash", {}),
]
INGEST = [("POST", "/v1/workers/a/events", [0, []])]
ADMIN = [
    ("POST", "/v1/route", QUESTION | {"explain": True}),
    ("GET", "/v1/workers", None),
    ("POST", "/v1/workers", {}),
    *((method, "/v1/workers/x/events", None) for method in ("GET", "PUT", "DELETE")),
    ("GET", "/v1/prefixes", None),
    ("GET", "/dashboard/data", None),
    ("GET", "/workers", None),
    ("POST", "/register", {}),
    ("POST", "/unregister", {}),
]


async def opened_by(router, key, headers=None):
    """The groups of routes that let this key in; each group must answer as one."""
    groups = []
    for name, calls in {"open": OPEN, "api": API, "ingest": INGEST, "admin": ADMIN}.items():
        replies = [await router.call(*call, headers, key=key) for call in calls]
        (refused,) = {reply.status in (401, 403) for reply in replies}
        groups += [] if refused else [name]
    return groups


async def test_each_key_opens_its_own_routes(start_router):
    router = await start_router(api_key="api", ingest_key="ingest", admin_key="admin")
    assert await opened_by(router, None) == await opened_by(router, "admi") == ["open"]
    assert await opened_by(router, "api") == ["open", "api"]
    assert await opened_by(router, None, {"x-api-key": "api"}) == ["open", "api"]
    assert await opened_by(router, "ingest") == ["open", "ingest"]
    assert await opened_by(router, "admin") == ["open", "api", "ingest", "admin"]
    assert (await router.get("/v1/workers", key=None)).status == 401
    assert (await router.get("/v1/workers", key="api")).status == 403


async def test_probes_answer_head_requests(router):
    assert [(await router.call("HEAD", path)).status for path in ("/healthz", "/readyz")] == [
        200,
        200,
    ]


async def test_without_an_ingest_key_pushes_need_the_admin_key(start_router):
    assert await opened_by(await start_router(admin_key="admin"), None) == ["open", "api"]


OTHER_SITES = [
    {"origin": "http://elsewhere.test"},
    {"origin": "http://127.0.0.1:3000"},
    {"origin": "null"},
    {"sec-fetch-site": "cross-site"},
    {"origin": "http://rebound.test", "host": "rebound.test"},
    {"origin": "http://rebound.test", "host": "rebound.test", "sec-fetch-site": "same-origin"},
]


@pytest.mark.parametrize("headers", OTHER_SITES, ids=str)
async def test_another_sites_page_cannot_use_an_open_router(router, headers):
    assert "admin" in await opened_by(router, None, {"origin": router.url})
    assert await opened_by(router, None, headers) == ["open"]
    assert "cors_origins" in (await router.post(CHAT, "{}", headers)).message


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "llm.test"},
        {"x-forwarded-for": "127.0.0.1"},
        {"x-forwarded-proto": "https"},
        {"x-real-ip": "203.0.113.9"},
        {"forwarded": "for=203.0.113.9"},
        {"via": "1.1 proxy"},
        {"origin": "https://llm.test", "sec-fetch-site": "same-origin", "via": "1.1 proxy"},
    ],
    ids=str,
)
async def test_without_keys_a_proxy_reaches_the_api_and_not_the_admin_routes(router, headers):
    assert await opened_by(router, None, headers) == ["open", "api"]
    assert "--admin-key" in (await router.get("/v1/workers", headers=headers)).message


@pytest.mark.parametrize(
    ("workers", "settings"),
    [
        ([], {"api_key": "k"}),
        ([], {"ingest_key": "k"}),
        ([], {"worker_key": "k"}),
        ([], {"tenants": [{"name": "t", "keys": ["k"]}]}),
        ([{"url": "http://127.0.0.1:1", "api_key": "k"}], {}),
    ],
    ids=str,
)
async def test_any_key_closes_the_admin_routes(start_router, caplog, workers, settings):
    router = await start_router(*workers, **settings)
    assert {"admin", "ingest"}.isdisjoint(await opened_by(router, None))
    assert "admin" not in await opened_by(router, "k")
    refusal = (await router.get("/v1/workers")).message
    assert "--admin-key" in refusal
    assert refusal in caplog.text


@pytest.mark.parametrize(
    "listed", ["HTTPS://App.test:443/, http://b.test", '["https://app.test"]', ["*"]], ids=str
)
async def test_a_listed_site_reaches_the_api_and_not_the_admin_routes(start_router, listed):
    router = await start_router(cors_origins=listed)
    assert await opened_by(router, None, {"origin": "https://app.test"}) == ["open", "api"]


@pytest.mark.parametrize("listed", ["app.test", "https://app.test/chat", "https://*.test", "null"])
def test_a_site_that_no_browser_would_name_is_refused(listed):
    with pytest.raises(CannotStart, match="is no origin"):
        load_settings({"cors_origins": listed}, None)


async def test_tenants_series_need_the_admin_key_or_the_metrics_port(
    start_router, start_worker, cleanup
):
    tenants, port = [{"name": "secret-team", "keys": ["t"]}], free_port()
    worker = await start_worker()
    router = await start_router(worker, tenants=tenants, admin_key="admin", metrics_port=port)
    await router.post(CHAT, {"model": "demo", "messages": []}, key="t")
    for key, is_shown in [(None, False), ("t", False), ("wrong", False), ("admin", True)]:
        page = (await router.get("/metrics", key=key)).body
        assert (b"secret-team" in page, b"kvrouter_worker_state{" in page) == (is_shown, True)
    scraper = Client(f"http://127.0.0.1:{port}")
    await cleanup.enter_async_context(scraper.http)
    assert b"secret-team" in (await scraper.get("/metrics")).body
    for call in [*OPEN, *API, *ADMIN]:
        expected = 200 if call[1] == "/metrics" else 404
        assert (await scraper.call(*call, key="admin")).status == expected


async def test_off_loopback_admin_is_closed_without_its_key(start_router):
    router = await start_router(host="0.0.0.0")
    assert await opened_by(router, None) == ["open", "api"]
    assert "--admin-key" in (await router.get("/v1/workers")).message


async def test_off_loopback_a_workers_key_needs_an_api_key(start_router):
    keyed = {"url": "http://127.0.0.1:1", "api_key": "k"}
    with pytest.raises(CannotStart, match="--api-key"):
        await start_router(host="0.0.0.0", worker_key="k")
    with pytest.raises(CannotStart, match="--api-key"):
        await start_router(keyed, host="0.0.0.0")
    router = await start_router(host="0.0.0.0", admin_key="admin")
    assert "--api-key" in (await router.post("/v1/workers", keyed)).message


async def test_the_routers_keys_stay_with_it_and_others_go_on(start_router, start_worker):
    worker = await start_worker()
    router = await start_router(worker, admin_key="admin")
    for key in ("admin", "the-engines-own"):
        await router.post(CHAT, {"model": "demo", "messages": []}, key=key)
    assert [seen.headers.get("authorization") for seen in worker.sent_to(CHAT)] == [
        None,
        "Bearer the-engines-own",
    ]


@pytest.mark.parametrize(
    "path", ["/reset_prefix_cache", "/v1/load_lora_adapter", "/tokenizer_info", CHAT + "/render"]
)
async def test_only_inference_routes_are_forwarded(start_router, start_worker, path):
    worker = await start_worker()
    reply = await (await start_router(worker)).post(path, {"model": "demo"})
    assert (reply.status, "/docs" in reply.message, worker.sent_to(path)) == (404, True, [])


@pytest.mark.parametrize("path", ["/v1/route", "/v1/workers", "/v1/workers/a/events", CHAT])
@pytest.mark.parametrize(
    "start",
    [
        b"content-length: 1000000\r\n\r\n",
        b"transfer-encoding: chunked\r\n\r\n800\r\n" + b" " * 2048 + b"\r\n",
    ],
    ids=["declared", "chunked"],
)
async def test_size_is_refused_before_the_body_has_ended(start_router, path, start):
    router = await start_router(max_body_bytes=1000)
    reader, writer = await asyncio.open_connection("127.0.0.1", router.url.rpartition(":")[2])
    writer.write(f"POST {path} HTTP/1.1\r\nhost: localhost\r\n".encode() + start)
    async with asyncio.timeout(30):
        assert b" 413 " in await reader.readuntil(b"max_body_bytes")
    writer.close()


async def test_prompts_and_ranks_have_limits(start_router):
    router = await start_router(max_prompt_tokens=10, max_ranks=2)
    await router.add("a")
    too_long = await router.post("/v1/route", {"model": "m", "token_ids": list(range(11))})
    assert (too_long.status, "max_prompt_tokens" in too_long.message) == (413, True)
    await router.add("b")
    assert "max_ranks" in (await router.post("/v1/workers", {"id": "c", "model": "m"})).message
    assert "max_ranks" in (await router.post("/v1/workers/a/events", [0, [], 1])).message


async def test_a_flood_is_shed_and_reported_without_harming_others(start_router):
    router = await start_router(max_blocks=100)
    for id, blocks in [("quiet", 10), ("flood", 200)]:
        await router.add(id)
        await router.push(id, stored_prompt(range(16 * blocks)))
    assert await router.overlap(range(200)) == {"quiet": 160, "flood": 0}
    assert "max_blocks" in (await router.problems("flood"))["index_full"]
    assert await router.metric("shed_blocks_total") == 200
