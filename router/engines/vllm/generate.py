"""vLLM's /inference/v1/generate."""

import msgspec

from indexer import Media
from router.engines.rendering.common import given
from router.engines.text import Json
from router.engines.token_route import Rollout, TokenRoute, object_or_first
from router.engines.tokenize_routes import MediaFeatures

_BYPASS_CACHE = ("prompt_logprob_token_ids", "skip_reading_prefix_cache")


def _read(body: Json) -> Rollout:
    sampling = object_or_first(body.get("sampling_params"))
    completion = given(body, "model", "cache_salt", "priority", "stream", "kv_transfer_params")
    completion |= given(sampling, "n", "max_tokens", "prompt_logprobs")
    completion |= {"prompt": body.get("token_ids"), "vllm_xargs": sampling.get("extra_args")}
    if any(map(sampling.get, _BYPASS_CACHE)):
        completion["prompt_logprobs"] = 0
    media = _media_in(body.get("features") or {})
    return Rollout(completion, media or (), media is not None and not body.get("content_parts"))


def _media_in(features: object) -> list[Media] | None:
    """None if they are malformed, which the engine will say."""
    try:
        return msgspec.convert(features, MediaFeatures).media
    except (msgspec.ValidationError, UnicodeError):
        return None


ROUTE = TokenRoute(
    "vllm_generate",
    "/inference/v1/generate",
    "token_ids",
    _read,
    "max_tokens",
    id_field="request_id",
)
