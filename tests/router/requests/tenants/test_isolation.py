"""An isolated tenant neither hits on another's prompts nor learns of them, and none of its."""

import json

import pytest

from indexer.events.model import Shape
from indexer.kernel.packed import hashes_in, pack_tokens
from indexer.keys.prompt import Prompt
from router.engines.apis import APIS
from router.engines.known import ENGINES
from router.requests.tenants.spec import TenantSpec
from tests.support.engines import CHAT, COMPLETIONS, answer, without_events, words
from tests.support.events import stored_prompt
from tests.support.ext_proc import Exchange, channel
from tests.support.router import free_port

TENANTS = [
    {"name": "a", "keys": ["a"], "cache_salt": "a-secret"},
    {"name": "b", "keys": ["b"], "cache_salt": "b-secret"},
    {"name": "plain", "keys": ["plain"], "isolated": False},
]
TOKENS = list(range(100))
OTHERS = ("b", "plain", "api")


@pytest.fixture
def start(start_router):
    settings = {"tenants": TENANTS, "api_key": "api", "admin_key": "admin"}
    return lambda *workers, **more: start_router(*workers, **settings | more)


async def complete(router, key, **fields):
    """Return the predicted hit and the engine's own."""
    body = {"model": "demo", "prompt": words(100), "max_tokens": 1, **fields}
    reply = await router.post(COMPLETIONS, body, key=key)
    assert reply.status == 200, reply.body
    return reply.overlap, reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_each_tenant_hits_only_on_its_own_prompts(start, start_worker):
    router = await start(await start_worker())
    for key in ("plain", "a", "b"):
        for salt in ({}, {"cache_salt": "own"}):
            assert await complete(router, key, **salt) == (0, 0)
            assert await complete(router, key, **salt) == (96, 96)
    assert await complete(router, "api") == (96, 96)


async def test_the_only_tenant_has_its_salt_too(start_router, start_worker):
    worker = await start_worker()
    router = await start_router(worker, tenants=[{"name": "default", "cache_salt": "a-secret"}])
    await complete(router, None)
    assert [seen.json["cache_salt"] for seen in worker.sent_to(COMPLETIONS)] == ["a-secret"]


async def test_no_chosen_salt_reaches_a_tenants_cache(start, start_worker):
    worker = await start_worker()
    router = await start(worker)
    await complete(router, "a")
    await complete(router, "a", cache_salt="own")
    salts = [seen.json["cache_salt"] for seen in worker.sent_to(COMPLETIONS)]
    assert salts[0] == "a-secret" and "secret" not in salts[1]
    for salt in (*salts, "dynamo-cache-salt:a-secret"):
        for key in ("b", "plain"):
            assert await complete(router, key, cache_salt=salt) == (0, 0)
    listed = {"model": "demo", "prompt": "x", "cache_salt": ["a-secret"]}
    assert (await router.post(COMPLETIONS, listed, key="plain")).status == 400


@pytest.mark.parametrize("secret", ["base64/+==", "f" * 64, "x" * 200, "dynamo-cache-salt:", "é@"])
async def test_any_secret_becomes_a_salt_that_vllm_takes(start, secret):
    router = await start(tenants=[{"name": "a", "keys": ["a"], "cache_salt": secret}])
    await router.add("w")
    router.key = "a"
    salt = (await router.route(TOKENS))["cache_salt"]
    assert len(salt) < 64 and salt.replace("-", "").isalnum()


async def test_only_the_salt_changes_in_a_body(start, start_worker):
    worker = await start_worker(routes={COMPLETIONS: answer()})
    router = await start(worker)

    async def forwarded(body, key="a"):
        assert (await router.post(COMPLETIONS, body, key=key)).status == 200
        return worker.sent_to(COMPLETIONS)[-1].body

    head = b'{ "prompt" : "\\u00e9 \\"cache_salt\\":}",\n"top_p":1.50, "x":{"cache_salt":NaN} '
    salted = head + b',"cache_salt":"a-secret"}\n'
    assert await forwarded(head + b"}\n") == salted
    assert await forwarded((head + b"}\n").decode().encode("utf-8-sig")) == salted
    assert await forwarded(b"{ }") == b'{ "cache_salt":"a-secret"}'
    twice = head + b', "cache_salt": "x" ,"cache\\u005fsalt":null}'
    assert repr(json.loads(await forwarded(twice))) == repr(json.loads(salted))
    strict = b'{"prompt":"\\u00e9", "cache_salt":"", "top_p":1.50, "cache\\u005fsalt":null}'
    assert await forwarded(strict) == b'{"prompt":"\\u00e9","top_p":1.50,"cache_salt":"a-secret"}'
    own = head + b', "cache_salt": "own"}'
    assert await forwarded(own, "plain") == own
    huge = {"prompt": "x", "many": [[]] * 400_000, "cache_salt": ""}
    assert json.loads(await forwarded(json.dumps(huge))) == huge | {"cache_salt": "a-secret"}


