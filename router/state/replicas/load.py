"""Mirrors the other replicas' load and predictions into this one's ledger."""

from collections import OrderedDict
from collections.abc import Callable

from indexer.kernel import HASH_BYTES
from router.fleet.fleet import Fleet
from router.fleet.worker import Target
from router.scheduling.policy.prediction import Prediction
from router.scheduling.reservation import Reservation
from router.scheduling.scheduler import Scheduler
from router.state.replicas.messages import Closed, Listing, Message, Opened, Started, UntrackedLoad

DEAD_AFTER_SECONDS = 5.0
_MAX_REMEMBERED_ENDS = 50_000


def _owner_of(id: str) -> str:
    return id.partition("-")[0]


def _describe(reservation: Reservation, prediction: Prediction | None) -> Opened:
    target = reservation.target
    return Opened(
        reservation.id,
        target.worker.id,
        target.rank,
        reservation.tokens,
        reservation.seconds,
        reservation.is_watched,
        reservation.prefilled_at is not None,
        prediction,
        reservation.sampled_keys,
        reservation.is_streamed,
        reservation.is_reserved,
        reservation.adapter,
        reservation.marks,
    )


class SharedLoad:
    """Owns the exchange of load with other replicas. It is the ledger's `Peers`."""

    def __init__(self, fleet: Fleet, scheduler: Scheduler, send: Callable[[Message], None]) -> None:
        self._fleet = fleet
        self._ledger = scheduler.ledger
        self._send = send
        self.heard_at: dict[str, float] = {}
        # A release can overtake the opening, or a listing that was already on its way.
        self._ended: OrderedDict[str, None] = OrderedDict()

    @property
    def count(self) -> int:
        return len(self.heard_at)

    def added_untracked_load(
        self, target: Target, seconds: float, prediction: Prediction | None
    ) -> None:
        self._send(UntrackedLoad(target.worker.id, target.rank, seconds, prediction))

    def opened(self, reservation: Reservation) -> None:
        self._send(_describe(reservation, reservation.prediction))

    def started(self, id: str) -> None:
        self._send(Started(id))

    def closed(self, id: str, failed: bool) -> None:
        self._note_end(id)
        self._send(Closed(id, failed))

    def may_hold(self, id: str) -> bool:
        return _owner_of(id) in self.heard_at and id not in self._ended

    def beat(self, now: float) -> None:
        own = [r for r in self._ledger.open.values() if _owner_of(r.id) == self._ledger.replica]
        self._send(Listing([_describe(reservation, None) for reservation in own]))
        for replica in [r for r, at in self.heard_at.items() if now - at > DEAD_AFTER_SECONDS]:
            del self.heard_at[replica]
            self._keep_only(replica, set(), now)

    def receive(self, replica: str, message: Message, now: float) -> None:
        is_new, self.heard_at[replica] = replica not in self.heard_at, now
        if is_new:
            self.beat(now)
        match message:
            case UntrackedLoad(worker, rank, seconds, prediction):
                if target := self._target(worker, rank):
                    target.load.note_question(seconds, now)
                    target.worker.peering.asked_elsewhere_at = now
                    if prediction:
                        prediction.enter(target, now)
            case Opened():
                self._open(message, now)
            case Started(id) if id in self._ledger.open:
                self._ledger.end_prefill(self._ledger.open[id], now, tell=False)
            case Closed(id, failed):
                self._note_end(id)
                if reservation := self._ledger.open.get(id):
                    finish = reservation.finish  # It is set if the request began at this replica.
                    self._ledger.close(reservation, now, failed=failed, tell=False)
                    if finish:
                        finish(now)
            case Listing(reservations):
                self._keep_only(replica, {opened.id for opened in reservations}, now)
                for opened in reservations:
                    self._open(opened, now)
                    if opened.id in self._ended:  # Its owner may never have heard of its end.
                        self._send(Closed(opened.id, False))

    def _target(self, id: str, rank: int) -> Target | None:
        worker = self._fleet.workers.get(id)
        return worker.target(rank) if worker and rank in worker.streams.by_rank else None

    def _open(self, opened: Opened, now: float) -> None:
        reservation = self._ledger.open.get(opened.id)
        if reservation is None:
            target = self._target(opened.worker, opened.rank)
            if target is None:
                return
            seconds = 0.0 if opened.started else opened.seconds
            reservation = Reservation(
                id=opened.id,
                target=target,
                tokens=opened.tokens,
                seconds=seconds,
                sent_at=now,
                is_watched=opened.watched,
                is_streamed=opened.streamed,
                is_reserved=opened.reserved,
                adapter=opened.adapter,
            )
            if len(opened.sampled_keys) % HASH_BYTES == 0:
                reservation.sampled_keys = opened.sampled_keys
            if len(opened.marks) % HASH_BYTES == 0:
                reservation.marks = opened.marks
            reservation.predict(opened.prediction, now)
            if opened.id in self._ended:
                return
            self._ledger.enter(reservation, now)
        if opened.started:
            self._ledger.end_prefill(reservation, now, tell=False)

    def _keep_only(self, replica: str, ids: set[str], now: float) -> None:
        for id in [id for id in self._ledger.open if id.startswith(replica) and id not in ids]:
            if id in self._ledger.open:
                self._ledger.close(self._ledger.open[id], now, tell=False)

    def _note_end(self, id: str) -> None:
        self._ended[id] = None
        if len(self._ended) > _MAX_REMEMBERED_ENDS:
            self._ended.popitem(last=False)
