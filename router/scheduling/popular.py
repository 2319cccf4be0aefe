"""The cached prefixes that recent requests shared most, from a sample of decisions."""

from dataclasses import dataclass
from typing import Any

from indexer import NO_MATCH, Prompt
from router.fleet.fleet import Fleet
from router.scheduling.decision import Decision

_KEPT = 48
_SHOWN = 10
_HALF_LIFE_SECONDS = 120.0
_LONGEST_KEPT_PROMPT = 262_144


@dataclass(slots=True)
class _Prefix:
    model: str
    prompt: Prompt
    tokens: int
    seen_at: float
    uses: int = 0
    recent_uses: float = 0.0

    def faded_uses(self, now: float) -> float:
        return self.recent_uses * 0.5 ** ((now - self.seen_at) / _HALF_LIFE_SECONDS)  # type: ignore[no-any-return]

    def weight(self, now: float) -> float:
        return self.tokens * self.faded_uses(now)


class PopularPrefixes:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._by_key: dict[tuple[str, int], _Prefix] = {}

    def note(self, decision: Decision, now: float) -> None:
        context, kept = decision.context, self._by_key
        if not context.best_tokens or context.prompt.length > _LONGEST_KEPT_PROMPT:
            return
        key = (decision.model, context.best_key)
        if key not in kept:
            if len(kept) >= _KEPT:  # one that was used once goes before any that is shared
                del kept[min(kept, key=lambda k: (kept[k].faded_uses(now) > 1, kept[k].seen_at))]
            kept[key] = _Prefix(decision.model, context.prompt, context.best_tokens, now)
        prefix = kept[key]
        prefix.uses, prefix.recent_uses = prefix.uses + 1, prefix.faded_uses(now) + 1
        prefix.seen_at = now

    def largest(self, now: float) -> list[dict[str, Any]]:
        """Named by their key, never by their text."""
        served = self._fleet.names
        ranked = sorted(self._by_key.items(), key=lambda x: (x[1].uses < 2, -x[1].weight(now)))
        return [
            {
                "id": f"{key:016x}"[:8],
                "model": model,
                "tokens": prefix.tokens,
                "sampled_requests": prefix.uses,
                "holders": self._holders(prefix),
            }
            for (model, key), prefix in ranked[:_SHOWN]
            if model in served
        ]

    def _holders(self, prefix: _Prefix) -> dict[str, int]:
        model, holders = self._fleet.model(prefix.model), dict[str, int]()
        matches = model.matcher.match(prefix.prompt)
        for target in model.targets:
            if tokens := min(prefix.tokens, max(matches.get(target.index.id, NO_MATCH))):
                holders[target.worker.id] = max(tokens, holders.get(target.worker.id, 0))
        return holders