@pytest.mark.parametrize(
    ("engine", "refused"),
    [
        ("vllm", {"/v2/embed"}),
        ("sglang", {*APIS} - {CHAT, COMPLETIONS, "/v1/messages", "/v1/responses", "/generate"}),
        ("llama.cpp", {*APIS}),
        ("other", {*APIS}),
    ],
)
async def test_a_request_goes_salted_or_not_at_all(start, start_worker, engine, refused):
    worker = await start_worker(routes=dict.fromkeys(APIS, answer()) | without_events(engine))
    worker.routes["/server_info"] = answer({"version": "1.0.1"})
    worker.trial_routes = worker.routes
    router = await start({"url": worker.url, "engine": engine})
    for path, api in APIS.items():
        if api.token_route and ENGINES[engine].token_route not in (None, api.token_route):
            continue
        body, headers = {"model": "demo", "input": "x"}, None
        if api.reads_as == "form":
            body, headers = b"", {"content-type": "multipart/form-data; boundary=x"}
        reply = await router.post(path, body, headers, key="a")
        if path in refused or api.reads_as == "form":
            assert "not known to honour `cache_salt`" in reply.message, path
            assert not worker.sent_to(path)
        else:
            assert worker.sent_to(path)[0].json["cache_salt"] == "a-secret"
        assert (await router.post(path, body, headers, key="plain")).status == 200


async def test_affinity_by_text_stays_within_a_tenant(start, start_worker):
    routes = without_events() | {"/tokenize": answer(status=404)}
    router = await start(await start_worker(routes=routes))

    async def reason(key):
        router.key = key
        return (await router.chat(words(200))).headers["x-kvrouter-reason"]

    for key in ("a", "b", "plain"):
        assert [await reason(key), await reason(key)] == ["no_overlap", "text_prefix"]


async def seen_by(router, key, **fields):
    """The overlap that each kind of question tells this key of."""

    async def ask(path, **body):
        reply = await router.post(path, body | fields, key=key)
        assert reply.status == 200, reply.body
        return reply.json

    scores = (await ask("/query", model_name="m", token_ids=TOKENS))["scores"]
    return [
        scores.get("w", {}).get("0", 0),
        (await ask("/v1/overlap", model="m", token_ids=TOKENS))["workers"]["w"]["tokens"],
        (await ask("/v1/overlap", model="m", prompt=TOKENS))["workers"]["w"]["tokens"],
        (await ask("/v1/route", model="m", token_ids=TOKENS))["overlap_tokens"],
    ]


@pytest.mark.parametrize(("salt", "owners"), [("a-secret", {"a"}), (None, {"plain", "api"})])
async def test_questions_are_answered_in_the_askers_namespace(start, salt, owners):
    router = await start()
    await router.add("w")
    await router.push("w", stored_prompt(TOKENS, cache_salt=salt))
    for key in ("a", *OTHERS):
        assert await seen_by(router, key) == [96 if key in owners else 0] * 4
    for key in ("b", "plain"):
        assert await seen_by(router, key, cache_salt="a-secret") == [0] * 4


async def test_a_route_gives_the_salt_that_the_proxy_would_send(start, start_worker):
    worker = await start_worker()
    router = await start(worker)
    await complete(router, "a", cache_salt="own")
    sent = worker.sent_to(COMPLETIONS)[0].json["cache_salt"]
    for prompt in ({"token_ids": TOKENS}, {"prompt": "Hello"}):
        body = {"model": "demo", "cache_salt": "own"} | prompt
        assert (await router.post("/v1/route", body, key="a")).json["cache_salt"] == sent
        assert "cache_salt" not in (await router.post("/v1/route", body, key="plain")).json


async def test_what_could_name_any_block_is_refused(start):
    router = await start(tenant_header="x-team")
    await router.add("w", block_size=16)
    hashes = list(hashes_in(Prompt(pack_tokens(TOKENS), None, "a-secret").keys(Shape(16))))[:1]
    by_hash = {"model": "m", "model_name": "m", "block_hashes": hashes, "block_size": 16}
    by_adapter = {"model": "m", "model_name": "m", "token_ids": TOKENS, "lora_name": "made-up"}
    for path in ("/v1/overlap", "/v1/route", "/query_by_hash"):
        for key in ("a", *OTHERS):
            assert (await router.post(path, by_hash, key=key)).status == 403
        assert (await router.post(path, by_hash, {"x-team": "b"})).status == 403
        assert (await router.post(path, by_hash)).status == 200
    for path in ("/v1/overlap", "/v1/route", "/query"):
        assert (await router.post(path, by_adapter, key="b")).status == 403
    transfer = {"prompt": "x", "kv_transfer_params": {"remote_block_ids": [1]}}
    assert (await router.post(COMPLETIONS, transfer, key="plain")).status == 403


