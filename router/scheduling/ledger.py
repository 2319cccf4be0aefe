"""The load that requests add, each part of it released exactly once."""

import itertools
import math
import secrets
from collections import OrderedDict

from indexer.kernel.packed import HASH_BYTES
from router.config.options import RouterOptions
from router.core.errors import Overloaded
from router.core.memory import MemoryBudget
from router.load.load import sample_keys
from router.policy.decision import Decision
from router.scheduling.reservation import Reservation
from router.tenants.accounts import Accounts
from router.tenants.tenant import Tenant

_SECRET_BYTES = 12
_RESERVATION_BYTES = 2048
_BYTES_PER_SAMPLED_KEY = 128  # Each is also an entry in its rank's `Load`.


def was_handed_to(tenant: Tenant, id: str) -> bool:
    """Whether an id is of the unguessable kind that `/v1/route` hands out, and this tenant's.

    The id itself says whose it is, so any replica can tell.
    """
    secret, _, tag = id.partition("-")[2].removesuffix("-prefill").partition(".")
    return len(secret) == 2 * _SECRET_BYTES and tag == tenant.tag


class Ledger:
    """Owns the open reservations, and keeps each rank's `Load` equal to their sum."""

    def __init__(self, options: RouterOptions, accounts: Accounts, memory: MemoryBudget) -> None:
        self._memory = memory
        self._options = options
        self._accounts = accounts
        self.replica = secrets.token_hex(6)
        self.open: dict[str, Reservation] = {}
        self._expires_at: OrderedDict[str, float] = OrderedDict()
        self._lease_ends_at: dict[str, float] = {}
        self._numbers = itertools.count()

    def check_room(self, *, expires: bool) -> None:
        if expires:  # A proxied request was let into the budget when it arrived.
            self._memory.check_room_to_reserve()
        if len(self.open) >= self._options.max_requests:
            raise Overloaded(
                "too_many_requests",
                f"{len(self.open)} requests are in flight. "
                "Release reservations, or raise max_requests.",
            )

    def reserve(
        self, decision: Decision, tenant: Tenant, now: float, *, watched: bool, expires: bool
    ) -> Reservation:
        # Whoever knows a caller's id can release it, so that kind cannot be guessed.
        name = secrets.token_hex(_SECRET_BYTES) if expires else next(self._numbers)
        tag = tenant.tag if expires else ""
        id = f"{self.replica}-{name}.{tag}" if tag else f"{self.replica}-{name}"
        reservation = self._open_own(id, decision, now, watched)
        reservation.tenant = tenant
        if prefill := decision.prefill:
            # The proxy always sees a prefill end. A caller with a reservation may never say.
            lease = self._open_own(f"{id}-prefill", prefill, now, watched or not expires)
            reservation.lease = lease
            wait = prefill.target.load.backlog(now) + self._options.lease_seconds
            self._lease_ends_at[lease.id] = now + wait if expires else math.inf
        usage = self._accounts.add(tenant, in_flight=1)
        usage.prefill_seconds += (reservation.lease or reservation).seconds
        if expires:
            self._expires_at[id] = now + self._options.reservation_seconds
        return reservation

    def enter(self, reservation: Reservation, now: float) -> None:
        load = reservation.target.load
        self.open[reservation.id] = reservation
        reservation.memory_bytes = _memory_of(reservation)
        self._memory.used_bytes += reservation.memory_bytes
        load.add_request(reservation.tokens, reservation.sampled_keys)
        load.unstarted += 1
        if reservation.watched:
            load.add_awaited(reservation.seconds, now)
        else:
            reservation.due_at = load.add_unwatched(reservation.seconds, now)
            reservation.prefilled_mark = load.prefilled_seconds

    def end_prefill(self, reservation: Reservation, now: float) -> None:
        """Call once, for an open reservation."""
        load = reservation.target.load
        self._remove_prefill(reservation, now)
        if reservation.watched:
            load.prefilled_seconds += min(now - load.prefill_since, 2 * reservation.seconds)
        load.prefill_since = now
        if reservation.id in self._lease_ends_at:
            self._lease_ends_at[reservation.id] = now + self._options.lease_seconds
        reservation.first_token_at = now
        reservation.prefilled_mark = load.prefilled_seconds
        reservation.kv_tokens_mark = load.tokens

    def close(self, reservation: Reservation, now: float) -> None:
        """Call once, for an open reservation."""
        del self.open[reservation.id]
        self._memory.used_bytes -= reservation.memory_bytes
        if reservation.tenant:
            self._accounts.add(reservation.tenant, in_flight=-1)
        self._expires_at.pop(reservation.id, None)
        self._lease_ends_at.pop(reservation.id, None)
        reservation.target.load.remove_request(reservation.tokens, reservation.sampled_keys)
        if reservation.first_token_at is None:
            self._remove_prefill(reservation, now)

    def overdue(self, now: float) -> list[Reservation]:
        """Reservations and leases whose holders have had long enough to release them."""
        expired = itertools.takewhile(lambda id: self._expires_at[id] <= now, self._expires_at)
        leases = (id for id, ends_at in self._lease_ends_at.items() if ends_at <= now)
        return [self.open[id] for id in (*expired, *leases)]

    def _open_own(self, id: str, decision: Decision, now: float, watched: bool) -> Reservation:
        target = decision.target
        prompt = decision.context.prompt
        shape = target.index.shape
        reservation = Reservation(
            id,
            target,
            prompt.length + decision.context.batch.tokens,
            decision.seconds,
            watched,
            now,
            decision.context.traffic,
            decision.work,
            sample_keys(prompt.keys(shape), shape.block_size),
        )
        self.enter(reservation, now)
        return reservation

    def _remove_prefill(self, reservation: Reservation, now: float) -> None:
        load = reservation.target.load
        load.unstarted -= 1
        if reservation.watched:
            load.remove_awaited(reservation.seconds)
        else:
            load.remove_unwatched(reservation.seconds, reservation.due_at, now)


def _memory_of(reservation: Reservation) -> int:
    """It keeps no prompt, but its prediction keeps a key for each block."""
    blocks = reservation.tokens // reservation.target.index.shape.block_size
    samples = len(reservation.sampled_keys) // HASH_BYTES
    return _RESERVATION_BYTES + blocks * HASH_BYTES + samples * _BYTES_PER_SAMPLED_KEY
