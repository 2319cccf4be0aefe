"""A simulated vLLM's HTTP side, on loopback."""

import asyncio
import random
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass

import msgspec
import zmq.asyncio
from aiohttp import web

from api.commands.demo.engine import DemoEngine, Publisher, tokens_of
from api.commands.serve import listen
from router.engines.text import Json

MODEL = "demo"
WORDS = (  # noqa: SIM905
    "ferry harbour tide anchor compass lantern cargo ticket quay captain island morning weather "
    "bridge signal rope engine cabin deck chart north south slow swift heavy bright calm rough"
).split()
_REPLY_WORDS = 24
_WORDS_PER_STEP = 4


@dataclass(frozen=True, slots=True)
class Build:
    capacity_blocks: int = 1200
    block_size: int = 16
    token_seconds: float = 0.0
    step_seconds: float = 0.0
    cpu_blocks: int = 0


class _KvSource(msgspec.Struct):
    remote_port: int = 0


class _KvTransfer(msgspec.Struct):
    remote_kv_source: _KvSource | None = None


class _Options(msgspec.Struct):
    kv_transfer_params: _KvTransfer | None = None
    max_tokens: int | None = None
    cache_salt: str | None = None
    stream_options: Json | None = None


class SimulatedWorker:
    def __init__(
        self,
        context: zmq.asyncio.Context,
        build: Build,
        peers: "dict[int, SimulatedWorker] | None" = None,
    ) -> None:
        """It pulls from the running workers in `peers`, whose HTTP ports serve as peer ports."""
        self._build, self.url, self.port, self.model = build, "", 0, MODEL
        self._peers = {} if peers is None else peers
        self.engine = DemoEngine(
            Publisher(context), build.capacity_blocks, build.block_size, build.cpu_blocks
        )
        self._prefill_turn = asyncio.Lock()
        self.app = web.Application(client_max_size=64 << 20)
        self.app.add_routes(
            [
                web.get("/health", self._health),
                web.get("/version", self._version),
                web.get("/metrics", self._metrics),
                web.get("/v1/models", self._models),
                web.get("/kv_event_sources", self._event_sources),
                web.post("/tokenize", self._tokenize),
                web.post("/v1/chat/completions", self.generate),
                web.post("/v1/completions", self.generate),
                web.route("*", "/{other:.*}", _not_simulated),
            ]
        )

    @asynccontextmanager
    async def running(self, port: int = 0) -> AsyncIterator[None]:
        runner = web.AppRunner(
            self.app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        replays = asyncio.create_task(self.engine.publisher.answer_replays())
        try:
            await runner.setup()
            listener = listen("127.0.0.1", port)
            await web.SockSite(runner, listener, backlog=4096).start()
            self.port = listener.getsockname()[1]
            self.url = f"http://127.0.0.1:{self.port}"
            self._peers[self.port] = self
            yield
        finally:
            self._peers.pop(self.port, None)
            replays.cancel()
            await runner.cleanup()
            self.engine.publisher.close()

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _version(self, request: web.Request) -> web.Response:
        return web.json_response({"version": "0.32.0"})

    async def _models(self, request: web.Request) -> web.Response:
        card = {"id": self.model, "object": "model", "owned_by": "vllm"}
        return web.json_response({"object": "list", "data": [card]})

    async def _event_sources(self, request: web.Request) -> web.Response:
        publisher = self.engine.publisher
        source = {"endpoint": publisher.endpoint, "replay_endpoint": publisher.replay_endpoint}
        return web.json_response({"0": source})

    async def _metrics(self, request: web.Request) -> web.Response:
        engine, build = self.engine, self._build
        config = f'block_size="{build.block_size}",num_gpu_blocks="{build.capacity_blocks}"'
        return web.Response(
            text=f"vllm:cache_config_info{{{config}}} 1\n"
            f"vllm:num_requests_running {engine.running}\n"
            f"vllm:prefix_cache_queries_total {engine.queried_tokens}\n"
            f"vllm:prefix_cache_hits_total {engine.hit_tokens}\n"
        )

    async def _tokenize(self, request: web.Request) -> web.Response:
        _, tokens = await _read(request)
        return web.json_response(body=msgspec.json.encode({"tokens": tokens}))

    async def generate(self, request: web.Request) -> web.StreamResponse:
        body, tokens = await _read(request)
        is_chat, count = (
            "messages" in body,
            min(body.get("max_tokens") or _REPLY_WORDS, _REPLY_WORDS),
        )
        words = random.Random(sum(tokens)).choices(WORDS, k=count)
        async with self._prefilled(tokens, body) as cached:
            usage = {
                "prompt_tokens": len(tokens),
                "completion_tokens": count,
                "total_tokens": len(tokens) + count,
                "prompt_tokens_details": {"cached_tokens": cached},
            }
            if body.get("stream"):
                wants_usage = (body.get("stream_options") or {}).get("include_usage")
                return await self._stream(request, words, is_chat, usage if wants_usage else None)
            await asyncio.sleep(self._build.step_seconds * count / _WORDS_PER_STEP)
        choice = _choice("message" if is_chat else "text", " ".join(words), "length")
        reply = self._envelope("chat.completion" if is_chat else "text_completion")
        return web.json_response(reply | {"choices": [choice], "usage": usage})

    @asynccontextmanager
    async def _prefilled(self, tokens: list[int], body: Json) -> AsyncIterator[int]:
        """As in a real engine, a request that still queues has no hold on its cached blocks."""
        named = (body.get("kv_transfer_params") or {}).get("remote_kv_source") or {}
        peer = self._peers.get(named.get("remote_port", 0))
        serving = self.engine.serving(tokens, body.get("cache_salt"), peer.engine if peer else None)
        with ExitStack() as stack:
            async with self._prefill_turn:
                cached = stack.enter_context(serving)
                await asyncio.sleep(self._build.token_seconds * (len(tokens) - cached))
            yield cached

    async def _stream(
        self, request: web.Request, words: list[str], is_chat: bool, usage: Json | None
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        envelope = self._envelope("chat.completion.chunk" if is_chat else "text_completion")
        for start in range(0, len(words), _WORDS_PER_STEP):
            end = start + _WORDS_PER_STEP
            text = " " * bool(start) + " ".join(words[start:end])
            choice = _choice(
                "delta" if is_chat else "text", text, "length" if end >= len(words) else None
            )
            await response.write(_event(envelope | {"choices": [choice]}))
            await asyncio.sleep(self._build.step_seconds)
        last = _event(envelope | {"choices": [], "usage": usage}) if usage else b""
        await response.write_eof(last + b"data: [DONE]\n\n")
        return response

    def _envelope(self, kind: str) -> Json:
        id = f"cmpl-{secrets.token_hex(8)}"
        return {"id": id, "object": kind, "created": int(time.time()), "model": self.model}


async def _read(request: web.Request) -> tuple[Json, list[int]]:
    try:
        body = await request.json()
        msgspec.convert(body, _Options)
        return body, tokens_of(body)
    except ValueError as error:
        message = str(error)
    except (KeyError, TypeError, AttributeError):
        message = "Send `messages` or `prompt`."
    raise web.HTTPBadRequest(text=_error(message), content_type="application/json")


async def _not_simulated(request: web.Request) -> web.Response:
    message = "The demo's workers serve only /v1/chat/completions and /v1/completions."
    return web.json_response(text=_error(message, "NotFoundError"), status=404)


def _error(message: str, type: str = "BadRequestError") -> str:
    return msgspec.json.encode({"error": {"message": message, "type": type}}).decode()


def _choice(field: str, text: str, finish_reason: str | None) -> Json:
    content = text if field == "text" else {"role": "assistant", "content": text}
    return {"index": 0, field: content, "finish_reason": finish_reason}


def _event(data: Json) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"