async def test_an_image_cannot_be_named_by_uuid(start, start_worker):
    router = await start(await start_worker(routes={CHAT: answer()}))

    async def status(part, name="uuid", **fields):
        body = json.dumps({"messages": [{"role": "user", "content": [part]}], **fields})
        return (await router.post(CHAT, body.replace("uuid", name), key="plain")).status

    image = {"type": "image_url", "image_url": None, "uuid": "logo"}
    assert await status(image) == await status(image, "\\u0075uid") == 403
    hashed = {"type": "image_url", "image_url": {"url": "x", "content_hash": "sha256:00"}}
    assert await status(hashed) == 403
    called = {"type": "tool_use", "name": "f", "input": {"uuid": "7", "image": "ubuntu"}}
    assert await status(called) == 200
    # Beside a `uuid`, vLLM heeds no `type`, and it never does on a message.
    assert await status(image | {"type": "tool_use"}) == 403
    typed = {"role": "user", "type": "tool_use", "content": [image]}
    assert await status(None, messages=[typed]) == 403
    assert await status(image, many=[[]] * 400_000) == 403
    schema = {"properties": {"uuid": {"type": "string"}, "image": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    assert await status({"type": "text", "text": '{"uuid": "image"}'}, tools=tools) == 200


@pytest.mark.parametrize("path", ["/v1/route", "/v1/overlap", "/tokenize"])
async def test_no_other_route_shows_a_worker_an_image_by_uuid(start, start_worker, path):
    worker = await start_worker()
    router = await start(worker)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}, "uuid": "logo"}
    body = {"model": "demo", "messages": [{"role": "user", "content": [image]}]}
    reply = await router.post(path, body, key="plain")
    assert not any(b"logo" in seen.body for seen in worker.seen)
    assert reply.status == 403


async def test_tenants_without_salts_lose_no_kind_of_question(start):
    router = await start(tenants=TENANTS[2:])
    await router.add("w")
    router.key = "plain"
    await router.ok("POST", "/v1/overlap", {"model": "m", "block_hashes": [1], "block_size": 16})
    assert await router.overlap(TOKENS, lora_name="unlisted") == {"w": 0}


@pytest.mark.parametrize(("tenants", "expected"), [(TENANTS, 0), (TENANTS[2:], 64)])
async def test_a_guess_does_not_claim_blocks_of_unknown_salt(start, tenants, expected):
    """A router that joins late sees a prompt's later blocks, and only the first names the salt."""
    router = await start(tenants=tenants)
    await router.add("w")
    await router.push("w", stored_prompt(TOKENS, start=2), seq=7)
    router.key = "plain"
    await router.route(TOKENS[:49])
    assert (await router.route(TOKENS[:65]))["overlap_tokens"] == expected


async def test_the_picker_salts_the_body_of_the_tenant_that_the_gateway_names(start, start_worker):
    port = free_port()
    await start(await start_worker(), tenant_header="x-team", picker_port=port, picker_tls=False)
    body = {"model": "demo", "prompt": TOKENS}
    async with channel(port) as gateway:
        for headers, salt in (({"x-team": "a"}, "a-secret"), ({"x-api-key": "b"}, "b-secret")):
            picked = await Exchange(gateway).request(COMPLETIONS, body, headers)
            assert json.loads(picked.body) == body | {"cache_salt": salt}
        assert (await Exchange(gateway).request(COMPLETIONS, body)).status == 401


KEYS_ONLY = [{"name": name, "keys": [name]} for name in "ab"]


async def test_tenants_with_only_keys_are_apart_and_alike_on_every_replica(start, start_worker):
    worker = await start_worker()
    one, two = [await start(worker, tenants=KEYS_ONLY) for _ in range(2)]
    for key in ("a", "b", "api"):
        assert await complete(one, key) == (0, 0)
        assert (await complete(two, key))[1] == 96
    assert "cache_salt" not in worker.sent_to(COMPLETIONS)[-1].json


async def test_nobody_confirms_a_prompt_with_the_salt_of_a_tenants_name(start):
    router = await start(tenants=KEYS_ONLY)
    await router.add("w")
    router.key = "a"
    salt = (await router.route(TOKENS))["cache_salt"]
    router.key = "admin"
    await router.push("w", stored_prompt(TOKENS, cache_salt=salt))
    assert await seen_by(router, "a") == [96] * 4
    for key in ("b", "api"):
        assert await seen_by(router, key) == await seen_by(router, key, cache_salt=salt) == [0] * 4


async def test_a_name_from_the_gateway_is_isolated_unless_listed_to_share(start, start_worker):
    sharing = [{"name": "open", "isolated": False}]
    router = await start(await start_worker(), tenants=sharing, tenant_header="x-team")

    async def cached(team):
        body = {"model": "demo", "prompt": words(100)}
        reply = await router.post(COMPLETIONS, body, {"x-team": team}, key="api")
        return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]

    teams = ("x", "y", "x", "", "open", "default")
    assert [await cached(team) for team in teams] == [0, 0, 96, 0, 96, 96]


def test_a_salt_contradicts_sharing():
    with pytest.raises(ValueError, match="isolated: false"):
        TenantSpec(name="a", isolated=False, cache_salt="secret")
