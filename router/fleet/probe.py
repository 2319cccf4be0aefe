"""Asks an engine what it serves and where it publishes."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from indexer.ingest.follower import Source
from router.fleet.client import CallFailed, WorkerClient
from router.fleet.engines import ENGINES, SGLANG, UNIDENTIFIED, VLLM, EngineProfile
from router.fleet.spec import Role, WorkerSpec, with_host

_MAX_NAMES = 10_000
BOOTSTRAP_PORT = 8998
_ROLES: dict[str | None, Role] = {"prefill": "prefill", "decode": "decode"}


@dataclass(slots=True)
class Facts:
    engine: EngineProfile = UNIDENTIFIED
    names: list[str] = field(default_factory=list)
    """The base model's served names. The first is its own; the rest are aliases."""
    adapters: list[str] = field(default_factory=list)
    tokenizer: str | None = None
    sources: list[Source] = field(default_factory=list)
    block_size: int | None = None
    capacity_tokens: int | None = None
    role: Role = "both"
    bootstrap_port: int = BOOTSTRAP_PORT
    """Where an SGLang prefill worker awaits its decoders."""
    low_priority_first: bool = False
    """Whether SGLang was started to read `priority` as vLLM does."""
    max_model_len: int | None = None
    prefix_caching: bool = True
    reports_cached_tokens: bool = True
    """False for an SGLang whose Responses would say 0 whatever was cached."""
    parses_reasoning: bool = True
    """False for an SGLang with no reasoning parser, which drops thinking blocks from a prompt."""
    cards: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False)
    """What the engine's own model list says of each name."""


class _ModelCard(Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None


class _ModelList(Struct):
    data: Annotated[list[dict[str, Any]], Meta(max_length=_MAX_NAMES)]


class _VllmSource(Struct):
    enable_kv_cache_events: bool = True
    endpoint: str | None = None
    replay_endpoint: str | None = None


class _SglangEvents(Struct):
    endpoint_port_base: int
    endpoint_host: str = "*"
    publisher: str = "zmq"
    replay_endpoint_port_base: int | None = None
    block_size: Annotated[int, Meta(ge=1, le=2**20)] | None = None
    dp_size: Annotated[int, Meta(ge=1, le=4096)] = 1


class _SglangInfo(Struct):
    kv_events: _SglangEvents | None = None
    tokenizer_path: str | None = None
    model_path: str | None = None
    max_total_num_tokens: int | None = None
    schedule_low_priority_values_first: bool | None = None
    reasoning_parser: str | None = None
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: int | None = None
    disable_radix_cache: bool | None = None
    enable_cache_report: bool | None = None


async def probe(client: WorkerClient, spec: WorkerSpec) -> Facts:
    facts = Facts()
    try:
        facts = await list_models(client)
    except CallFailed as error:
        # Explicit settings stand in for a server that cannot list its models.
        if not (spec.model and error.status in (200, 404, 405)):
            raise
    if spec.engine:
        facts.engine = ENGINES[spec.engine]
    for engine, ask in ((VLLM, _ask_vllm), (SGLANG, _ask_sglang)):
        if facts.engine in (engine, UNIDENTIFIED):
            try:
                if await ask(client, spec.host, facts):
                    facts.engine = engine
            except CallFailed as error:
                if error.status is None or error.status == 401 or error.status > 501:
                    raise
    if not (facts.names or spec.model):
        raise CallFailed("/v1/models lists no model", 200)
    return facts


async def list_models(client: WorkerClient) -> Facts:
    """Only the facts that /v1/models gives."""
    facts = Facts()
    listed = (await client.json("/v1/models", _ModelList)).data
    try:
        cards = msgspec.convert(listed, list[_ModelCard])
    except msgspec.ValidationError:
        raise CallFailed("/v1/models did not answer as an LLM server does", 200) from None
    facts.cards = {card["id"]: card for card in listed}
    bases = [card for card in cards if not card.parent]
    facts.names = [card.id for card in bases]
    facts.adapters = [card.id for card in cards if card.parent]
    if bases:
        facts.tokenizer = bases[0].root or bases[0].id
        owners = (e for e in ENGINES.values() if e.owned_by and e.owned_by == bases[0].owned_by)
        facts.engine = next(owners, UNIDENTIFIED)
        length = facts.cards[bases[0].id].get("max_model_len")
        facts.max_model_len = length if type(length) is int and length > 0 else None
    return facts


async def _ask_vllm(client: WorkerClient, host: str, facts: Facts) -> bool:
    ranks = await client.json("/kv_event_sources", dict[Annotated[int, Meta(ge=0)], _VllmSource])
    facts.sources = [
        _source(rank, host, source.endpoint, source.replay_endpoint)
        for rank, source in sorted(ranks.items())
        if source.enable_kv_cache_events and source.endpoint
    ]
    return bool(ranks)


async def _ask_sglang(client: WorkerClient, host: str, facts: Facts) -> bool:
    info = await client.json("/server_info", _SglangInfo)
    facts.tokenizer = info.tokenizer_path or info.model_path or facts.tokenizer
    facts.capacity_tokens = info.max_total_num_tokens
    facts.low_priority_first = bool(info.schedule_low_priority_values_first)
    facts.prefix_caching = not info.disable_radix_cache
    facts.reports_cached_tokens = info.enable_cache_report is not False
    facts.parses_reasoning = bool(info.reasoning_parser)
    facts.role = _ROLES.get(info.disaggregation_mode, "both")
    facts.bootstrap_port = info.disaggregation_bootstrap_port or BOOTSTRAP_PORT
    events = info.kv_events
    if events and events.publisher == "zmq":
        facts.block_size = events.block_size
        base, replay = f"tcp://{events.endpoint_host or '*'}", events.replay_endpoint_port_base
        facts.sources = [
            _source(
                rank,
                host,
                f"{base}:{events.endpoint_port_base + rank}",
                f"{base}:{replay + rank}" if replay else None,
            )
            for rank in range(events.dp_size)
        ]
    return bool(events or info.model_path)


def _source(rank: int, host: str, events: str, replay: str | None) -> Source:
    return Source(
        with_host(events, host, also_loopback=True),
        with_host(replay, host, also_loopback=True) if replay else None,
        rank,
    )
