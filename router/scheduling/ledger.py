"""The load that requests add, each part of it released exactly once."""

import itertools
import math
import secrets
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

from indexer.kernel import HASH_BYTES, hashes_in, pack_hashes
from router.errors import NotFound, Overloaded
from router.fleet.load.learning import learn_from_prefill
from router.fleet.load.load import sample_keys
from router.fleet.load.sessions import marks_of
from router.fleet.worker import Target
from router.options import RouterOptions
from router.scheduling.decision import Decision, Question
from router.scheduling.memory import MemoryBudget
from router.scheduling.policy.prediction import Prediction, offer_to_healer, prediction_for
from router.scheduling.prefill_watch import PrefillWatch, last_new_key
from router.scheduling.pulls import end_pull
from router.scheduling.reservation import Reservation
from router.scheduling.tenant import Tenant

_SECRET_BYTES = 12
_RESERVATION_BYTES = 3072
_BYTES_PER_SAMPLED_KEY = 128  # Each is also an entry in its rank's `Load`.


class Peers(Protocol):
    """The other replicas, which mirror this one's load."""

    @property
    def count(self) -> int: ...
    def added_untracked_load(
        self, target: Target, seconds: float, prediction: Prediction | None
    ) -> None: ...
    def opened(self, reservation: Reservation) -> None: ...
    def started(self, id: str) -> None: ...
    def closed(self, id: str, failed: bool) -> None: ...
    def may_hold(self, id: str) -> bool: ...


