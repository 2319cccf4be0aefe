"""Gives a test's worker an engine's own token route, in that engine's reply format."""

import json

from aiohttp import web

from tests.support.engines import SSE, answer

VLLM_GENERATE, SGLANG_GENERATE = "/inference/v1/generate", "/generate"


def rollout(path, tokens, limit=3, **fields):
    if path == VLLM_GENERATE:
        body = {
            "model": "demo",
            "token_ids": list(tokens),
            "sampling_params": {"max_tokens": limit},
        }
    else:
        body = {"input_ids": list(tokens), "sampling_params": {"max_new_tokens": limit}}
    return body | fields


def cached_in(reply):
    counts = reply.json.get("meta_info") or reply.json["usage"]["prompt_tokens_details"]
    return counts["cached_tokens"]


def _vllm_reply(prompt, cached, output):
    usage = {"prompt_tokens": prompt, "completion_tokens": output}
    usage["prompt_tokens_details"] = {"cached_tokens": cached}
    return {"choices": [{"index": 0, "token_ids": [5] * output}], "usage": usage}


def _sglang_reply(prompt, cached, output):
    info = {"id": "r", "finish_reason": None, "prompt_tokens": prompt}
    info |= {"completion_tokens": output, "cached_tokens": cached}
    return {"text": "", "output_ids": [5] * output, "meta_info": info}


def serve_tokens(worker, path, *, honours_salt=True):
    field, reply_of = ("token_ids", _vllm_reply)
    if path == SGLANG_GENERATE:
        field, reply_of = "input_ids", _sglang_reply
        events = int(worker.engine.publisher.endpoint.rpartition(":")[2])
        worker.routes |= {
            "/v1/models": answer({"data": [{"id": worker.model, "owned_by": "sglang"}]}),
            "/server_info": answer({"kv_events": {"endpoint_port_base": events}}),
        }

    async def generate(request):
        body = await request.json()
        tokens = body[field][0] if isinstance(body[field][0], list) else body[field]
        output = next(iter(body["sampling_params"].values()))
        with worker.engine.serving(tokens, body.get("cache_salt") if honours_salt else None) as hit:
            if not body.get("stream"):
                return web.json_response(reply_of(len(tokens), hit, output))
            replies = (reply_of(len(tokens), hit, n + 1) for n in range(output))
            events = "".join(f"data: {json.dumps(reply)}\n\n" for reply in replies)
            return web.Response(text=events + "data: [DONE]\n\n", headers=SSE)

    worker.routes[path] = worker.trial_routes[path] = generate
    return worker
