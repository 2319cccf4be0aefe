"""Which workers there should be: those configured or discovered, amended by those registered."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ValidationError

from router.errors import BadInput, Duplicate, explained, quoted
from router.fleet.spec import WorkerSpec
from router.fleet.worker import IDENTITY_FIELDS, Worker, identity_of
from router.membership.discovery import Found
from router.membership.peer_records import registered_fields, worker_of, write_with_peer
from router.membership.supervisor import Supervisor
from router.state.records import Change, Records, microseconds

log = logging.getLogger(__name__)
_FIRST_PROBE_SECONDS = 2.0
Fields = dict[str, Any]


class _Listed(NamedTuple):
    source: str
    found: Found
    since: int


def _fields_of(spec: WorkerSpec) -> Fields:
    return spec.model_dump(mode="json", exclude_defaults=True)


def _amendments(listed: WorkerSpec, fields: Fields) -> Fields:
    """Leave out what only repeats the worker's source, so that the source's later changes count.

    A drain stays, since it must outlast a Pod's being unready. So does the id: a record without
    fields would delete the worker.
    """
    repeated = listed.model_dump(mode="json", exclude={"id"}) | {"draining": False}
    if listed.draining:
        del repeated["draining"]
    return {k: v for k, v in fields.items() if k not in repeated or repeated[k] != v}


class WorkerRegistry:
    """Owns the list of wanted workers, and has the supervisor match it."""

    def __init__(
        self, supervisor: Supervisor, records: Records, vet: Callable[[WorkerSpec], None]
    ) -> None:
        """`vet` may refuse a registration."""
        self._supervisor = supervisor
        self._fleet = supervisor.fleet
        self._records = records
        self._vet = vet
        self._listed: dict[str, _Listed] = {}
        self.refused: dict[str, str] = {}
        """Workers that should be there and cannot be, with why."""
        records.listeners["worker"] = self._reconcile

    def publish(self, source: str, everyone: Iterable[Found]) -> None:
        now, current = microseconds(), {found.spec.name: found for found in everyone}
        for id in [
            id for id, x in self._listed.items() if x.source == source and id not in current
        ]:
            del self._listed[id]
            self._reconcile(id)
        for id, found in current.items():
            old = self._listed.get(id)
            if old is None or (old.source == source and old.found != found) or id in self.refused:
                is_same = old is not None and old.found.incarnation == found.incarnation
                self._listed[id] = _Listed(source, found, old.since if old and is_same else now)
                self._reconcile(id)

    async def find(self, id: str) -> Worker:
        """Get a worker, even one that another replica registered a moment ago."""
        if id not in self._fleet.workers:
            await self._records.refresh()
        return self._fleet.worker(id)

    async def create(self, spec: WorkerSpec) -> Worker:
        def change() -> Change:
            twin = next(
                (w for w in self._fleet.workers.values() if spec.url and w.spec.url == spec.url),
                None,
            )
            if spec.name in self._fleet.workers or (twin and not spec.id):
                taken = spec.name if spec.name in self._fleet.workers or not twin else twin.id
                raise Duplicate(
                    "worker_exists", f"The worker {quoted(taken)} exists. PUT changes it."
                )
            self._check(spec)
            return Change(_fields_of(spec))

        await write_with_peer(self._records, spec.name, change)
        return await self._await_start(spec.name, undo=True)

    async def update(
        self, id: str, amend: Callable[[Worker | None], Fields]
    ) -> tuple[Worker, bool]:
        """Fields that `amend` leaves out stay as they are. Return whether the worker is new."""
        is_new = False

        def change() -> Change:
            nonlocal is_new
            worker, record = self._fleet.workers.get(id), self._records.get("worker", id)
            is_new, fields = worker is None, amend(worker) | {"id": id}
            try:
                spec = WorkerSpec.model_validate(
                    (_fields_of(worker.spec) if worker else {}) | fields
                )
            except ValidationError as error:
                raise BadInput("bad_worker", explained(error.errors())) from None
            self._check(spec)
            is_registered = record is not None and record.fields is not None and not record.overlay
            # A change that is later undone must not bring back the index stored before it.
            renews = worker is not None and identity_of(worker.spec, "") != identity_of(spec, "")
            if worker and id in self._listed and not is_registered:
                earlier = registered_fields(self._records, id)
                overlay = _amendments(self._listed[id].found.spec, earlier | fields)
                # A first amendment cannot undo one, and older releases know no renewed overlay.
                return Change(overlay, True, renews and bool(IDENTITY_FIELDS & {*earlier}))
            return Change(_fields_of(spec), renews=renews)

        await write_with_peer(self._records, id, change)
        return await self._await_start(id, undo=is_new), is_new

    async def delete(self, id: str) -> None:
        def change() -> Change:
            self._fleet.worker(id)
            return Change(None)

        await write_with_peer(self._records, id, change)

    def _check(self, spec: WorkerSpec) -> None:
        self._vet(spec)
        own = self._fleet.workers.get(spec.name)
        wanted = {0, *(source.rank or 0 for source in spec.sources([]))}
        more = len(wanted - set(own.streams.by_rank if own else ()))
        if len(self._fleet.index.ranks) + more > self._fleet.max_ranks:
            raise BadInput(
                "too_many_ranks",
                f"That would pass the limit of {self._fleet.max_ranks} ranks. Raise max_ranks.",
            )

    async def _await_start(self, id: str, undo: bool) -> Worker:
        """Wait for the first probe, so that a live engine serves once the caller is answered."""
        worker = self._fleet.worker(id)
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_PROBE_SECONDS):
                await self._supervisor.monitor(worker).tried.wait()
        if undo and worker.spec.events and (why := worker.notices.get("bad_endpoint")):
            await self.delete(id)
            raise BadInput("bad_endpoint", why)
        return worker

    def _reconcile(self, id: str) -> None:
        id = worker_of(id)
        self.refused.pop(id, None)
        try:
            if wanted := self._wanted(id):
                self._supervisor.put(wanted.spec, wanted.incarnation)
                self._fleet.workers[id].is_unready = wanted.is_unready
            else:
                self._supervisor.remove(id)
        except ValueError as error:
            why = explained(error.errors()) if isinstance(error, ValidationError) else str(error)
            self.refused[id] = f"The worker {quoted(id)} is left out. {why}"
            log.error("%s", self.refused[id])

    def _wanted(self, id: str) -> Found | None:
        record, listed = self._records.get("worker", id), self._listed.get(id)
        registered = registered_fields(self._records, id)
        if record and record.fields is not None and not record.overlay:
            return Found(WorkerSpec.model_validate(registered), str(record.created))
        # A deletion hides a listed worker only until it is next listed anew, as at a restart.
        if listed is None or (record and record.fields is None and record.stamp > listed.since):
            return None
        spec, incarnation, is_unready, _ = listed.found
        if record and record.fields:
            incarnation += f"/{record.created}" if record.renewed else ""
            is_unready &= not record.fields.get("draining")
            fields = _fields_of(spec) | registered
            spec = WorkerSpec.model_validate(
                fields
                | ({"draining": True} if spec.draining and listed.source != "settings" else {})
            )
        return Found(spec, incarnation, is_unready)
