"""An isolated tenant's requests go only where the salt has been seen or is known to work."""

import asyncio

import pytest
from aiohttp import web

from tests.support.engines import CHAT, COMPLETIONS, answer, without_events
from tests.support.router import eventually, free_port, run_command

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
PATHS = (CHAT, COMPLETIONS, MESSAGES, RESPONSES)
TENANTS = [{"name": "a", "keys": ["a"]}, {"name": "plain", "keys": ["plain"], "isolated": False}]
BODY = {"model": "demo", "prompt": "x", "input": "x", "messages": []}


def cache(drops_salt_on=()):
    """Routes that report a hit for a body that came before, each in its API's own words."""
    known = set()

    async def generate(request):
        body = await request.json()
        if request.path in drops_salt_on:
            body.pop("cache_salt", None)
        hit = 320 * (repr(body) in known)
        known.add(repr(body))
        usage = {
            MESSAGES: {"cache_read_input_tokens": hit},
            RESPONSES: {"input_tokens_details": {"cached_tokens": hit}},
        }.get(request.path, {"prompt_tokens_details": {"cached_tokens": hit}})
        return web.json_response({"usage": usage})

    return dict.fromkeys(PATHS, generate)


SILENT = dict.fromkeys(PATHS, answer())


def vllm(version, connector=None):
    config = {"kv_transfer_config": connector and {"kv_connector": connector}}
    about = {"/version": answer({"version": version})}
    return about | {"/server_info": answer({"vllm_config": config})}


def sglang(version, **flags):
    about = {"model_path": "demo", "version": version, **flags}
    return without_events("sglang") | {"/server_info": answer(about)}


def metrics(text):
    async def page(request):
        return web.Response(text=text)

    return {"/metrics": page}


@pytest.fixture
def start_engine(start_worker):
    return lambda routes, **more: start_worker(routes=routes, trial_routes=routes, **more)


@pytest.fixture
def start(start_router):
    return lambda *workers: start_router(*workers, tenants=TENANTS, admin_key="admin")


async def refused_paths(router, key="a"):
    replies = {path: await router.post(path, BODY, key=key) for path in PATHS}
    assert all(r.status == 200 or b"`isolated: false`" in r.body for r in replies.values())
    return {path for path, reply in replies.items() if reply.status == 503}


ENGINES = {
    "a new release that drops it": (vllm("0.36.0") | cache([MESSAGES]), {MESSAGES}),
    "an old release with a fix": (vllm("0.24.0") | cache(), ()),
    "a release whose events omit it": (vllm("0.14.0") | cache(), PATHS),
    "a build from source": (vllm("0.1.dev9+g12ab") | cache(), ()),
    "an unknown server that works": (without_events("new") | cache(), ()),
    "an unknown server, silent": (without_events("new") | SILENT, PATHS),
    "a cache that ignores it": (vllm("0.36.0") | SILENT | {COMPLETIONS: cache(PATHS)[CHAT]}, PATHS),
    "vLLM 0.24, silent": (vllm("0.24.0") | SILENT, {MESSAGES}),
    "vLLM 0.28, silent": (vllm("0.28.0+cpu") | SILENT, ()),
    "vLLM of no release, silent": (vllm("dev") | SILENT, PATHS),
    "vLLM that cannot list its flags": ({"/server_info": answer(status=500)} | SILENT, ()),
    "vLLM's Rust server": (without_events("vllm-frontend-rs") | SILENT, ()),
    "SGLang 0.5.23, silent": (sglang("0.5.23") | SILENT, {MESSAGES}),
    "SGLang 1.0.1, silent": (sglang("1.0.1", hicache_storage_backend="file") | SILENT, ()),
    "old storage": (sglang("0.5.23", hicache_storage_backend="file") | cache(), PATHS),
    "FlexKV": (sglang("1.0.1", enable_flexkv=True) | cache(), PATHS),
    "LMCache by its flag": (vllm("0.36.0", "LMCacheConnectorV1") | cache(), PATHS),
    "LMCache's own server": (vllm("0.36.0", "LMCacheMPConnector") | cache(), ()),
    "HF3FS": (metrics("# TYPE vllm:hf3fs_num_failed_load counter\n") | cache(), PATHS),
}


