"""A fleet without sockets, driven with explicit time."""

import itertools

from indexer.blocks.index import Index
from indexer.events.model import Batch, Removed, Stored
from indexer.kernel.packed import pack_hashes, pack_tokens
from indexer.keys.prompt import Prompt
from router.engines.apis import COMPLETIONS
from router.engines.gauges import Gauges
from router.engines.usage import Usage
from router.fleet.fleet import Fleet
from router.fleet.readings import note_reading
from router.fleet.spec import WorkerSpec
from router.options import RouterOptions
from router.requests.parsed import ParsedRequest
from router.requests.request import Request, RequestDependencies
from router.requests.responses.homes import ResponseHomes
from router.scheduling.chooser import Chooser
from router.scheduling.decision import Question
from router.scheduling.history import DecisionHistory
from router.scheduling.scheduler import Scheduler
from router.scheduling.tenant import DEFAULT_TENANT

BLOCK = 16


class Bench:
    def __init__(self, workers="abcd", **options):
        self.options = RouterOptions(**options)
        self.now = 100.0
        self.fleet = Fleet(Index())
        self.history = DecisionHistory(self.fleet)
        self.use(Chooser(self.fleet, self.options.policy))
        self._tokens, self._hashes = itertools.count(1), itertools.count(1)
        self.owners = {}
        for id in workers:
            self.add(id)

    def use(self, chooser):
        self.chooser = chooser
        self.scheduler = Scheduler(chooser, self.history, self.options)
        self.ledger = self.scheduler.ledger
        self.parts = RequestDependencies(self.scheduler, self.fleet, self.history, ResponseHomes())
        self.scheduler.tick(self.now)

    def add(self, id, **fields):
        return self.fleet.add(WorkerSpec(id=id, model="m", **fields))

    def target(self, id):
        return self.fleet.worker(id).target(0)

    def fresh(self, count):
        """Tokens that no other prompt has."""
        return list(itertools.islice(self._tokens, count))

    def store(self, id, tokens, medium=None):
        hashes = pack_hashes(itertools.islice(self._hashes, len(tokens) // BLOCK))
        whole = pack_tokens(tokens[: len(tokens) // BLOCK * BLOCK])
        self._apply(id, Stored(hashes, None, whole, BLOCK, dense=True, medium=medium))
        return hashes

    def evict(self, id, hashes):
        self._apply(id, Removed(hashes))

    def _apply(self, id, event):
        stream = self.target(id).stream
        assert stream.apply(Batch([event]), stream.next_seq, self.now).applied

    def question(self, tokens, model="m", **options):
        return Question(model, Prompt(pack_tokens(tokens)), **options)

    def decide(self, tokens, explain=False, **options):
        return self.chooser.decide(self.question(tokens, **options), self.now, explain=explain)

    def costs(self, tokens):
        costs = self.decide(tokens, explain=True).costs
        return {target.worker.id: terms for target, terms in costs.items()}

    def ask(self, tokens, **options):
        """A plain question, as a caller in a tight loop sends it."""
        decision = self.decide(tokens, **options)
        self.scheduler.note_question(options.get("tenant", DEFAULT_TENANT), decision, self.now)
        self.now += 0.001
        return decision.target.worker.id

    def request(self, tokens, api=COMPLETIONS, streams=True, wait=None, expires=False, **options):
        """A request that has not been submitted. With `wait` it may be held."""
        parsed = ParsedRequest(api, self.question(tokens, **options), streams and not expires)
        return Request(self.parts, parsed, self.now, max_wait_seconds=wait, is_reserved=expires)

    def reserve(self, tokens, on=None, expires=False, **options):
        request = self.request(tokens, expires=expires, bound_to=on, **options)
        request.submit(self.now)
        if expires:
            request.hand_over()
        self.owners[request.reservation] = request
        return request.reservation

    def first_token(self, reservation):
        self.ledger.end_prefill(reservation, self.now)

    def release(self, reservation, output_tokens=None, failed=False):
        """End a request with a whole reply, or as one whose client has left before any."""
        request = self.owners[reservation]
        if not (failed or reservation.is_reserved) and reservation.id in self.ledger.open:
            request.on_reply()
            request.on_end(self.now, Usage(output_tokens=output_tokens))
        request.finish(self.now)

    def read_gauges(self, id, running=0, waiting=0, **timings):
        worker = self.fleet.worker(id)
        before, worker.gauges = worker.gauges, Gauges({0: running}, {0: waiting}, timings=timings)
        note_reading(self.fleet, worker, before, self.now)

    def send(self, tokens, **options):
        id = self.reserve(tokens, **options).target.worker.id
        self.now += 0.001
        return id

    def wait(self, seconds):
        self.now += seconds
        self.scheduler.tick(self.now)

    def is_idle(self):
        loads = [worker.target(0).load for worker in self.fleet.workers.values()]
        return not self.scheduler.ledger.open and all(
            (load.requests, load.tokens, load.distinct_tokens, load.has_queue) == (0, 0, 0, False)
            and load.backlog.seconds(self.now) < 1e-9
            for load in loads
        )