class Ledger:
    """Owns the open reservations, and keeps each rank's `Load` and the other replicas in step."""

    def __init__(
        self,
        options: RouterOptions,
        memory: MemoryBudget,
        on_entered: Callable[[bytes], None],
        on_freed: Callable[[float], None],
    ) -> None:
        self._memory = memory
        self._options = options
        self._on_entered = on_entered
        self._on_freed = on_freed
        self.replica = secrets.token_hex(6)
        self.peers: Peers | None = None
        self.open: dict[str, Reservation] = {}
        self.own_count = 0
        """Of the open reservations, those that this replica made."""
        self._expires_at: OrderedDict[str, float] = OrderedDict()
        self._lease_ends_at: dict[str, float] = {}
        self._numbers = itertools.count()
        self._watch = PrefillWatch(self.end_prefill)

    def reserve(
        self, question: Question, decision: Decision, now: float, *, streams: bool, expires: bool
    ) -> Reservation:
        """`expires` is for a reservation that an outside caller holds, and may never release."""
        if expires:  # A proxied request was let into the budget when it arrived.
            self._memory.check_room_to_reserve(question.tenant)
        if self.own_count >= self._options.max_requests:
            raise Overloaded(
                "too_many_requests",
                f"{self.own_count} requests are in flight. "
                "Release reservations, or raise max_requests.",
            )
        # Whoever knows a caller's id can release it, so that kind cannot be guessed.
        name = secrets.token_hex(_SECRET_BYTES) if expires else next(self._numbers)
        tag = question.tenant.tag if expires else ""
        id = f"{self.replica}-{name}.{tag}" if tag else f"{self.replica}-{name}"
        reservation = self._open_own(id, question, decision, now, streams, expires)
        if prefill := decision.prefill:
            # The proxy always sees a prefill end. A caller with a reservation may never say.
            lease = self._open_own(f"{id}-prefill", question, prefill, now, not expires, expires)
            reservation.lease = lease
            wait = prefill.target.load.backlog.seconds(now) + self._options.lease_seconds
            self._lease_ends_at[lease.id] = now + wait if expires else math.inf
        if expires:
            self._expires_at[id] = now + self._options.reservation_seconds
        return reservation

    def enter(self, reservation: Reservation, now: float) -> None:
        """Count a reservation, which another replica may have made."""
        self.open[reservation.id] = reservation
        self.own_count += reservation.traffic is not None
        reservation.memory_bytes = _memory_of(reservation)
        self._memory.used_bytes += reservation.memory_bytes
        reservation.target.load.add(reservation, now)
        self._on_entered(reservation.sampled_keys)

    def end_prefill(self, reservation: Reservation, now: float, *, tell: bool = True) -> None:
        """Its prefill was seen to end. `tell` is False for news from another replica."""
        if reservation.prefilled_at is not None or reservation.id not in self.open:
            return
        target, load = reservation.target, reservation.target.load
        if reservation.traffic and (guessed := reservation.guessed_seconds):
            pace = reservation.traffic.pace
            learn_from_prefill(target.speed, pace, load.backlog, reservation, guessed, now)
        self._stop_watching(reservation, now, was_seen=True)
        load.end_prefill(reservation, now)
        reservation.prefilled_mark = load.backlog.prefilled_seconds
        reservation.kv_tokens_mark = load.tokens
        if reservation.id in self._lease_ends_at:
            self._lease_ends_at[reservation.id] = now + self._options.lease_seconds
        if self.peers and tell:
            self.peers.started(reservation.id)
        if lease := reservation.lease:
            self.end_prefill(lease, now)
            self.close(lease, now)
        self._on_freed(now)

    def close(
        self, reservation: Reservation, now: float, *, failed: bool = False, tell: bool = True
    ) -> None:
        """Take a request's load off its worker. A second call does nothing."""
        if self.open.pop(reservation.id, None) is None:
            return
        self.own_count -= reservation.traffic is not None
        self._memory.used_bytes -= reservation.memory_bytes
        self._expires_at.pop(reservation.id, None)
        self._lease_ends_at.pop(reservation.id, None)
        if reservation.prefilled_at is None:
            self._stop_watching(reservation, now, was_seen=False)
        reservation.target.load.remove(reservation, now)
        reservation.finish = None
        if failed:
            reservation.retract_prediction()
        if reservation.marks:
            sessions = reservation.target.worker.peering.sessions
            sessions.note(hashes_in(reservation.marks), reservation.tokens, now)
        if self.peers and tell:
            self.peers.closed(reservation.id, failed)
        if lease := reservation.lease:
            self.close(lease, now, failed=failed and lease.prefilled_at is None)
        self._on_freed(now)

    def report(self, id: str, tenant: Tenant, now: float, *, finished: bool) -> None:
        """Take a caller's word on its reservation, which another replica may have made."""
        reservation = self.open.get(id)
        is_known = reservation or (self.peers and self.peers.may_hold(id))
        # The id itself says whose it is, so any replica can tell.
        secret, _, tag = id.partition("-")[2].removesuffix("-prefill").partition(".")
        if not (is_known and len(secret) == 2 * _SECRET_BYTES and tag == tenant.tag):
            raise NotFound(
                "reservation_not_found", "That reservation is unknown, released or expired."
            )
        if reservation:
            self.end(reservation, now) if finished else self.end_prefill(reservation, now)
        elif self.peers:  # The message that opens it is still on its way here.
            self.peers.closed(id, False) if finished else self.peers.started(id)

    def end(self, reservation: Reservation, now: float) -> None:
        """End a reservation from outside, through the request that owns it if that is here."""
        reservation.finish(now) if reservation.finish else self.close(reservation, now)

    def expire(self, now: float) -> int:
        """End the reservations and leases that have been held for too long, and count them."""
        expired = itertools.takewhile(lambda id: self._expires_at[id] <= now, self._expires_at)
        leases = (id for id, ends_at in self._lease_ends_at.items() if ends_at <= now)
        count = 0
        for id in [*expired, *leases]:
            if id in self.open:
                self.end(self.open[id], now)
                count += 1
        return count

    def _open_own(
        self, id: str, question: Question, leg: Decision, now: float, streams: bool, expires: bool
    ) -> Reservation:
        target, context = leg.target, leg.context
        shape = target.index.shape
        # A batch's first token ends only one of its prefills, and a decoder has none to announce.
        is_single = not context.batch.prompts
        key = last_new_key(leg, now) if is_single and not (streams or leg.prefill) else None
        may_be_seen = is_single and (expires or key is not None)
        # The time to its first token would include its wait for a slot.
        is_blocked = context.adapter is not None and target.load.adapters.must_wait(context.adapter)
        reservation = Reservation(
            id=id,
            target=target,
            tokens=min(context.prompt.length, target.load.context_tokens) + context.batch.tokens,
            seconds=leg.seconds,
            sent_at=now,
            is_watched=(streams and is_single) or (may_be_seen and target.load.sees_prefills_end),
            is_streamed=streams,
            is_reserved=expires,
            sequences=question.sequences,
            traffic=context.traffic,
            adapter=context.adapter,
            guessed_seconds=leg.work if is_single and not (is_blocked or leg.pull) else 0.0,
            last_key=key,
            pull=leg.pull,
        )
        if leg.pull:
            leg.pull.work, leg.pull.was_queued = reservation, is_blocked
        if target.worker.peer_group:
            reservation.marks = pack_hashes(marks_of(context.prompt.keys(shape)))
        fits = reservation.tokens == context.tokens  # An engine caches none of a longer prompt.
        if fits:
            reservation.sampled_keys = sample_keys(context.prompt.keys(shape), shape.block_size)
        self.enter(reservation, now)
        if key is not None:
            self._watch.add(reservation, key)
        if fits or not context.prompt.exact:
            offer_to_healer(target, context.prompt, now)
            reservation.predict(prediction_for(leg, self._options, now), now)
        if self.peers:
            self.peers.opened(reservation)
        return reservation

    def _stop_watching(self, reservation: Reservation, now: float, *, was_seen: bool) -> None:
        if reservation.pull and reservation.traffic:
            end_pull(reservation.pull, reservation.traffic.pace, now, was_seen=was_seen)
            reservation.pull = None
        if reservation.last_key is not None:
            self._watch.remove(reservation, reservation.last_key)
        if reservation.last_key is not None or reservation.is_reserved:
            reservation.target.load.sees_prefills_end = was_seen


def _memory_of(reservation: Reservation) -> int:
    """It keeps no prompt, but its prediction keeps a key for each block."""
    blocks = reservation.tokens // reservation.target.index.shape.block_size
    samples = len(reservation.sampled_keys) // HASH_BYTES
    return _RESERVATION_BYTES + blocks * HASH_BYTES + samples * _BYTES_PER_SAMPLED_KEY
