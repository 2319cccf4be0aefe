"""SGLang's profile, and the calls that ask one of its servers about itself."""

from typing import Annotated

from msgspec import Meta, Struct

from router.engines.addresses import event_source
from router.engines.build import EngineBuild, if_offered
from router.engines.client import WorkerClient
from router.engines.profile import BOOTSTRAP_PORT, EngineProfile, Facts, Role
from router.engines.rendering.rules import RenderingRules
from router.engines.sglang import chat, generate, messages, responses

_ROLES: dict[str | None, Role] = {"prefill": "prefill", "decode": "decode"}
_SALTS_STORAGE_SINCE = "1.0.1"
_Slots = Annotated[int, Meta(ge=0)]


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
    max_device_loras: _Slots | None = None
    max_loras_per_batch: _Slots | None = None  # Earlier releases have this name for it.


class _SglangFlags(Struct):
    version: str | None = None
    enable_flexkv: bool | None = None
    radix_cache_backend: str | None = None
    enable_lmcache: bool | None = None
    hicache_storage_backend: str | None = None


async def _probe(client: WorkerClient, host: str, facts: Facts) -> bool:
    info = await client.json("/server_info", _SglangInfo)
    facts.tokenizer = info.tokenizer_path or info.model_path or facts.tokenizer
    facts.capacity_tokens = info.max_total_num_tokens
    facts.adapter_slots = info.max_device_loras or info.max_loras_per_batch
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
            event_source(
                rank,
                host,
                f"{base}:{events.endpoint_port_base + rank}",
                f"{base}:{replay + rank}" if replay else None,
            )
            for rank in range(events.dp_size)
        ]
    return bool(events or info.model_path)


async def _read_build(client: WorkerClient, seconds: float) -> EngineBuild:
    asking = client.json("/server_info", _SglangFlags, seconds=seconds)
    info = await if_offered(asking, _SglangFlags())
    build = EngineBuild(info.version)
    if info.enable_flexkv or info.radix_cache_backend == "flexkv":
        return EngineBuild(info.version, "FlexKV")
    has_storage = info.enable_lmcache or info.hicache_storage_backend
    if has_storage and not build.is_at_least(_SALTS_STORAGE_SINCE):
        return EngineBuild(info.version, "this release's storage tier")
    return build


SGLANG = EngineProfile(
    "sglang",
    rendering=RenderingRules(
        {"messages": messages.as_chat, "responses": responses.as_chat},
        chat.SglangRenderer,
        chat.for_tokenize,
        may_drop_inline_system=True,
    ),
    probe=_probe,
    read_build=_read_build,
    owned_by=("sglang",),
    gauges={
        "sglang:num_running_reqs": "running",
        "sglang:num_queue_reqs": "waiting",
        "sglang:max_total_num_tokens": "capacity",
        "sglang:cached_tokens_total": "hits",
        "sglang:prompt_tokens_total": "queries",
        "sglang:realtime_tokens_total": "progress",
        "sglang:lora_pool_slots_total": "adapter_slots",
    },
    events_fix=(
        "Start SGLang with --kv-events-config "
        """'{"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}', """
        "and let the router reach those ports. "
        "Before SGLang 0.5.16, also set the worker's `events` and `replay`."
    ),
    cached_tokens_fix="Start SGLang with --enable-cache-report.",
    token_route=generate.ROUTE,
    prefixes_adapters=True,
    adapter_fields={
        **dict.fromkeys(["/v1/responses", "/v1/rerank", "/v1/classify"], ()),
        **dict.fromkeys(["/v1/messages", "/v1/score", "/v2/embed"], ("model",)),
        "/classify": ("lora_path",),
        "/v1/audio/transcriptions": (),
    },
    adapter_slots=8,
    base_takes_slot=True,
    caching_fix="Start SGLang without --disable-radix-cache.",
    clear_drops_every_tier=True,
    low_priority_first=False,
    decodes_alone=False,
    split_apis=("chat", "completions", "responses", "messages", generate.ROUTE.name),
    health_generates=True,
    ready_route="/ready",
    salted_since={
        **dict.fromkeys(["chat", "completions", "responses"], "0.5.19"),
        **dict.fromkeys(["messages", generate.ROUTE.name], "1.0.1"),
    },
    salted_events_since="0.5.19",
)
