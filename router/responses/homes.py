"""Where each Responses API reply was made: only that worker can continue it."""

from collections import OrderedDict
from collections.abc import Callable

MAX_RESPONSES = 100_000


class ResponseHomes:
    def __init__(self) -> None:
        self._workers: OrderedDict[str, str] = OrderedDict()
        self.unknown = 0
        self.on_noted: Callable[[str, str], None] = lambda id, worker: None

    def note(self, id: str, worker: str, *, tell: bool = True) -> None:
        self._workers[id] = worker
        if len(self._workers) > MAX_RESPONSES:
            self._workers.popitem(last=False)
        if tell:
            self.on_noted(id, worker)

    def worker_of(self, id: str) -> str | None:
        worker = self._workers.get(id)
        self.unknown += worker is None
        return worker
