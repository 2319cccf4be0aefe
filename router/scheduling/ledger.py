"""The load that decisions add, each part of it released exactly once."""

import itertools
import math
import secrets
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

from indexer.kernel.packed import HASH_BYTES, hashes_in
from indexer.keys.prompt import Prompt
from router.config.options import RouterOptions
from router.core.errors import NotFound, Overloaded
from router.fleet.fleet import Fleet
from router.fleet.worker import Target
from router.load.speed import STEP_SECONDS
from router.policy.decision import Decision
from router.policy.shortlist import LARGE_FLEET
from router.scheduling.reservation import (
    Prediction,
    Reservation,
    learn_from_first_token,
    learn_from_reply,
)

__all__ = ["Ledger", "Peers", "Prediction", "Reservation"]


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
        self._leases: dict[str, float] = {}
        self._numbers = itertools.count()

    def charge(self, decision: Decision, now: float) -> None:
        """For a caller that will not report back: only the prefill, which drains by itself."""
        leg = decision.prefill or decision
        target, prompt = leg.target, leg.context.prompt
        block_size = target.index.shape.block_size
        leg.context.traffic.turn += 1
        if target.index.healer:
            _offer_to_healer(target, prompt, now)
        if leg.overlap_tokens and prompt.reusable - leg.overlap_tokens < block_size:
            return
        seconds, prediction = leg.seconds, None
        self._note(
            decision, seconds, hash(prompt.tokens[-256:] or prompt.keys(target.index.shape)), now
        )
        target.load.add_unwatched(seconds, now)
        if not target.stream.batches:
            if prompt.length > block_size:
                target.silence.note_request(0, now)
            if not target.worker.hears_events(target, now):
                prediction = self._predict(leg, now)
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
        leg = decision.prefill or decision
        leg.context.traffic.turn += 1
        self._note(decision, leg.seconds, None, now)
        # A reservation that a caller holds is a capability, so its id cannot be guessed.
        id = f"{self.replica}-{secrets.token_hex(12) if expires else next(self._numbers)}"
        reservation = self._open_own(id, decision, now, watched)
        if decision.prefill:
            # The proxy always sees a prefill end. A caller with a reservation may never say.
            lease = self._open_own(f"{id}-prefill", leg, now, watched or not expires)
            reservation.lease = lease
            wait = leg.target.load.backlog(now)
            self._leases[lease.id] = (
                now + wait + self._options.lease_seconds if expires else math.inf
            )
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
        load, decision = reservation.target.load, reservation.decision
        if decision:
            learn_from_first_token(reservation, decision, now)
        if reservation.watched:
            load.remove_awaited(reservation.seconds)
            load.prefilled_seconds += min(now - load.prefill_since, 2 * reservation.seconds)
        else:
            load.remove_unwatched(reservation.seconds, reservation.due_at, now)
        load.prefill_since = now
        if reservation.id in self._leases:
            self._leases[reservation.id] = now + self._options.lease_seconds
        reservation.first_token_at = now
        reservation.prefilled_mark, reservation.kv_tokens_mark = load.prefilled_seconds, load.tokens
        if self.peers and tell:
            self.peers.started(reservation.id)
        if lease := reservation.lease:
            self.first_token(lease, now)
            self.close(lease, now)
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
        self._leases.pop(reservation.id, None)
        target, load = reservation.target, reservation.target.load
        if output_tokens and reservation.decision:
            learn_from_reply(reservation, reservation.decision, output_tokens, now)
        load.remove_request(reservation.tokens)
        if reservation.first_token_at is None:
            if reservation.watched:
                load.remove_awaited(reservation.seconds)
            else:
                load.remove_unwatched(reservation.seconds, reservation.due_at, now)
        if failed and reservation.prediction and not target.worker.removed:
            target.index.predictions.withdraw(hashes_in(reservation.prediction.keys)[-1])
        if self.peers and tell:
            self.peers.closed(reservation.id, failed)
        if lease := reservation.lease:
            self.close(lease, now, failed=failed and lease.first_token_at is None)
        self.on_freed()

    def expire(self, now: float) -> None:
        while next(iter(self._expiring.values()), math.inf) <= now:
            self.expired += 1
            self.close(self.open[next(iter(self._expiring))], now)
        for id in [id for id, ends_at in self._leases.items() if ends_at <= now]:
            if lease := self.open.get(id):
                self.expired += 1
                self.close(lease, now)

    def _open_own(self, id: str, decision: Decision, now: float, watched: bool) -> Reservation:
        tokens = decision.context.prompt.length
        reservation = Reservation(
            id, decision.target, tokens, decision.seconds, watched, now, decision
        )
        self.enter(reservation, now)
        if decision.target.index.healer:
            _offer_to_healer(decision.target, decision.context.prompt, now)
        reservation.prediction = self._predict(decision, now)
        if self.peers:
            self.peers.opened(reservation)
        return reservation

    def _note(self, decision: Decision, seconds: float, question: int | None, now: float) -> None:
        """`question` names the prompt of a plain question, which may only have been asked again."""
        context, leg = decision.context, decision.prefill or decision
        traffic, length, load = context.traffic, context.prompt.length, leg.target.load
        load.turn = traffic.turn
        traffic.note_prompt(length, length - leg.overlap_tokens)
        if context.best_tokens:
            decoding = traffic.output_tokens * STEP_SECONDS * traffic.pace.decode
            until = now + load.backlog(now) + seconds + decoding
            traffic.note_use(context.best_key, question, now, until)
        if len(self._fleet.index.ranks) > LARGE_FLEET and (
            shortlist := self._fleet.model(decision.model).shortlist
        ):
            shortlist.note_chosen(decision.target)

    def _predict(self, decision: Decision, now: float) -> Prediction | None:
        target, prompt, options = decision.target, decision.context.prompt, self._options
        shape = target.index.shape
        lasting = not (prompt.exact and target.worker.hears_events(target, now))
        keys = prompt.keys(shape)
        if not lasting:  # what events already vouch for needs no prediction
            on_gpu = decision.context.matches.get(target.index.id, (0,))[0]
            keys = keys[on_gpu // shape.block_size * HASH_BYTES :]
        if not keys:
            return None
        wait = target.load.backlog(now) + options.prediction_seconds
        prediction = Prediction(keys, options.affinity_seconds if lasting else wait, lasting)
        prediction.enter(target, now)
        return prediction


def _offer_to_healer(target: Target, prompt: Prompt, now: float) -> None:
    worker, healer = target.worker, target.index.healer
    if (
        healer
        and prompt.exact
        and (target.stream.batches or worker.followers or not worker.spec.url)
    ):
        healer.note_routed(prompt, now)
