"""Narrows a large fleet to the few targets that can win, so a decision does not visit them all."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, islice

from indexer import EXPECTED, WITH_CPU, Match
from router.fleet.worker import Target
from router.scheduling.policy.simple import busyness

LARGE_FLEET = 32
_WARMEST, _LIGHTEST = 8, 6
_FEW = 24  # This many holders are quicker to look up than to find in the ranking.
_RERANK_SECONDS = 0.05


def _warmth(match: Match) -> tuple[int, int, int]:
    return max(match), match[EXPECTED], match[WITH_CPU]


class Shortlist:
    """Owns a ranking of one model's targets by load, from which it picks a few candidates."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self._lightest_first = {target.index.id: target for target in targets}
        self._ranked_at = -_RERANK_SECONDS

    def pick(self, matches: Mapping[int, Match], now: float, seed: int) -> list[Target]:
        """The warmest, then the lightest. `seed` picks one of the warmest to come first."""
        if now - self._ranked_at >= _RERANK_SECONDS:
            self._rerank(now)
        ranked, warm = self._lightest_first, list[int]()
        # Most of a fleet shares one match, so Python visits runs of equal ones, not each holder.
        holders, found = list(matches), list(matches.values())
        runs: dict[Match, list[range]] = {}
        start = 0
        for match, run in groupby(found):
            stop = start + len(list(run))
            runs.setdefault(match, []).append(range(start, stop))
            start = stop
        for match in sorted(runs, key=_warmth, reverse=True):
            spans = runs[match]
            if not warm:
                span = spans[seed % len(spans)]
                warm += filter(ranked.__contains__, [holders[span[seed % len(span)]]])
            if sum(map(len, spans)) > _FEW:
                ids: Iterator[int] = (id for id in ranked if matches.get(id) == match)
            else:
                few = [holders[at] for span in spans for at in span if holders[at] in ranked]
                ids = iter(sorted(few, key=lambda id: busyness(ranked[id], now)))
            warm += islice(ids, max(1, _WARMEST - len(warm)))
            if len(warm) >= _WARMEST:
                break
        return [ranked[id] for id in dict.fromkeys([*warm, *islice(ranked, _LIGHTEST)])]

    def note_chosen(self, target: Target) -> None:
        """Move a target that was just given work to the end, until the next ranking."""
        if self._lightest_first.pop(target.index.id, None):
            self._lightest_first[target.index.id] = target

    def _rerank(self, now: float) -> None:
        def weight(target: Target) -> float:
            requests, backlog = busyness(target, now)
            return backlog + 0.01 * requests * target.speed.decode

        ordered = sorted(self._lightest_first.values(), key=weight)
        self._lightest_first = {target.index.id: target for target in ordered}
        self._ranked_at = now
