"""Seeded chat traffic: a few system prompts, and many conversations that grow turn by turn."""

import asyncio
import itertools
import random
from contextlib import suppress

import aiohttp
import msgspec

from api.commands.demo.worker import MODEL, WORDS
from router.engines.text import Json

_CLIENTS = 6
_CONVERSATIONS_PER_CLIENT = 7
_SYSTEM_PROMPT_WORDS = (240, 400, 560)
_QUESTION_WORDS = (80, 240)
_TURNS = (5, 10)
_RETRY_SECONDS = 1.0


def _words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


async def send_traffic(url: str, requests: int | None, pause_seconds: float) -> None:
    """The same requests each time, whichever workers answer them."""
    shares = [
        None if requests is None else len(range(client, requests, _CLIENTS))
        for client in range(_CLIENTS)
    ]
    async with (
        aiohttp.ClientSession(url) as http,
        asyncio.TaskGroup() as all,
    ):
        for client, share in enumerate(shares):
            all.create_task(_chat(http, random.Random(client), share, pause_seconds))


async def _chat(
    http: aiohttp.ClientSession, rng: random.Random, requests: int | None, pause_seconds: float
) -> None:
    # A short run keeps fewer conversations open, or none would reach a second turn.
    count = min(_CONVERSATIONS_PER_CLIENT, 1 + (requests or 1000) // 8)
    conversations: list[list[Json]] = [[] for _ in range(count)]
    for _ in itertools.islice(itertools.count(), requests):
        messages = rng.choice(conversations)
        if not messages or len(messages) > 2 * rng.randint(*_TURNS):
            length = rng.choice(_SYSTEM_PROMPT_WORDS)
            messages[:] = [{"role": "system", "content": _words(random.Random(length), length)}]
        messages.append({"role": "user", "content": _words(rng, rng.randint(*_QUESTION_WORDS))})
        messages.append({"role": "assistant", "content": await _ask(http, messages)})
        await asyncio.sleep(pause_seconds * rng.random())


async def _ask(http: aiohttp.ClientSession, messages: list[Json]) -> str:
    body = {
        "model": MODEL,
        "messages": messages,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    events = await post_until_served(http, "/v1/chat/completions", body)
    choices = (choice for event in events for choice in msgspec.json.decode(event)["choices"])
    return "".join(choice["delta"]["content"] for choice in choices)


async def post_until_served(http: aiohttp.ClientSession, path: str, body: Json) -> list[bytes]:
    """A stream's events. Whoever tries the demo may drain or remove every worker, for a while."""
    while True:
        with suppress(aiohttp.ClientError):
            async with http.post(path, json=body, raise_for_status=True) as response:
                lines = [line async for line in response.content]
            if b"data: [DONE]\n" in lines:
                return [line[5:] for line in lines if line.startswith(b"data: {")]
        await asyncio.sleep(_RETRY_SECONDS)
