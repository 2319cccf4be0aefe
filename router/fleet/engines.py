"""What differs between engines, as data."""

from dataclasses import dataclass

from router.fleet.spec import EngineName


@dataclass(frozen=True, slots=True)
class EngineProfile:
    """What the router must know about one kind of engine."""

    name: EngineName
    owned_by: str = ""
    events_fix: str | None = None
    """How to turn events on; None for an engine that has none."""
    cached_tokens_fix: str = "Use a release that reports cached tokens in its usage."
    tokenizes: bool = True
    """Whether it answers vLLM's /tokenize."""
    clear_drops_every_tier: bool = False
    decodes_alone: bool = True
    """Whether a decode worker can serve a request that no prefill worker takes part in."""
    prefixes_adapters: bool = False
    """Whether a request must name an adapter as BASE:ADAPTER."""
    ignores_rank_on: tuple[str, ...] = ()
    """The APIs on which it picks a data-parallel rank itself, whatever the header says."""
    caching_fix: str = "Start vLLM with --enable-prefix-caching."
    split_apis: tuple[str, ...] = ("chat", "completions")
    """The APIs whose prefill and decode can run on two workers."""
    health_generates: bool = False
    """Whether /health runs the model, and so should be asked seldom."""
    ready_route: str | None = None
    """A route that answers at once, to ask in place of /health."""
    salted_apis: frozenset[str] = frozenset()
    """The APIs on which it keeps the caches of different `cache_salt`s apart."""


_GENERATION = frozenset({"chat", "completions", "messages", "responses"})


VLLM = EngineProfile(
    "vllm",
    "vllm",
    events_fix=(
        "Start vLLM with --enable-prefix-caching --kv-events-config "
        """'{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","""
        """"replay_endpoint":"tcp://*:5657"}', and let the router reach those ports. """
        "Before vLLM 0.32, also set the worker's `events` and `replay`."
    ),
    cached_tokens_fix="Start vLLM with --enable-prompt-tokens-details.",
    ignores_rank_on=("responses", "embeddings"),
    salted_apis=_GENERATION | {"chat_batch", "embeddings", "pooling"},
)
SGLANG = EngineProfile(
    "sglang",
    "sglang",
    events_fix=(
        "Start SGLang with --kv-events-config "
        """'{"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}', """
        "and let the router reach those ports. "
        "Before SGLang 0.5.16, also set the worker's `events` and `replay`."
    ),
    cached_tokens_fix="Start SGLang with --enable-cache-report.",
    prefixes_adapters=True,
    caching_fix="Start SGLang without --disable-radix-cache.",
    clear_drops_every_tier=True,
    decodes_alone=False,
    split_apis=("chat", "completions", "responses", "messages"),
    health_generates=True,
    ready_route="/ready",
    salted_apis=_GENERATION,
)
LLAMA_CPP = EngineProfile("llama.cpp", "llamacpp", tokenizes=False)
OTHER = EngineProfile("other")
UNIDENTIFIED = EngineProfile(
    "other",
    events_fix=f"If it publishes none, set the worker's `engine` to `other`. {VLLM.events_fix}",
)
ENGINES = {engine.name: engine for engine in (VLLM, SGLANG, LLAMA_CPP, OTHER)}
