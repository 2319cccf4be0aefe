"""Finds, for each candidate, the peer from which it would pull a prompt's prefix."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from indexer import NO_MATCH, WITH_CPU, Prompt, Tier
from router.fleet.load.speed import prefill_work, pull_work
from router.fleet.peering import Pull
from router.fleet.worker import Target
from router.scheduling.policy.context import RoutingContext

MOST_PULLS_A_SOURCE = 32  # A drain brings a burst, and a request beyond this is computed anew.
_SOURCES_TRIED = 4
_NEGLIGIBLE_SECONDS = 0.05  # A pull also spares the GPU, so it may take a little longer.
_QUESTION_SECONDS = 1.0  # Nothing says when a plain question's pull ends.


class _Offer(NamedTuple):
    source: Target
    tokens: int
    cached_tokens: int


def find_pulls(
    context: RoutingContext, sources: Sequence[Target], candidates: Iterable[Target], api: str
) -> dict[Target, Pull]:
    """By candidate, the longest pull that is quicker than computing the same tokens."""
    pace, pulls = context.traffic.pace, {}
    offers: dict[str, list[_Offer]] = {}
    for target in candidates:
        group = target.worker.peer_group
        if group is None or api not in target.worker.engine.pull_apis:
            continue
        if group not in offers:
            offers[group] = _offers(context, sources, group)
        start = context.reach(target)[0]
        for source, end, cached_tokens in offers[group]:
            if end > start and _may_pair(source, target, api, context.now):
                seconds = pull_work(end - start) * pace.pull
                computing = prefill_work(start, end) * pace.prefill * target.speed.prefill
                if seconds < computing + _NEGLIGIBLE_SECONDS:
                    pulls[target] = Pull(source, target, start, end, seconds, cached_tokens)
                break
    return pulls


def open_pulls(source: Target, now: float) -> int:
    return sum(
        pull.work is not None or now < pull.sent_at + pull.seconds + _QUESTION_SECONDS
        for pull in source.worker.peering.serving.values()
        if pull.source is source
    )


def _offers(context: RoutingContext, sources: Sequence[Target], group: str) -> list[_Offer]:
    """A few of the group's sources with the tokens that each can serve, the most first."""
    held = {
        source: tokens
        for source in sources
        if (tokens := context.matches.get(source.index.id, NO_MATCH)[WITH_CPU])
        and source.worker.peer_group == group
    }
    ranked = sorted(held, key=lambda source: (-held[source], len(source.worker.peering.serving)))
    usable = (
        source
        for source in ranked
        if source.worker.can_serve_pulls and open_pulls(source, context.now) < MOST_PULLS_A_SOURCE
    )
    offers = (_offer(context.prompt, s, held[s]) for s in islice(usable, _SOURCES_TRIED))
    return sorted(offers, key=lambda offer: -offer.tokens)


def _offer(prompt: Prompt, source: Target, held: int) -> _Offer:
    """A peer is served from the CPU tier alone, and never from the GPU."""
    index = source.index
    tier, shape = index.main_group.tiers.get(Tier.CPU), index.shape
    in_tier = tier.leading(prompt.keys(shape)) * shape.block_size if tier else 0
    tokens = min(held, in_tier)
    # A hit on the GPU stops before a prompt's last token. A load does not, with full attention.
    is_whole = in_tier == prompt.length and not index.groups.side
    return _Offer(source, tokens, in_tier if is_whole else tokens)


def _may_pair(source: Target, puller: Target, api: str, now: float) -> bool:
    worker = puller.worker
    # Where the engine picks the rank itself, the request might land on its own source.
    if source.worker is worker and (api in worker.engine.ignores_rank_on or not puller.pin):
        return False
    avoidance = worker.peering.avoided.get(source.worker.id)
    return source.index.shape == puller.index.shape and not (avoidance and now < avoidance.until)
