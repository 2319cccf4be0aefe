"""What would be lost if a draining worker were stopped now."""

from typing import NamedTuple

from router.fleet.fleet import Fleet
from router.fleet.load.sessions import RECENT_SECONDS
from router.fleet.worker import Worker
from router.scheduling.policy.sources import open_pulls


class Handover(NamedTuple):
    """How far a draining worker's sessions have moved to other workers."""

    tokens: int
    """Of the recent sessions that only it holds, and that a peer could still pull."""
    sessions: int
    seconds_left: float
    """Until the last of those, and any that the router cannot know of, counts as ended."""
    can_stop: bool


def handover_of(fleet: Fleet, worker: Worker, now: float) -> Handover:
    left, silence = [], RECENT_SECONDS
    if (staying := _heirs(fleet, worker)) is not None:
        left = _sessions_left(fleet, worker, staying, now)
        silence = min(silence, now - _unknown_session_at(worker), *(quiet for _, quiet in left))
    is_in_use = worker.active_requests or any(open_pulls(t, now) for t in worker.targets)
    seconds_left = RECENT_SECONDS - silence
    tokens = sum(tokens for tokens, _ in left)
    return Handover(tokens, len(left), seconds_left, not (seconds_left or is_in_use))


def _heirs(fleet: Fleet, worker: Worker) -> list[Worker] | None:
    """The workers that stay, or None if this one has nothing to hand over."""
    is_up = not worker.removed and (worker.health.up or not worker.spec.url)
    if not (is_up and worker.peer_group and worker.model):
        return None
    staying = [other for other in fleet.model(worker.model).workers if not other.spec.draining]
    if staying and all(other.peer_group != worker.peer_group for other in staying):
        return None  # Its sessions go on where its KV is of no use, as after a change of weights.
    return staying


def _unknown_session_at(worker: Worker) -> float:
    """The latest time at which it may have served a session that this replica did not see."""
    inherited = [target.stream.inherited_at for target in worker.targets if target.index.entries]
    return max([worker.peering.asked_elsewhere_at, *inherited])


def _sessions_left(
    fleet: Fleet, worker: Worker, staying: list[Worker], now: float
) -> list[tuple[int, float]]:
    """Each one's tokens and seconds of silence."""
    own = {target.index.id for target in worker.targets}
    others = {target.index.id for other in staying for target in other.targets}
    left = []
    for mark, tokens, silence in worker.peering.sessions.recent(now):
        holders = fleet.index.holders_of(mark)
        if not own.isdisjoint(holders) and others.isdisjoint(holders):
            left.append((tokens, silence))
    return left
