"""The workers there are, and the models that they serve."""

from collections.abc import Callable

from indexer import Index
from router.errors import NotFound, RouterError, Unavailable, quoted
from router.fleet.load.traffic import Traffic
from router.fleet.model import Model
from router.fleet.model_lists import ModelLists
from router.fleet.spec import WorkerSpec
from router.fleet.worker import Target, Worker


class Fleet:
    """Owns the workers, and finds those that serve a model, alias or adapter."""

    def __init__(self, index: Index, max_ranks: int = 4096) -> None:
        self.index = index
        self.max_ranks = max_ranks
        self.workers: dict[str, Worker] = {}
        self.model_lists = ModelLists(self.workers)
        self.unread_sources: Callable[[], list[str]] = list
        """Names the lists of workers that have not been read yet, so that more may be there."""
        self._serving: dict[str, list[Worker]] = {}
        self._names: dict[str, None] = {}
        self._models: dict[str, Model] = {}
        self._reachable: dict[str, list[Target]] = {}
        self._traffic: dict[str, Traffic] = {}
        self._layout = -1
        self.avoids_until = 0.0
        """Until then some worker is avoided. It spares decisions a look at each one."""

    def add(self, spec: WorkerSpec, created: str = "") -> Worker:
        worker = self.workers[spec.name] = Worker(spec, created, self.index, self.max_ranks)
        return worker

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.id]
        worker.removed = True
        worker.streams.close()

    def worker(self, id: str) -> Worker:
        if id not in self.workers:
            raise NotFound(
                "worker_not_found",
                f"No worker has the id {quoted(id)}. GET /v1/workers lists them.",
            )
        return self.workers[id]

    @property
    def names(self) -> list[str]:
        """The names that work in a request. An SGLang adapter's bare name is not among them."""
        self._refresh()
        return list(self._names)

    def serves(self, name: str) -> bool:
        self._refresh()
        return name in self._serving

    def model(self, name: str) -> Model:
        if self._layout != self.index.layout:  # This runs several times for each request.
            self._refresh()
        model = self._models.get(name)
        if model is None:
            if name not in self._serving:
                raise self._unknown(name)
            workers = self._serving[name]
            traffic = self._traffic.setdefault(workers[0].model or name, Traffic())
            model = self._models[name] = Model(name, workers, self.index, traffic)
        return model

    def model_with_adapter(self, name: str, lora_name: str | None) -> Model:
        """Narrows the choice to the workers that have the adapter, where any says that it has."""
        model = self.model(name)
        if lora_name in self._serving and (adapted := self.model(lora_name or name)).adapter:
            return adapted if adapted.base == model.base else model
        return model

    def reachable_from(self, model: Model) -> list[Target]:
        """Its ready targets, and those of other models that share an alias or adapter with it."""
        self._refresh()
        if model.name not in self._reachable:
            names = {name for w in model.workers for name in (*w.names, *w.adapter_names)}
            sharing = {worker for name in names for worker in self._serving.get(name, ())}
            others = [w for w in sharing.difference(model.workers) if w.state == "ready"]
            targets = [target for worker in others for target in worker.targets]
            self._reachable[model.name] = [*model.servers, *model.prefillers, *targets]
        return self._reachable[model.name]

    def base_models(self) -> list[Model]:
        names = dict.fromkeys(worker.model for worker in self.workers.values())
        return [self.model(name) for name in names if name]

    def sole_model(self) -> Model | None:
        models = self.base_models()
        return models[0] if len(models) == 1 else None

    def _refresh(self) -> None:
        if self._layout == self.index.layout:
            return
        self._layout = self.index.layout
        self._models = {}
        self._reachable = {}
        self._serving = {}
        self._names = {}
        for worker in self.workers.values():
            working = dict.fromkeys([*worker.names, *worker.adapter_names])
            self._names |= working
            for name in working | dict.fromkeys(worker.adapters):
                self._serving.setdefault(name, []).append(worker)
        self._traffic = {name: t for name, t in self._traffic.items() if name in self._serving}

    def _unknown(self, name: str) -> RouterError:
        """Clients retry a 503 but not a 404, so a model is not found only once all is known."""
        known = ", ".join(list(self._names)[:20]) or "none; add a worker first"
        silent = [w.id for w in self.workers.values() if not w.names and not w.spec.draining]
        if unheard := [*self.unread_sources(), *silent]:
            return Unavailable(
                "no_worker",
                f"No worker is known to serve {quoted(name)}, but there is no answer yet from "
                f"{', '.join(unheard[:5])}. `kvrouter status` shows why."
                + (f" Models so far: {known}." if self._serving else ""),
            )
        return NotFound(
            "model_not_found", f"No worker serves the model {quoted(name)}. Models: {known}."
        )
