"""`kvrouter drain`."""

import asyncio
import time
from urllib.parse import quote

from rich.console import Console

from api.commands.remote import Json, RemoteRouter, RouterRefused, describe_handover, plain

_POLL_SECONDS = 0.5
_LOG_SECONDS = 5.0
_OUTAGE_SECONDS = 30.0


async def drain(router: RemoteRouter, id: str, *, undo: bool, wait_seconds: float | None) -> bool:
    """Return False if the worker still could not be stopped after `wait_seconds`."""
    console = Console(highlight=False, soft_wrap=True)
    path = f"/v1/workers/{quote(id, safe='')}"
    await router.call("GET", path)  # A PUT to a mistyped id would try to create a worker.
    worker = await router.call("PUT", path, {"draining": not undo})
    if undo and worker["draining"]:
        raise RouterRefused(f"{id} goes on draining, since discovery says so. Check its Pod.")
    if undo:
        console.print(plain(f"{id} is {worker['state']}."))
        return True
    if wait_seconds is None:
        console.print(plain(describe_handover(worker)))
        return True
    return await _wait(router, path, worker, wait_seconds, console)


async def _wait(
    router: RemoteRouter, path: str, worker: Json, seconds: float, console: Console
) -> bool:
    """A terminal gets one line that changes, and a log gets a line every few seconds."""
    began = answered_at = logged_at = time.monotonic()
    if not (console.is_terminal or worker["handover"]["can_stop"]):
        console.print(plain(describe_handover(worker)))
    with console.status(plain(describe_handover(worker))) as line:
        while not worker["handover"]["can_stop"] and time.monotonic() - began < seconds:
            await asyncio.sleep(_POLL_SECONDS)
            now = time.monotonic()
            try:
                worker, answered_at = await router.call("GET", path), now
            except RouterRefused as error:
                if error.status == 404:
                    console.print(plain(f"{worker['id']} is gone."))
                    return True
                if now - answered_at > _OUTAGE_SECONDS:  # The router may only be restarting.
                    raise
            if not worker["draining"]:
                raise RouterRefused(f"{worker['id']} is no longer draining, so do not stop it.")
            line.update(plain(describe_handover(worker)))
            is_due = now - logged_at >= _LOG_SECONDS and not worker["handover"]["can_stop"]
            if is_due and not console.is_terminal:
                console.print(plain(describe_handover(worker)))
                logged_at = now
    can_stop: bool = worker["handover"]["can_stop"]
    ending = "" if can_stop else f" Gave up waiting after {seconds:g} s."
    console.print(plain(describe_handover(worker) + ending))
    return can_stop
