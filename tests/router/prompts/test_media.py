"""A worker processes an image to route it at most once, and later turns stay exact."""

import asyncio
import hashlib
import random
from collections import Counter

import pytest
from aiohttp import web

from indexer import Media
from indexer.kernel import pack_tokens
from router.engines.rendering.common import TemplateTraits
from router.engines.tokenize_routes import WorkerTokens
from router.engines.vllm.profile import VLLM
from router.prompts.media.memory import MediaCache
from router.prompts.media.parts import blank_image
from router.prompts.media.splices import splice_between, spliced
from tests.support.engines import answer, words
from tests.support.router import eventually

PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
BLOCK = 16
BLANK = blank_image("chat")["image_url"]["url"]
TRIAL = {BLANK: 2}


class Vision:
    """A vision model's routes. A byte is a token, and an image's size depends on its content."""

    def __init__(self, worker):
        self.worker, self.cached, self.contents = worker, set(), {}
        self.rendered, self.gate = Counter(), asyncio.Event()
        self.gate.set()
        self.puts_images_first, self.id_of = False, lambda digest: digest
        self.numbers = None
        for path in PATHS.values():
            worker.routes |= {path: self.serve, f"{path}/render": self.render}

    async def read(self, request):
        body, tokens, media = await request.json(), [], []
        if convert := VLLM.rendering.conversions.get(request.path.split("/")[2]):
            body = convert(body, TemplateTraits())
        for message in body["messages"]:
            content = message["content"]
            parts = [{"text": content}] if isinstance(content, str) else content
            if self.puts_images_first:  # vLLM does this for a template that takes only strings.
                parts = sorted(parts, key=lambda part: "text" in part)
            # As in SmolVLM's template, no space comes before a leading image.
            tokens += f"<{message['role']}>{' ' * ('text' in parts[0])}".encode()
            for part in parts:
                if "text" in part:
                    tokens += part["text"].encode()
                    continue
                url = part.get("image_url") or part["audio_url"]
                url = url if isinstance(url, str) else url["url"]
                digest = hashlib.sha256(self.contents.get(url, url.split("?")[0]).encode())
                own, number = [301] * (200 + digest.digest()[0]), [400 + len(media)]
                tokens += number * (self.numbers == "before")  # as with Qwen's `add_vision_id`
                own = number * (self.numbers == "inside") + own  # as in MiniCPM-V
                media.append((url, self.id_of(digest.hexdigest()), len(tokens) + 1, len(own)))
                tokens += [300, *own, 302]
        return [*tokens, *b"<assistant>"], media

    async def render(self, request):
        tokens, media = await self.read(request)
        self.rendered.update(url for url, *_ in media)
        if media:
            await self.gate.wait()
        features = {
            "mm_hashes": {"image": [id for _, id, _, _ in media]},
            "mm_placeholders": {"image": [{"offset": at, "length": n} for *_, at, n in media]},
        }
        return web.json_response({"token_ids": tokens, "features": features})

    async def serve(self, request):
        tokens, media = await self.read(request)
        hashes, extras = [], []
        for at in range(0, len(tokens) - BLOCK + 1, BLOCK):
            extras.append([(id, o - at) for _, id, o, n in media if at - n < o < at + BLOCK])
            hashes.append(hash((*hashes[-1:], *extras[-1], *tokens[at : at + BLOCK])) % 2**63)
        held = sum(block in self.cached for block in hashes)
        self.cached.update(hashes)
        stored = {
            "type": "BlockStored",
            "block_hashes": hashes[held:],
            "parent_block_hash": hashes[held - 1] if held else None,
            "token_ids": tokens[held * BLOCK : len(hashes) * BLOCK],
            "block_size": BLOCK,
            "extra_keys": [extra or None for extra in extras[held:]],
        }
        self.worker.engine.publisher.publish([stored] if hashes[held:] else [])
        cached = min(held, (len(tokens) - 1) // BLOCK) * BLOCK
        return web.json_response({"usage": {"prompt_tokens": len(tokens)}, "cached": cached})


@pytest.fixture
def start_fleet(start_router, start_worker):
    async def start(count=1, **settings):
        engines = [Vision(await start_worker(block_size=BLOCK)) for _ in range(count)]
        return await start_router(*(engine.worker for engine in engines), **settings), engines

    return start


def image(api, url):
    if api == "messages" and url.startswith("data:"):
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        return {"type": "image", "source": source}
    return {
        "chat": {"type": "image_url", "image_url": {"url": url}},
        "messages": {"type": "image", "source": {"type": "url", "url": url}},
        "responses": {"type": "input_image", "image_url": url},
    }[api]


def inline(name):
    return f"data:image/png;base64,{name}"


def remote(name):
    return f"http://images.invalid/{name}.png"


def user(api, *pieces):
    kind = "input_text" if api == "responses" else "text"
    parts = [image(api, p) if ":" in p else {"type": kind, "text": p} for p in pieces]
    return {"role": "user", "content": parts}


def reply_and(api, *pieces):
    return [{"role": "assistant", "content": words(9, "a")}, user(api, *pieces)]


def body_of(api, messages):
    return {"model": "demo", "input" if api == "responses" else "messages": messages}


async def send(router, engines, api, messages, **options):
    reply = await router.post(PATHS[api], body_of(api, messages), **options)
    (engine,) = [engine for engine in engines if engine.worker.id == reply.worker]
    await router.until_applied(reply.worker, engine.worker.engine.publisher.last_seq)
    return reply


def rendered(engines):
    return sum((engine.rendered for engine in engines), Counter())


@pytest.mark.parametrize("url_of", [inline, remote])
@pytest.mark.parametrize("api", PATHS)
async def test_ten_turns_are_exact_and_render_each_image_once(start_fleet, api, url_of):
    router, engines = await start_fleet(2)
    messages, replies = [user(api, url_of("A"), "and", url_of("B"), words(9))], []
    for turn in range(10):
        replies.append(await send(router, engines, api, messages))
        messages += reply_and(api, f"turn {turn}", *[url_of(turn)] * (turn % 3 == 1))
    assert [reply.overlap for reply in replies] == [reply.json["cached"] for reply in replies]
    assert replies[-1].overlap > 1500
    assert len({reply.worker for reply in replies}) == 1
    assert rendered(engines) == dict.fromkeys(map(url_of, ["A", "B", 1, 4, 7]), 1) | TRIAL
    assert await router.metric("media_total", outcome="rendered") == 5


async def test_screenshots_in_tool_results_are_rendered_once(start_fleet):
    router, engines = await start_fleet()
    messages = [user("messages", words(9))]
    for turn in range(4):
        shot = [{"type": "text", "text": "done"}, image("messages", inline(turn))]
        result = {"type": "tool_result", "tool_use_id": "t", "content": shot}
        messages += [{"role": "assistant", "content": "go"}, {"role": "user", "content": [result]}]
        reply = await send(router, engines, "messages", messages)
        assert reply.overlap == reply.json["cached"] >= 200 * turn
    assert rendered(engines) == dict.fromkeys(map(inline, range(4)), 1) | TRIAL


@pytest.mark.parametrize("api", PATHS)
async def test_a_known_image_in_a_new_place_is_not_rendered_again(start_fleet, api):
    router, engines = await start_fleet()
    await send(router, engines, api, [user(api, "what is", inline("A"))])
    await send(router, engines, api, [user(api, "who is", inline("A"))])
    assert rendered(engines) == {inline("A"): 1}
    messages = [user(api, inline("A"), inline("B"), "compare")]
    first = await send(router, engines, api, messages)
    found = await router.ok("POST", "/v1/overlap", body_of(api, messages) | {"api": api})
    length = first.json["usage"]["prompt_tokens"]
    assert (found["prompt_tokens"], found.get("exact", True)) == (length, True)
    assert found["workers"][first.worker]["tokens"] == (length - 1) // BLOCK * BLOCK
    assert rendered(engines)[inline("A")] == rendered(engines)[inline("B")] == 1


async def assert_exact(router, engine, messages):
    length = (await send(router, [engine], "chat", messages)).json["usage"]["prompt_tokens"]
    found = await router.ok("POST", "/v1/overlap", body_of("chat", messages))
    assert (found["prompt_tokens"], found.get("exact", True)) == (length, True)
    assert found["workers"][engine.worker.id]["tokens"] == (length - 1) // BLOCK * BLOCK


@pytest.mark.parametrize("numbers", [None, "before", "inside"])
@pytest.mark.parametrize("images_first", [False, True])
async def test_chats_that_repeat_and_drop_images_stay_exact(start_fleet, images_first, numbers):
    router, (engine,) = await start_fleet()
    engine.puts_images_first, engine.numbers, rng = images_first, numbers, random.Random(0)

    def turn():
        pieces = [*map(inline, rng.choices("ABC", k=rng.randint(0, 2))), f"ask {rng.random()}"]
        return reply_and("chat", *(pieces if rng.random() < 0.3 else reversed(pieces)))

    chats = [turn() + turn() + turn() for _ in range(3)]
    for _ in range(60):
        messages = rng.choice(chats)
        messages[:] = messages[2 * (rng.random() < 0.3) :] + turn()
        await assert_exact(router, engine, messages)
    assert numbers or [engine.rendered[inline(name)] for name in "ABC"] == [1, 1, 1]


@pytest.mark.parametrize("refuses_trial", [False, True])
@pytest.mark.parametrize("numbers", ["before", "inside"])
async def test_numbered_images_are_exact_and_rendered_once(start_fleet, numbers, refuses_trial):
    router, (engine,) = await start_fleet()
    engine.numbers, messages = numbers, []

    async def render(request):
        is_refused = refuses_trial and b"word word" in await request.read()
        return await (answer(status=400) if is_refused else engine.render)(request)

    engine.worker.routes[f"{PATHS['chat']}/render"] = render
    for name in "ABCD":
        messages += reply_and("chat", inline(name), words(9))
        await assert_exact(router, engine, messages)
    assert [engine.rendered[inline(name)] for name in "ABCD"] == [1, 1, 1, 1]


async def test_numbered_sounds_are_exact(start_fleet):
    router, (engine,) = await start_fleet()
    engine.numbers, messages = "before", []
    for name in "ABC":
        sound = {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{name}"}}
        messages += [{"role": "user", "content": [sound]}, *reply_and("chat", words(9))]
        await assert_exact(router, engine, messages)


async def test_a_named_prefixs_url_is_identified_at_once(start_fleet):
    router, engines = await start_fleet()
    prefix = {"model": "demo", "messages": [user("chat", remote("logo"), words(9))]}
    await router.ok("POST", "/v1/prefixes", prefix | {"id": "logo"})
    await eventually(lambda: rendered(engines) == {remote("logo"): 1})


async def test_a_url_is_fetched_only_once_it_has_been_served(start_fleet):
    router, engines = await start_fleet()
    messages = [user("chat", remote("A"), words(9))]
    for path in ("/v1/overlap", "/v1/route", "/v1/route"):
        assert (await router.ok("POST", path, body_of("chat", messages)))["exact"] is False
    await send(router, engines, "chat", messages)
    assert not rendered(engines)
    assert await router.metric("media_total", outcome="not_fetched") == 4
    again = await send(router, engines, "chat", [user("chat", remote("A"), "another question")])
    assert again.overlap == again.json["cached"] > 0


async def test_urls_signed_anew_are_never_fetched_and_keep_their_worker(start_fleet):
    router, engines = await start_fleet(3)
    homes = []
    for turn in range(5):
        url = f"{remote('A')}?X-Amz-Date={turn}&X-Amz-Signature={turn}"
        messages = [user("chat", url, words(9)), *reply_and("chat", "more") * turn]
        homes.append((await send(router, engines, "chat", messages)).worker)
    assert (len(set(homes)), rendered(engines)) == (1, {})


async def test_a_url_that_leads_to_another_image_is_identified_again(start_fleet):
    router, engines = await start_fleet()
    messages = [user("chat", remote("camera"), words(9))]
    for turn in range(5):
        engines[0].contents[remote("camera")] = "night" if turn >= 2 else "day"
        reply = await send(router, engines, "chat", messages)
        messages += reply_and("chat", "more")
    assert reply.overlap == reply.json["cached"] > 200
    assert rendered(engines) == {remote("camera"): 2}


@pytest.mark.parametrize("can_render", [True, False])
@pytest.mark.parametrize("url_of", [inline, remote])
async def test_an_image_returns_to_the_worker_that_encoded_it(start_fleet, url_of, can_render):
    router, engines = await start_fleet(3)
    for engine in () if can_render else engines:
        engine.worker.routes[f"{PATHS['chat']}/render"] = answer(status=403)
    homes = {}
    for asking, names in (("what", "ABCDEF"), ("why", "CAFDBE")):
        for name in names:
            messages = [user("chat", f"{name} {asking} {words(5)}", url_of(name))]
            reply = await send(router, engines, "chat", messages)
            assert homes.setdefault(name, reply.worker) == reply.worker
    assert len(set(homes.values())) > 1


async def test_tenants_share_nothing_that_is_known_of_an_image(start_fleet):
    tenants = [{"name": name, "keys": [name * 16], "isolated": False} for name in "ab"]
    router, engines = await start_fleet(tenants=tenants, admin_key="x" * 16)
    for name in "aab":
        messages = [user("chat", name, inline("A")), *reply_and("chat", remote("B"))]
        await send(router, engines, "chat", messages, key=name * 16)
    assert rendered(engines) == {inline("A"): 2, remote("B"): 1} | TRIAL


@pytest.mark.parametrize(("names", "trial"), [("A", {}), ("AB", TRIAL)])
async def test_a_burst_and_a_slow_render_cost_one_render(start_fleet, names, trial):
    router, (engine,) = await start_fleet(tokenize_seconds=0.5)
    engine.gate.clear()
    question = body_of("chat", [user("chat", *map(inline, names), words(9))])
    early = await asyncio.gather(*(router.ok("POST", "/v1/overlap", question) for _ in range(5)))
    assert {found["exact"] for found in early} == {False}
    engine.gate.set()

    async def is_exact():
        return (await router.ok("POST", "/v1/overlap", question)).get("exact", True)

    await eventually(is_exact)
    assert engine.rendered == dict.fromkeys(map(inline, names), 1) | trial


async def test_an_image_that_vllm_does_not_implement_leaves_other_images_exact(start_fleet):
    router, (engine,) = await start_fleet()

    async def render(request):
        is_odd = b"utf8" in await request.read()
        return await (answer(status=501) if is_odd else engine.render)(request)

    engine.worker.routes[f"{PATHS['chat']}/render"] = render
    for url, is_exact in (("data:image/svg+xml;utf8,<svg/>", False), (inline("A"), True)):
        found = await router.ok("POST", "/v1/overlap", body_of("chat", [user("chat", url)]))
        assert found.get("exact", True) is is_exact


async def test_a_new_release_of_the_engine_identifies_images_anew(start_fleet, start_worker):
    router, (old,) = await start_fleet()
    messages = [user("chat", inline("logo"), words(9))]
    await send(router, [old], "chat", messages)
    new = Vision(
        await start_worker(block_size=BLOCK, routes={"/version": answer({"version": "9"})})
    )
    new.id_of = lambda digest: digest[::-1]
    await router.ok("POST", "/v1/workers", {"url": new.worker.url})
    await router.until_state(new.worker.id, "ready")
    await router.ok("DELETE", f"/v1/workers/{old.worker.id}")
    await send(router, [new], "chat", messages)
    found = await router.ok("POST", "/v1/overlap", body_of("chat", messages))
    assert found["workers"][new.worker.id]["tokens"] > 200


async def test_with_no_cache_a_chat_is_still_exact(start_fleet):
    router, engines = await start_fleet(token_cache_bytes=0)
    messages = [user("chat", inline("A"), words(9))]
    await send(router, engines, "chat", messages)
    reply = await send(router, engines, "chat", messages + reply_and("chat", inline("B")))
    assert reply.overlap == reply.json["cached"] > 200


@pytest.mark.parametrize("api", PATHS)
async def test_malformed_media_are_left_to_the_engine(start_fleet, api):
    router, (engine,) = await start_fleet()
    engine.worker.routes |= {path: answer(status=400) for path in engine.worker.routes}
    odd = [{}, {"type": []}, {"type": "image", "source": 3}, {"image_url": {"url": []}}, 7, None]
    for part in odd:
        messages = [{"role": "user", "content": [image(api, inline("A")), part]}, 5]
        for listed in (messages, messages[:1]):
            reply = await router.post(PATHS[api], body_of(api, listed))
            assert (reply.status, reply.worker) == (400, engine.worker.id)


def test_the_cache_is_bounded_in_bytes():
    cache = MediaCache(100_000)
    for key in range(100):
        cache.put(key, "image", 9000)
        cache.get(0)
    cache.put("huge", "image", 200_000)
    assert 90_000 < cache.size_bytes <= 100_000
    assert [cache.get(key) for key in (0, 1, 99, "huge")] == ["image", None, "image", None]


def test_a_splice_turns_words_into_the_real_tokens():
    rng = random.Random(0)
    for _ in range(500):
        plain, real = ([rng.choice([1, 256]) for _ in range(rng.randint(1, 9))] for _ in "ab")
        offset = rng.randrange(len(real))
        whole = WorkerTokens(pack_tokens(real), [Media("a", offset, len(real) - offset)])
        splice = splice_between(pack_tokens(plain), whole)
        at = splice.find_in(pack_tokens(plain), 0)
        assert spliced(pack_tokens(plain), [(at, splice)]) == whole
