"""Lets a caller of `/v1/route` wait its turn, as a proxied request does."""

import asyncio
import time

from api.http.call import Call
from api.http.channel import ClientWatch
from router.core.errors import RouterError
from router.policy.decision import Question
from router.scheduling.scheduler import Scheduler
from router.scheduling.submission import Assignment, Submission


async def reserve_in_turn(scheduler: Scheduler, question: Question, call: Call) -> Assignment:
    """A caller that leaves gives up its place, and any reservation that it never learnt of."""
    outcomes: asyncio.Queue[Assignment | RouterError] = asyncio.Queue(1)
    submission = Submission(question, watched=True, deliver=outcomes.put_nowait, expires=True)
    with ClientWatch(call.channel):
        now = time.monotonic()
        if assignment := scheduler.submit(submission, now):
            return assignment
        call.record.held_since = now
        try:
            outcome = await outcomes.get()
        except asyncio.CancelledError:
            scheduler.cancel(submission, time.monotonic())
            if not outcomes.empty() and isinstance(unseen := outcomes.get_nowait(), Assignment):
                scheduler.release(unseen.reservation, time.monotonic(), failed=True)
            raise
    if isinstance(outcome, RouterError):
        raise outcome
    return outcome
