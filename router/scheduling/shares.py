"""Shares a model's prefill time, and the room in the queue, among tenants."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from router.scheduling.held import HeldRequest
from router.scheduling.order import ServiceOrder
from router.tenants.tenant import Tenant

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
    waiting: ServiceOrder = field(default_factory=ServiceOrder)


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
        """Requests may be charged and removed during the walk, which then goes on from there."""
        if len(self.shares) == 1:
            yield from next(iter(self.shares.values())).waiting
            return
        turns = [
            (priority, share.virtual_time, number, 0.0, share, iter(share.waiting))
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
        tenant = held.submission.tenant
        share = self._share(tenant)
        share.waiting.add(held)
        self._idle.pop(_key(tenant), None)
        self.shares[_key(tenant)] = share

    def remove(self, held: HeldRequest) -> None:
        key = _key(held.submission.tenant)
        share = self.shares[key]
        share.waiting.remove(held)
        if not share.waiting:
            self._keep_idle(key, self.shares.pop(key))

    def charge(self, tenant: Tenant, seconds: float, *, took_turn: bool) -> None:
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


def displaced_by(tenant: Tenant, urgency: int, orders: Iterable[FairOrder]) -> HeldRequest | None:
    """The held request that gives its place in a full queue to a new one, if any does.

    That is the last of the tenant that holds most for its weight, or else a less urgent one of
    the newcomer's own tenant. A tenant with nothing held is owed one place, whatever its weight.
    """
    shares = [share for order in orders for share in order.shares.values()]
    held: Counter[str] = Counter()
    for share in shares:
        held[share.tenant.name] += len(share.waiting)

    def fullness(other: Tenant) -> float:
        return held[other.name] / other.weight if held[other.name] > 1 else 0.0

    fullest = max((share.tenant for share in shares), key=fullness, default=tenant)
    own = (held[tenant.name] + 1) / tenant.weight if held[tenant.name] else 0.0
    loser = fullest.name if fullness(fullest) > own else tenant.name
    last = max((s.waiting.last for s in shares if s.tenant.name == loser), default=None)
    return last if last and (loser != tenant.name or last.urgency > urgency) else None
