"""How long a pass over held requests stops the event loop: python -m benchmarks.holding

512 workers are all backed up, and 4,096 requests of 8,192 tokens wait. Times are CPU times.
"""

import itertools
import statistics
import time
from array import array

from indexer.blocks.index import Index
from indexer.keys.prompt import Prompt
from router.engines.apis import COMPLETIONS
from router.fleet.fleet import Fleet
from router.fleet.spec import WorkerSpec
from router.options import RouterOptions
from router.requests.parsed import ParsedRequest
from router.requests.request import Request, RequestDependencies
from router.requests.responses.homes import ResponseHomes
from router.scheduling.chooser import Chooser
from router.scheduling.decision import Question
from router.scheduling.history import DecisionHistory
from router.scheduling.scheduler import Scheduler

_WORKERS = 512
_HELD = 4096
_TOKENS = 8192
_PASSES = 30


def full_scheduler(admission):
    fleet = Fleet(Index())
    for number in range(_WORKERS):
        fleet.add(WorkerSpec(id=str(number), model="m", capacity_tokens=400_000))
    options = RouterOptions(admission=admission)
    history = DecisionHistory(fleet)
    scheduler = Scheduler(Chooser(fleet, "balanced"), history, options)
    parts = RequestDependencies(scheduler, fleet, history, ResponseHomes())
    scheduler.tick(0.0)
    for number in itertools.count():
        if scheduler.queue.size == _HELD:
            break
        question = Question("m", Prompt((array("I", [number]) * _TOKENS).tobytes()))
        parsed = ParsedRequest(COMPLETIONS, question, streams=True)
        Request(parts, parsed, 0.0, max_wait_seconds=600).submit(0.0)
    traffic = fleet.model("m").traffic
    traffic.returns.are_common = admission
    traffic.crowded_at = traffic.session_lost_at = 0.0
    return scheduler


def pass_times(scheduler, freed, start):
    """`freed` workers end their requests before each pass."""
    for number in range(_PASSES):
        now = start + 0.001 * number
        for reservation in list(itertools.islice(scheduler.ledger.open.values(), freed)):
            scheduler.ledger.close(reservation, now)
        scheduler.next_wake = now
        began = time.process_time()
        scheduler.tick(now)
        yield 1000 * (time.process_time() - began)


def main():
    for admission in (False, True):
        scheduler = full_scheduler(admission)
        for step, freed in enumerate((0, 1, _WORKERS)):
            times = list(pass_times(scheduler, freed, step * 0.001 * _PASSES))
            print(
                f"admission {'on ' if admission else 'off'}, {freed:3} workers freed: "
                f"median {statistics.median(times):.1f} ms, longest {max(times):.1f} ms"
            )


if __name__ == "__main__":
    main()
