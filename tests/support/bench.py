"""A fleet without sockets, driven with explicit time."""

import itertools

from indexer.blocks.index import Index
from indexer.events.model import Batch, Removed, Stored
from indexer.kernel.packed import pack_hashes, pack_tokens
from indexer.keys.prompt import Prompt
from router.config.options import RouterOptions
from router.fleet.fleet import Fleet
from router.fleet.spec import WorkerSpec
from router.policy.decision import Question
from router.scheduling.chooser import Chooser
from router.scheduling.scheduler import Scheduler
from router.scheduling.submission import Submission
from router.telemetry.history import DecisionHistory

BLOCK = 16


class Bench:
    def __init__(self, workers="abcd", **options):
        self.options = RouterOptions(**options)
        self.now = 100.0
        self.fleet = Fleet(Index())
        self.history = DecisionHistory(self.fleet)
        self.use(Chooser(self.fleet, self.options.policy))
        self._tokens, self._hashes = itertools.count(1), itertools.count(1)
        for id in workers:
            self.add(id)

    def use(self, chooser):
        self.chooser = chooser
        self.scheduler = Scheduler(chooser, self.history, self.options)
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
        self.scheduler.charge(decision, self.now)
        self.now += 0.001
        return decision.target.worker.id

    def reserve(self, tokens, on=None, watched=True, expires=False, **options):
        question = self.question(tokens, bound_to=on, **options)
        submission = Submission(question, watched, expires=expires)
        return self.scheduler.submit(submission, self.now).reservation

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
            (load.requests, load.tokens, load.distinct_tokens, load.awaiting, load.unstarted)
            == (0,) * 5
            and load.backlog(self.now) < 1e-9
            for load in loads
        )
