"""The workers that serve one name, laid out for a decision."""

from indexer import Index, Matcher
from router.fleet.load.traffic import Traffic
from router.fleet.worker import Worker

_RESTING_STATES = ("paused", "sleeping", "warming")


class Model:
    """The targets that serve one name, by role. The fleet builds it anew when they change."""

    def __init__(self, name: str, workers: list[Worker], index: Index, traffic: Traffic) -> None:
        self.name = name
        self.workers = workers
        self.traffic = traffic
        self.base = workers[0].model or name
        self.adapter = name if name in workers[0].adapters else workers[0].adapter_names.get(name)
        lengths = {w.max_model_len for w in workers if w.facts and not w.spec.draining}
        self.context_lengths = sorted(n or 2**62 for n in lengths)
        self.longest_context = self.context_lengths[-1] if len(lengths) > 1 else 0
        """The longest `max_model_len` of its workers, or 0 if they do not differ."""
        by_worker = {worker: worker.targets for worker in workers}
        self.targets = [target for targets in by_worker.values() for target in targets]
        self.pinned = {worker for worker, targets in by_worker.items() if len(targets) > 1}
        self.matcher = Matcher(index, (target.index for target in self.targets))
        self.shape = self.matcher.shapes[0]  # Shapes are sorted, so this has the smallest blocks.
        ready = [target for target in self.targets if target.worker.state == "ready"]
        self.prefillers = [target for target in ready if target.worker.role == "prefill"]
        self.servers = [target for target in ready if target.worker.role != "prefill"] or [
            target  # A cold worker is better than none.
            for target in self.targets
            if target.worker.state == "warming" and target.worker.role != "prefill"
        ]
        self.resting = [t for t in self.targets if t.worker.state in _RESTING_STATES]
        """Those that will serve again without a restart, and so are worth waiting for."""
        self.sources = [target for target in self.targets if target.worker.peer_group]
        """Those that peers may pull from, which includes the draining ones."""
        self.lacks_urls = not all(worker.spec.url for worker in workers)
        self.has_pairs = any(worker.needs_prefiller for worker in workers)
        self.split_apis = {api for worker in workers for api in worker.engine.split_apis}
        self.base_needs_slot = any(
            w.engine.base_takes_slot and 0 < w.adapter_slots <= len(w.adapters) for w in workers
        )
        """Whether adapters can keep a request for the base model waiting."""
        for target in self.targets:
            target.load.adapters.count = target.worker.adapter_slots
            target.load.adapters.includes_base = target.worker.engine.base_takes_slot
            target.load.context_tokens = target.worker.max_model_len or 2**62
            target.load.capacity_tokens = target.worker.capacity_tokens or 2**62
