"""Narrows a large fleet to the few targets that can win, so a decision does not visit them all."""

from collections.abc import Mapping, Sequence
from itertools import islice

from indexer.lanes import Match
from router.fleet.worker import Target
from router.policy.simple import busyness

LARGE_FLEET = 32
_WARMEST, _LIGHTEST = 8, 6
_RERANK_SECONDS = 0.05


class Shortlist:
    def __init__(self, targets: Sequence[Target]) -> None:
        self._lightest_first = {target.index.id: target for target in targets}
        self._ranked_at = -_RERANK_SECONDS

    def pick(self, matches: Mapping[int, Match], now: float) -> list[Target]:
        if now - self._ranked_at >= _RERANK_SECONDS:
            self._rerank(now)
        ranked = self._lightest_first
        # The sort is stable, so among equal matches the lightest come first.
        warm = sorted(filter(matches.__contains__, ranked), key=matches.__getitem__, reverse=True)
        ids = warm[:_WARMEST]
        if len(warm) > _WARMEST:
            # Matches sort by their GPU tokens. A longer prefix may be elsewhere, or only predicted.
            longest = max(map(max, set(matches.values())))
            if longest > max(matches[ids[0]]):
                ids += islice((id for id in warm if max(matches[id]) == longest), _WARMEST)
        return [ranked[id] for id in dict.fromkeys([*islice(ranked, _LIGHTEST), *ids])]

    def note_chosen(self, target: Target) -> None:
        """It is no longer among the lightest, as far as is known before the next ranking."""
        if self._lightest_first.pop(target.index.id, None):
            self._lightest_first[target.index.id] = target

    def _rerank(self, now: float) -> None:
        def weight(target: Target) -> float:
            requests, backlog = busyness(target, now)
            return backlog + 0.01 * requests * target.speed.decode

        ordered = sorted(self._lightest_first.values(), key=weight)
        self._lightest_first = {target.index.id: target for target in ordered}
        self._ranked_at = now
