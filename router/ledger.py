"""The load that decisions add, each part of it released exactly once."""

import itertools
import math
import secrets
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from indexer.packed import HASH_BYTES, hashes_in
from router.decision import Decision
from router.errors import NotFound, Overloaded
from router.fleet.fleet import Fleet
from router.fleet.worker import Target
from router.options import RouterOptions
from router.policy.speed import STEP_SECONDS

_DEFAULT_AFFINITY_TOKENS = 2_000_000
_MOSTLY_DECODE_TOKENS = 16


class Prediction(NamedTuple):
    keys: bytes
    seconds: float
    lasting: bool

    def enter(self, target: Target, now: float) -> None:
        tokens = target.worker.capacity_tokens if self.lasting else None
        most_blocks = (tokens or _DEFAULT_AFFINITY_TOKENS) // target.index.shape.block_size
        target.index.predictions.add(
            self.keys, now + self.seconds, lasting=self.lasting, most_blocks=most_blocks
        )


@dataclass(slots=True, eq=False)
class Reservation:
    id: str
    target: Target
    tokens: int
    seconds: float
    watched: bool
    """Whether its first token will be reported."""
    opened_at: float
    decision: Decision | None = None
    """None for one that another replica made."""
    prediction: Prediction | None = None
    lease: "Reservation | None" = None
    """The prefill worker's share, held until the decode side has pulled its blocks."""
    due_at: float = 0.0
    first_token_at: float | None = None
    prefilled_mark: float = 0.0
    kv_tokens_mark: int = 0


class Peers(Protocol):
    def charged(self, target: Target, seconds: float, prediction: Prediction | None) -> None: ...
    def opened(self, reservation: Reservation) -> None: ...
    def started(self, id: str) -> None: ...
    def closed(self, id: str, failed: bool) -> None: ...
    def may_hold(self, id: str) -> bool: ...


