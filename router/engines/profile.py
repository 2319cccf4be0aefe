"""What the router must know about a kind of engine, and about one of its servers."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from indexer import Source
from router.engines.build import EngineBuild, unknown_build
from router.engines.client import WorkerClient
from router.engines.rendering.rules import RenderingRules
from router.engines.token_route import TokenRoute

BOOTSTRAP_PORT = 8998
Role = Literal["both", "prefill", "decode"]


@dataclass(slots=True)
class Facts:
    """What a probe found out about one worker."""

    engine: "EngineProfile | None" = None
    names: list[str] = field(default_factory=list)
    """The base model's served names. The first is its own; the rest are aliases."""
    adapters: list[str] = field(default_factory=list)
    adapter_slots: int | None = None
    tokenizer: str | None = None
    build: EngineBuild = field(default_factory=EngineBuild)
    """Only its release."""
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


@dataclass(frozen=True, slots=True, eq=False)
class EngineProfile:
    """One kind of engine. Other folders read these fields, and never ask which engine it is."""

    name: str
    rendering: RenderingRules
    probe: Callable[[WorkerClient, str, Facts], Awaitable[bool]] | None = None
    """Given the worker's host, fills in the facts. Returns whether the server is of this kind."""
    read_build: Callable[[WorkerClient, float], Awaitable[EngineBuild]] = unknown_build
    """Given the seconds that a call may take, asks for the release and the offload tier."""
    gauges: Mapping[str, str] = field(default_factory=dict)
    """By Prometheus series, the figure that it gives. `gauges.py` reads each figure."""
    token_route: TokenRoute | None = None
    announces_only_in_a_step: bool = False
    """Whether an idle engine keeps its events back, a cache reset's too, until its next request."""
    speculation_loses_block_before: str | None = None
    """The release before which a speculating engine may compute a hit's last block again."""
    tells_start_time: bool = False
    """Whether its metrics usually have the process's start time, which shows a restart."""
    owned_by: tuple[str, ...] = ()
    """What its model list gives as `owned_by`."""
    events_fix: str | None = None
    """How to turn events on; None for an engine that has none."""
    cached_tokens_fix: str = "Use a release that reports cached tokens in its usage."
    tokenizes: bool = True
    """Whether it answers vLLM's /tokenize."""
    may_think_when_told_not_to: bool = False
    """Whether disabled thinking becomes the effort `low` for a model that refuses `none`."""
    low_priority_first: bool = True
    """Whether a lower `priority` is served sooner, whatever its flags."""
    no_priority_is_zero: bool = False
    """Whether a request without a `priority` is ranked as one with 0."""
    clear_drops_every_tier: bool = False
    decodes_alone: bool = True
    """Whether a decode worker can serve a request that no prefill worker takes part in."""
    prefixes_adapters: bool = False
    """Whether a request must name an adapter as BASE:ADAPTER."""
    adapter_slots: int = 0
    """How many adapters it runs at once by default, or 0 if that is not known."""
    base_takes_slot: bool = False
    """Whether requests for the base model need one of those slots."""
    adapter_fields: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By path, the only fields that name an adapter there. Others get the base model, silently."""
    ignores_rank_on: tuple[str, ...] = ()
    """The APIs on which it picks a data-parallel rank itself, whatever the header says."""
    caching_fix: str = "Start vLLM with --enable-prefix-caching."
    split_apis: tuple[str, ...] = ("chat", "completions")
    """The APIs whose prefill and decode can run on two workers."""
    pull_apis: tuple[str, ...] = ()
    """The APIs on which a request can name a peer to pull its prefix from."""
    health_generates: bool = False
    """Whether /health runs the model, and so should be asked seldom."""
    ready_route: str | None = None
    """A route that answers at once, to ask in place of /health."""
    paused_route: str | None = None
    """A route that says whether it has been paused."""
    salted_since: Mapping[str, str] = field(default_factory=dict)
    """By API, a release from which it is known to honour `cache_salt`."""
    salted_events_since: str = "0.0"
    """The release from which its events name a block's salt."""