@pytest.mark.parametrize("name", ENGINES)
async def test_isolated_requests_go_only_where_the_salt_holds(start, start_engine, name):
    routes, refused = ENGINES[name]
    worker = await start_engine(routes)
    router = await start(worker)
    assert await refused_paths(router) == set(refused)
    assert not any(worker.sent_to(path) for path in refused)
    problem = (await router.problems(worker.id)).get("salt_ignored", "")
    assert ("`isolated: false`" in problem) == bool(refused)
    assert not await refused_paths(router, "plain")


async def test_a_sound_worker_takes_what_a_leaking_one_may_not(start, start_engine):
    sound, leaking = await start_engine(cache()), await start_engine(cache([MESSAGES]))
    router = await start(leaking, sound)
    for n in range(6):
        body = BODY | {"messages": [{"role": "user", "content": str(n)}]}
        assert (await router.post(MESSAGES, body, key="a")).worker == sound.id


async def test_nothing_is_tried_without_an_isolated_tenant(start_router, start_engine):
    worker = await start_engine(cache(PATHS))
    router = await start_router(worker, tenants=TENANTS[1:], admin_key="admin")
    assert not worker.trials and "salt_ignored" not in await router.problems(worker.id)


async def test_a_request_waits_for_the_trial_of_a_busy_engine(start, start_engine):
    is_free, routes = asyncio.Event(), cache()

    async def queued(request):
        await is_free.wait()
        return await routes[CHAT](request)

    worker = await start_engine(routes)
    worker.trial_routes[CHAT] = queued
    router = await start(worker)
    isolated = asyncio.create_task(router.post(CHAT, BODY, key="a"))
    assert (await router.post(CHAT, BODY, key="plain")).status == 200
    assert len(worker.sent_to(CHAT)) == 1
    is_free.set()
    assert (await isolated).status == 200


async def test_an_engine_that_comes_back_is_tried_again(start, start_engine):
    port = free_port()
    worker = await start_engine(cache(), port=port)
    router = await start(worker)
    assert not await refused_paths(router)
    await worker.stop()
    await router.until_state(worker.id, "unhealthy")
    await start_engine(cache([RESPONSES]), port=port)
    await router.until_state(worker.id, "ready")
    assert await refused_paths(router) == {RESPONSES}


async def test_a_first_isolated_tenant_starts_the_trials(start_router, start_engine, tmp_path):
    path = tmp_path / "tenants.yaml"
    path.write_text("tenants: [{name: a, keys: [a], isolated: false}]")
    worker = await start_engine(cache([MESSAGES]))
    router = await start_router(worker, tenants_file=path, admin_key="admin")
    path.write_text("tenants: [{name: a, keys: [a]}]")
    await eventually(lambda: worker.trials)
    assert await refused_paths(router) == {MESSAGES}


async def test_doctor_names_the_api_that_drops_the_salt(start_worker):
    worker = await start_worker(trial_routes=cache([MESSAGES]))
    code, output = await run_command("doctor", "--worker", worker.url)
    assert code == 1 and "FAIL salt" in output
    assert "on messages, a prompt hit under another salt" in output


async def test_a_request_waits_for_a_worker_that_has_slept_since_the_start(start, start_engine):
    asleep = metrics('vllm:engine_sleep_state{sleep_state="awake"} 0\n')
    worker = await start_engine(vllm("0.36.0") | cache() | asleep)
    router = await start(worker)
    waiting = asyncio.create_task(router.post(CHAT, BODY, key="a"))
    await router.until(lambda: router.metric("held_requests"), 1)
    del worker.routes["/metrics"]
    assert (await waiting).status == 200


async def test_a_request_that_waited_is_not_sent_before_the_proof(start, start_engine):
    asleep = metrics('vllm:engine_sleep_state{sleep_state="awake"} 0\n')
    worker = await start_engine(vllm("0.36.0") | cache([CHAT]) | asleep)
    router = await start(worker)
    waiting = asyncio.create_task(router.post(CHAT, BODY, key="a"))
    await router.until(lambda: router.metric("held_requests"), 1)
    del worker.routes["/metrics"]
    assert (await waiting).status == 503 and not worker.sent_to(CHAT)
