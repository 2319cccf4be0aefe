"""vLLM's profile, and the calls that ask one of its servers about itself."""

import re
from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from router.engines.addresses import event_source
from router.engines.build import EngineBuild, if_offered
from router.engines.client import CallFailed, WorkerClient
from router.engines.profile import EngineProfile, Facts
from router.engines.rendering.rules import RenderingRules
from router.engines.vllm import chat, generate, messages, responses

_UNSALTED_CONNECTOR = re.compile(
    rb'"(HF3FSKVConnector|LMCacheConnectorV1|FlexKVConnectorV1|ExampleConnector'
    rb"|SharedStorageConnector)"
)
_CONNECTORS_BY_SERIES = {b"vllm:hf3fs_": "HF3FSKVConnector", b"lmcache:": "LMCacheConnectorV1"}


class _VllmSource(Struct):
    enable_kv_cache_events: bool = True
    endpoint: str | None = None
    replay_endpoint: str | None = None


class _Version(Struct):
    version: str | None = None


class _VllmConfig(Struct):
    kv_transfer_config: msgspec.Raw = msgspec.Raw()


class _VllmInfo(Struct):
    vllm_config: _VllmConfig | str = ""


async def _probe(client: WorkerClient, host: str, facts: Facts) -> bool:
    if facts.engine:  # Any server may have a /version.
        with suppress(CallFailed):
            facts.build = EngineBuild((await client.json("/version", _Version)).version)
    ranks = await client.json("/kv_event_sources", dict[Annotated[int, Meta(ge=0)], _VllmSource])
    facts.sources = [
        event_source(rank, host, source.endpoint, source.replay_endpoint)
        for rank, source in sorted(ranks.items())
        if source.enable_kv_cache_events and source.endpoint
    ]
    return bool(ranks)


async def _read_build(client: WorkerClient, seconds: float) -> EngineBuild:
    """vLLM shows its flags only in development mode, but some connectors have metrics."""
    about = await if_offered(client.json("/version", _Version, seconds=seconds), _Version())
    page = await if_offered(client.call("/metrics", seconds=seconds), b"")
    try:
        info = await client.json("/server_info?config_format=json", _VllmInfo, seconds=seconds)
    except CallFailed:  # Even where it is offered, it fails on a machine without pip.
        info = _VllmInfo()
    tiers = [name for series, name in _CONNECTORS_BY_SERIES.items() if _has(page, series)]
    if isinstance(config := info.vllm_config, _VllmConfig):
        # A MultiConnector lists its parts further in.
        tiers += map(bytes.decode, _UNSALTED_CONNECTOR.findall(bytes(config.kv_transfer_config)))
    return EngineBuild(about.version, next(iter(tiers), None))


def _has(page: bytes, series: bytes) -> bool:
    """A series with labels has only its `# TYPE` line until it is first used."""
    return page.startswith(series) or b"\n" + series in page or b"# TYPE " + series in page


VLLM = EngineProfile(
    "vllm",
    rendering=RenderingRules(
        {"messages": messages.as_chat, "responses": responses.as_chat},
        chat.VllmRenderer,
        chat.for_tokenize,
        has_render_routes=True,
        is_known={"messages": messages.is_known, "responses": responses.is_known},
        chats_take_special_tokens=True,
    ),
    probe=_probe,
    read_build=_read_build,
    owned_by=("vllm", "vllm-frontend-rs"),
    gauges={
        "vllm:num_requests_running": "running",
        "vllm:num_requests_waiting": "waiting",
        "vllm:prefix_cache_hits_total": "hits",
        "vllm:external_prefix_cache_hits_total": "hits",
        "vllm:prefix_cache_queries_total": "queries",
        "vllm:generation_tokens_total": "progress",
        "vllm:kv_cache_usage_perc": "progress",  # Only this moves during a long prefill.
        "vllm:request_prefill_time_seconds_count": "requests",
        "vllm:request_prefill_time_seconds_sum": "prefill_seconds",
        "vllm:request_prefill_kv_computed_tokens_sum": "prefill_tokens",
        "vllm:request_decode_time_seconds_sum": "decode_seconds",
        "vllm:request_generation_tokens_sum": "output_tokens",
        "vllm:lora_requests_info": "adapters",
        "vllm:spec_decode_num_drafts_total": "drafts",
        "vllm:cache_config_info": "config",
        "vllm:engine_sleep_state": "sleep",
    },
    events_fix=(
        "Start vLLM with --enable-prefix-caching --kv-events-config "
        """'{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","""
        """"replay_endpoint":"tcp://*:5657"}', and let the router reach those ports. """
        "Before vLLM 0.32, also set the worker's `events` and `replay`."
    ),
    cached_tokens_fix="Start vLLM with --enable-prompt-tokens-details.",
    token_route=generate.ROUTE,
    announces_only_in_a_step=True,
    speculation_loses_block_before="0.35",
    tells_start_time=True,
    no_priority_is_zero=True,
    may_think_when_told_not_to=True,
    adapter_slots=1,
    paused_route="/is_paused",
    pull_apis=("chat", "completions", "responses", "messages", generate.ROUTE.name),
    ignores_rank_on=("responses", "embeddings"),
    salted_since={
        **dict.fromkeys(["chat", "completions", "responses"], "0.11"),
        "messages": "0.28",
        **dict.fromkeys(["chat_batch", "embeddings", "pooling", generate.ROUTE.name], "0.32"),
    },
    salted_events_since="0.19",
)