class Ledger:
    def __init__(self, fleet: Fleet, options: RouterOptions) -> None:
        self._fleet, self._options = fleet, options
        self.replica = secrets.token_hex(6)
        self.open: dict[str, Reservation] = {}
        self.expired = 0
        self.peers: Peers | None = None
        self.on_freed: Callable[[], None] = lambda: None
        self._expiring: OrderedDict[str, float] = OrderedDict()
        self._numbers = itertools.count()

    def charge(self, decision: Decision, now: float) -> None:
        """For a caller that will not report back: only the prefill, which drains by itself."""
        self._note(decision, now, is_question=True)
        decision = decision.prefill or decision
        target, prompt = decision.target, decision.situation.prompt
        block_size = target.index.shape.block_size
        if decision.overlap_tokens and prompt.reusable - decision.overlap_tokens < block_size:
            return
        seconds, prediction = decision.seconds, None
        target.load.add_unwatched(seconds, now)
        if not target.stream.batches:
            if prompt.length > block_size:
                target.silence.note_request(0, now)
            if not target.worker.hears_events(target, now):
                prediction = self._predict(decision, now)
        if self.peers:
            self.peers.charged(target, seconds, prediction)

    def reserve(
        self, decision: Decision, now: float, *, watched: bool, expires: bool
    ) -> Reservation:
        if len(self.open) >= self._options.max_requests:
            raise Overloaded(
                "too_many_requests",
                f"{len(self.open)} requests are in flight. "
                "Release reservations, or raise max_requests.",
            )
        self._note(decision, now, is_question=False)
        # A reservation that a caller holds is a capability, so its id cannot be guessed.
        id = f"{self.replica}-{secrets.token_hex(12) if expires else next(self._numbers)}"
        reservation = self._open_own(id, decision, now, watched)
        if decision.prefill:
            reservation.lease = self._open_own(f"{id}-prefill", decision.prefill, now, True)
        if expires:
            self._expiring[id] = now + self._options.reservation_seconds
        return reservation

    def enter(self, reservation: Reservation, now: float) -> None:
        load = reservation.target.load
        self.open[reservation.id] = reservation
        load.add_request(reservation.tokens)
        if reservation.watched:
            load.add_awaited(reservation.seconds, now)
        else:
            reservation.due_at = load.add_unwatched(reservation.seconds, now)
            reservation.prefilled_mark = load.prefilled_seconds

    def report(self, id: str, now: float, *, finished: bool) -> None:
        """A caller's word on a reservation, which may be another replica's."""
        if id not in self.open and not (self.peers and self.peers.may_hold(id)):
            raise NotFound(
                "reservation_not_found", "That reservation is unknown, released or expired."
            )
        if self.peers and id not in self.open:  # its opening is still on the way here
            self.peers.closed(id, False) if finished else self.peers.started(id)
        elif finished:
            self.close(self.open[id], now)
        else:
            self.first_token(self.open[id], now)

    def first_token(self, reservation: Reservation, now: float, *, tell: bool = True) -> None:
        if reservation.first_token_at is not None or reservation.id not in self.open:
            return
        if lease := reservation.lease:
            self.first_token(lease, now)
            self.close(lease, now)
        load, decision = reservation.target.load, reservation.decision
        if reservation.watched:
            took = now - load.prefill_since
            if decision and decision.work and load.unwatched_until <= reservation.opened_at:
                was_idle = load.prefill_since <= reservation.opened_at
                pace = decision.situation.traffic.pace
                reservation.target.speed.note_prefill(pace, took, decision.work, was_idle)
            load.remove_awaited(reservation.seconds)
            load.prefill_since = now
            load.prefilled_seconds += min(took, 2 * reservation.seconds)
        reservation.first_token_at = now
        reservation.prefilled_mark, reservation.kv_tokens_mark = load.prefilled_seconds, load.tokens
        if self.peers and tell:
            self.peers.started(reservation.id)
        self.on_freed()

    def close(
        self,
        reservation: Reservation,
        now: float,
        *,
        output_tokens: int | None = None,
        failed: bool = False,
        tell: bool = True,
    ) -> None:
        if self.open.pop(reservation.id, None) is None:
            return
        self._expiring.pop(reservation.id, None)
        if reservation.lease:
            self.close(
                reservation.lease, now, failed=failed and reservation.lease.first_token_at is None
            )
        target, load = reservation.target, reservation.target.load
        if output_tokens and reservation.decision:
            _learn_from_reply(reservation, reservation.decision, output_tokens, now)
        load.remove_request(reservation.tokens)
        if not reservation.watched:
            load.unwatched_until -= min(reservation.seconds, max(0.0, reservation.due_at - now))
        elif reservation.first_token_at is None:
            load.remove_awaited(reservation.seconds)
        if failed and reservation.prediction and not target.worker.removed:
            target.index.predictions.withdraw(hashes_in(reservation.prediction.keys)[-1])
        if self.peers and tell:
            self.peers.closed(reservation.id, failed)
        self.on_freed()

    def expire(self, now: float) -> None:
        while next(iter(self._expiring.values()), math.inf) <= now:
            self.expired += 1
            self.close(self.open[next(iter(self._expiring))], now)

    def _open_own(self, id: str, decision: Decision, now: float, watched: bool) -> Reservation:
        tokens = decision.situation.prompt.length
        reservation = Reservation(
            id, decision.target, tokens, decision.seconds, watched, now, decision
        )
        self.enter(reservation, now)
        reservation.prediction = self._predict(decision, now)
        if self.peers:
            self.peers.opened(reservation)
        return reservation

    def _note(self, decision: Decision, now: float, is_question: bool) -> None:
        situation, target = decision.situation, (decision.prefill or decision).target
        traffic, prompt = situation.traffic, situation.prompt
        traffic.turn += 1
        traffic.note_prompt(prompt.length, prompt.length - decision.overlap_tokens)
        if situation.best_tokens:
            decoding = traffic.output_tokens * STEP_SECONDS * traffic.pace.decode
            until = now + target.load.backlog(now) + decision.seconds + decoding
            name = (
                hash(prompt.tokens[-256:] or prompt.keys(target.index.shape))
                if is_question
                else None
            )
            traffic.note_use(situation.best_key, name, now, until)
        if shortlist := self._fleet.model(decision.model).shortlist:
            shortlist.note_chosen(decision.target)
        if (
            target.index.healer
            and prompt.exact
            and (target.stream.batches or target.worker.followers or not target.worker.spec.url)
        ):
            target.index.healer.note_routed(prompt, now)

    def _predict(self, decision: Decision, now: float) -> Prediction | None:
        target, prompt, options = decision.target, decision.situation.prompt, self._options
        shape = target.index.shape
        lasting = not (prompt.exact and target.worker.hears_events(target, now))
        keys = prompt.keys(shape)
        if not lasting:  # what events already vouch for needs no prediction
            on_gpu = decision.situation.matches.get(target.index.id, (0,))[0]
            keys = keys[on_gpu // shape.block_size * HASH_BYTES :]
        if not keys:
            return None
        wait = target.load.backlog(now) + options.prediction_seconds
        prediction = Prediction(keys, options.affinity_seconds if lasting else wait, lasting)
        prediction.enter(target, now)
        return prediction


def _learn_from_reply(
    reservation: Reservation, decision: Decision, tokens: int, now: float
) -> None:
    target, traffic = reservation.target, decision.situation.traffic
    load, pace = target.load, traffic.pace
    traffic.note_output(tokens)
    # Other requests' prefills stall decoding, and are not the worker's slowness.
    stalled = load.prefilled_seconds - reservation.prefilled_mark
    if reservation.first_token_at is not None:
        if tokens > 1:
            kv_tokens = (reservation.kv_tokens_mark + load.tokens) / 2
            seconds = now - reservation.first_token_at
            target.speed.note_decode(
                pace, max(seconds - stalled, 0.3 * seconds), tokens - 1, kv_tokens
            )
        return
    # Without a stream there is only the total. It teaches whichever phase took most of it.
    seconds = now - reservation.opened_at
    decoding = (tokens - 1) * STEP_SECONDS * pace.decode * target.speed.decode
    if tokens < _MOSTLY_DECODE_TOKENS or decoding < reservation.seconds:
        if decision.work:
            own = min(seconds, now - load.prefill_since) - min(decoding, 0.5 * seconds)
            was_idle = load.prefill_since <= reservation.opened_at
            target.speed.note_prefill(pace, own, decision.work, was_idle)
            if not load.awaiting:
                load.prefill_since = now
    else:
        rest = seconds - stalled - (reservation.due_at - reservation.opened_at)
        target.speed.note_decode(pace, max(rest, 0.3 * seconds), tokens - 1, load.tokens)
