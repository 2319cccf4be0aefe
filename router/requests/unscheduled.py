"""Picks workers for requests that do not run the model. These add no load, and are never held."""

import random

from router.errors import Unavailable, quoted
from router.fleet.fleet import Fleet
from router.fleet.model import Model
from router.fleet.worker import Worker
from router.requests.responses.homes import ResponseHomes, is_path_safe, no_such_response
from router.scheduling.candidates import home_unavailable

_ATTEMPTS = 3


def tokenizing_workers(model: Model) -> list[Worker]:
    """The workers to try in turn. Any will do, but one that is in service is better."""
    able = [worker for worker in model.workers if worker.client and worker.health.up]
    able = [worker for worker in able if worker.state == "ready"] or able
    if not able:
        raise Unavailable("no_worker", f"No worker of {quoted(model.name)} is answering now.")
    return random.sample(able, min(len(able), _ATTEMPTS))


async def home_worker(fleet: Fleet, homes: ResponseHomes, response_id: str, owner: str) -> Worker:
    """The worker that stores a response. It is asked even while it drains."""
    home = await homes.worker_of(response_id, owner) if is_path_safe(response_id) else None
    if home is None:
        raise no_such_response(response_id)
    worker = fleet.workers.get(home)
    if worker is None or worker.client is None:
        raise home_unavailable(home, "no longer a worker")
    return worker
