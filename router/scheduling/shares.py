"""Shares a model's prefill time, and the room in the queue, among tenants."""

import bisect
import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from router.scheduling.held import HeldRequest
from router.scheduling.tenant import Tenant

_MAX_IDLE_SHARES = 4096
# Limits the debt from warm requests, and the credit from waiting for one busy worker.
_MOST_LEAD_SECONDS = 10.0
_LEAST_PACE = 0.5  # At full pace the clock would put a quiet tenant behind the busy ones.

_ShareKey = tuple[int, str]


@dataclass(slots=True)
class Share:
    """One tenant's held requests for one model."""

    tenant: Tenant
    virtual_time: float
    """Its prefill seconds over its weight. The share with the least is served next."""
    waiting: list[HeldRequest] = field(default_factory=list)
    """In the order in which they are served."""
    memory_bytes: int = 0


class FairOrder:
    """Owns one model's held requests, in start-time fair queueing among their tenants.

    It lasts only while requests are held, so what a tenant takes of an idle fleet is free.
    """

    def __init__(self) -> None:
        self.shares: dict[_ShareKey, Share] = {}
        # A tenant that sends one large request at a time must not shed its debt between them.
        self._idle: OrderedDict[_ShareKey, Share] = OrderedDict()
        # For each priority, the virtual time at which a tenant joins the queue.
        self._clocks: dict[int, float] = {}

    def __len__(self) -> int:
        return sum(len(share.waiting) for share in self.shares.values())

    def __bool__(self) -> bool:
        return bool(self.shares)

    def __iter__(self) -> Iterator[HeldRequest]:
        """The walk goes on correctly if tenants are billed or requests removed during it."""
        if len(self.shares) == 1:
            yield from next(iter(self.shares.values())).waiting.copy()
            return
        turns = [
            (priority, share.virtual_time, number, 0.0, share, iter(share.waiting.copy()))
            for number, ((priority, _), share) in enumerate(self.shares.items())
        ]
        heapq.heapify(turns)
        while turns:
            priority, _, number, ahead, share, rest = heapq.heappop(turns)
            if held := next(rest, None):
                count = len(share.waiting)
                yield held
                if len(share.waiting) == count:  # It waits on, and has used its tenant's turn.
                    ahead += held.seconds / share.tenant.weight
                turn = (priority, share.virtual_time + ahead, number, ahead, share, rest)
                heapq.heappush(turns, turn)

    def add(self, held: HeldRequest) -> None:
        tenant = held.waiter.question.tenant
        share = self._share(tenant)
        bisect.insort(share.waiting, held)
        share.memory_bytes += held.memory_bytes
        self._idle.pop(_key(tenant), None)
        self.shares[_key(tenant)] = share

    def remove(self, held: HeldRequest) -> None:
        key = _key(held.waiter.question.tenant)
        share = self.shares[key]
        del share.waiting[bisect.bisect_left(share.waiting, held)]
        share.memory_bytes -= held.memory_bytes
        if not share.waiting:
            self._keep_idle(key, self.shares.pop(key))

    def bill(self, tenant: Tenant, seconds: float, *, took_turn: bool) -> None:
        """Count a prefill that has gone to a worker, in its turn or past the queue."""
        share = self._share(tenant)
        clock = self._clocks.get(tenant.priority, 0.0)
        most_lead = _MOST_LEAD_SECONDS / tenant.weight
        start = max(share.virtual_time, clock - most_lead)
        end = start + seconds / tenant.weight
        if took_turn:
            # The clock always moves, or a stream of new tenants would starve the old ones.
            rivals = (s.tenant for s in self.shares.values())
            weights = sum(t.weight for t in rivals if t.priority == tenant.priority)
            least_step = _LEAST_PACE * seconds / (weights or tenant.weight)
            self._clocks[tenant.priority] = max(start, clock + least_step)
        else:
            end = max(start, min(end, clock + most_lead))
        share.virtual_time = end

    def _share(self, tenant: Tenant) -> Share:
        key = _key(tenant)
        share = self.shares.get(key)
        if share is None:
            share = self._idle.pop(key, None) or Share(tenant, 0.0)
            # Idle time is not banked: a tenant comes back no earlier than the clock.
            share.virtual_time = max(share.virtual_time, self._clocks.get(tenant.priority, 0.0))
            self._keep_idle(key, share)
        share.tenant = tenant
        return share

    def _keep_idle(self, key: _ShareKey, share: Share) -> None:
        self._idle[key] = share
        if len(self._idle) > _MAX_IDLE_SHARES:
            self._idle.popitem(last=False)


def _key(tenant: Tenant) -> _ShareKey:
    return tenant.priority, tenant.name


def displaced_by(
    tenant: Tenant, size: int, orders: Collection[FairOrder], size_of: Callable[[Share], int]
) -> HeldRequest | None:
    """The held request of another tenant that gives way to a newcomer, for want of room.

    It is the last of the tenant with the worst priority, and among those the one that holds most
    for its weight. Every tenant keeps one held request, and one with none held is owed a place.
    """
    shares = [share for order in orders for share in order.shares.values()]
    counts, sizes = Counter[str](), Counter[str]()
    for share in shares:
        counts[share.tenant.name] += len(share.waiting)
        sizes[share.tenant.name] += size_of(share)

    def standing(other: Tenant, more: int = 0) -> tuple[int, float]:
        return other.priority, (sizes[other.name] + more) / other.weight

    rivals = [
        s.tenant for s in shares if s.tenant.name != tenant.name and counts[s.tenant.name] > 1
    ]
    loser = max(rivals, key=standing, default=None)
    if loser is None:
        return None
    is_owed = not counts[tenant.name] and size * counts[loser.name] <= sizes[loser.name]
    return last_of(loser, orders) if is_owed or standing(loser) > standing(tenant, size) else None


def last_of(tenant: Tenant, orders: Collection[FairOrder]) -> HeldRequest | None:
    """The tenant's held request that would be served last."""
    shares = (share for order in orders for share in order.shares.values())
    return max((s.waiting[-1] for s in shares if s.tenant.name == tenant.name), default=None)
