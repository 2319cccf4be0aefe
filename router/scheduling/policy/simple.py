"""Policies to compare the default with."""

from collections.abc import Sequence

from router.fleet.worker import Target
from router.scheduling.policy.context import Costs, RoutingContext


def busyness(target: Target, now: float) -> tuple[float, float]:
    load = target.load
    return load.requests + load.outside_running + load.outside_waiting, load.backlog.seconds(now)


def _explain_load(context: RoutingContext, targets: Sequence[Target], costs: Costs | None) -> None:
    if costs is not None:
        for target in targets:
            requests, backlog = busyness(target, context.now)
            costs[target] = {"requests": requests, "backlog": backlog}


def round_robin(context: RoutingContext, targets: Sequence[Target], costs: Costs | None) -> Target:
    """The targets come rotated, one place further for each request."""
    _explain_load(context, targets, costs)
    return targets[0]


def least_loaded(context: RoutingContext, targets: Sequence[Target], costs: Costs | None) -> Target:
    _explain_load(context, targets, costs)
    return min(targets, key=lambda target: busyness(target, context.now))


def overlap(context: RoutingContext, targets: Sequence[Target], costs: Costs | None) -> Target:
    _explain_load(context, targets, costs)

    def rank(target: Target) -> tuple[int, float, tuple[float, float]]:
        tokens, loading = context.reach(target)
        return -tokens, loading, busyness(target, context.now)

    return min(targets, key=rank)
