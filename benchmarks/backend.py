"""An engine that answers at once, so that a proxy is all that is measured.

It renders chats with the model's real tokenizer, for routers that ask their workers for tokens.
"""

import argparse
import asyncio
import functools
import time

import msgspec
import uvloop
from aiohttp import web

from indexer.kernel.packed import tokens_in
from router.engines.text import PromptText
from router.prompts.local import LocalTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNKS = 100
_CHUNK_SECONDS = 0.02  # Tokens come apart, so that a proxy cannot relay several in one read.
_ENVELOPE = {"id": "chatcmpl-0", "created": 0, "model": MODEL}
_CHOICE = {"index": 0, "message": {"role": "assistant", "content": "Yes."}, "finish_reason": "stop"}
_REPLY = _ENVELOPE | {
    "object": "chat.completion",
    "choices": [_CHOICE],
    "usage": {"completion_tokens": 2},
}
_DELTA = {"index": 0, "delta": {"content": "%d"}, "logprobs": None, "finish_reason": None}
_CHUNK = b"data: %s\n\n" % msgspec.json.encode(
    _ENVELOPE | {"object": "chat.completion.chunk", "choices": [_DELTA]}
)


def fixed(reply):
    body = msgspec.json.encode(reply)

    async def handler(request):
        await request.read()
        return web.json_response(body=body)

    return handler


def application():
    tokenizer, whole_reply = LocalTokenizer(MODEL), fixed(_REPLY)

    @functools.lru_cache(16)
    def rendered(body):
        tokens = list(tokens_in(tokenizer.encode(PromptText(msgspec.json.decode(body), 0))))
        return msgspec.json.encode({"token_ids": tokens})

    async def render(request):
        return web.json_response(body=rendered(await request.read()))

    async def chat(request):
        if b'"stream":true' not in await request.read():
            return await whole_reply(request)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(CHUNKS):
            await response.write(_CHUNK % time.monotonic_ns())
            await asyncio.sleep(_CHUNK_SECONDS)
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    app = web.Application(client_max_size=8 << 20)
    app.router.add_get("/health", fixed({}))
    app.router.add_get(
        "/v1/models", fixed({"object": "list", "data": [{"id": MODEL, "owned_by": "vllm"}]})
    )
    app.router.add_get("/server_info", fixed({"served_model_name": MODEL}))
    app.router.add_post("/v1/chat/completions", chat)
    app.router.add_post("/v1/chat/completions/render", render)
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    port = parser.parse_args().port
    web.run_app(
        application(), host="127.0.0.1", port=port, access_log=None, loop=uvloop.new_event_loop()
    )
