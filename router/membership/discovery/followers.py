"""Leaves out those Pods of a multi-node engine that only help their leader.

A follower's labels and its readiness do not tell. With data parallelism across nodes, each may run
a server of its own, so a follower is a worker once it answers as one.
"""

import asyncio

from router.engines.client import CallFailed, WorkerClient, new_http_session
from router.engines.probe import list_models
from router.membership.discovery.source import Found

_ANSWER_SECONDS = 2.0
_ASKED_AT_ONCE = 64


class FollowerCheck:
    """Owns the knowledge of which followers have a server."""

    def __init__(self) -> None:
        self._serving: set[tuple[str, str | None]] = set()

    def workers_among(self, found: list[Found]) -> list[Found]:
        self._serving &= set(map(_name, found))
        return [one for one in found if not self._is_silent(one)]

    async def ask(self, found: list[Found]) -> bool:
        """Return whether any has begun to serve."""
        silent = [one for one in found if self._is_silent(one) and not one.spec.draining]
        if not silent:
            return False
        turns = asyncio.Semaphore(_ASKED_AT_ONCE)
        async with new_http_session() as http:
            clients = (WorkerClient(http, one.spec.url or "", None) for one in silent)
            answers = await asyncio.gather(*(_serves(client, turns) for client in clients))
        self._serving |= {_name(one) for one, serves in zip(silent, answers, strict=True) if serves}
        return any(answers)

    def _is_silent(self, one: Found) -> bool:
        return one.is_follower and _name(one) not in self._serving


def _name(one: Found) -> tuple[str, str | None]:
    return one.spec.name, one.spec.url


async def _serves(client: WorkerClient, turns: asyncio.Semaphore) -> bool:
    try:
        async with turns, asyncio.timeout(_ANSWER_SECONDS):
            return bool((await list_models(client)).names)
    except CallFailed as error:
        return error.is_refusal  # Only a server asks for a key.
    except TimeoutError:
        return False
