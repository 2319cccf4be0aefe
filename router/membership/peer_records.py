"""Stores a worker's `peer` in a record of its own, beside the worker's.

Earlier releases leave out a worker whose fields they do not know, and drop a record's unknown parts
when they change it. They do keep an overlay for a worker that is not there, and never touch it.
"""

from collections.abc import Callable
from typing import Any

from router.state.records import Change, Record, Records

_PREFIX = " peer/"  # No worker's id starts with a space.


def worker_of(record_id: str) -> str:
    """The id of the worker that a record of either sort is about."""
    return record_id.removeprefix(_PREFIX)


def registered_fields(records: Records, id: str) -> dict[str, Any]:
    """The fields of a worker's record, with its `peer` among them if one was given."""
    own, beside = records.get("worker", id), records.get("worker", _PREFIX + id)
    if own is None or own.fields is None:
        return {}
    # An earlier release may have deleted the worker, and registered another under its id.
    if beside and beside.fields and beside.fields.get("of") == own.created:
        return own.fields | {"peer": beside.fields.get("peer")}
    return own.fields


async def write_with_peer(records: Records, id: str, change: Callable[[], Change]) -> None:
    """Write a worker's record, and then its `peer` if that has changed."""
    before = after = dict[str, Any]()

    def without_peer() -> Change:
        nonlocal before, after
        whole, own = change(), records.get("worker", id)
        before = _peer_in(registered_fields(records, id), own)
        after = _peer_in(whole.fields or {}, None)
        rest = whole.fields and {k: v for k, v in whole.fields.items() if k != "peer"}
        return whole._replace(fields=rest)

    await records.write("worker", id, without_peer)
    after = _peer_in(after, records.get("worker", id))
    if after != before:
        await records.write("worker", _PREFIX + id, lambda: Change(after or None, overlay=True))


def _peer_in(fields: dict[str, Any], own: Record | None) -> dict[str, Any]:
    """The fields of the record that stands beside the worker's `own`."""
    return {"peer": fields["peer"], "of": own and own.created} if "peer" in fields else {}
