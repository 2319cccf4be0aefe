"""On which APIs a worker keeps the caches of different `cache_salt`s apart."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from router.engines.build import EngineBuild
from router.engines.profile import EngineProfile


@dataclass(frozen=True, slots=True)
class SaltProof:
    """The evidence on one engine process. A trial outranks its release, and a tier both."""

    engine: EngineProfile
    build: EngineBuild
    trials: Mapping[str, bool] = field(default_factory=dict)
    """By API, whether a cached prompt missed under another salt. Absent if no hit was reported."""
    has_events: bool = False

    def why_not(self, api: str) -> str | None:
        """None if the salt is honoured on this API."""
        engine, build = self.engine, self.build
        if build.unsalted_tier:
            return f"{build.unsalted_tier} finds prompts by their tokens alone"
        # The index would take its blocks for unsalted ones, and confirm them to other callers.
        if self.has_events and build.is_before(engine.salted_events_since):
            return f"its events do not name the salt before release {engine.salted_events_since}"
        if self.trials.get(api):
            return None
        # Completions pass through no conversion, so a leak there is the cache's own.
        if api in self.trials or self.trials.get("completions") is False:
            return "a prompt hit under another salt"
        if api not in engine.salted_since:
            return "its replies report no hits, and this engine is not known to use the salt"
        if not build.is_at_least(since := engine.salted_since[api]):
            return f"its replies report no hits, and its release is not {since} or later"
        return None
