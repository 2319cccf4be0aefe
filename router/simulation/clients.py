"""How a simulated client uses the router."""

import math
from typing import NamedTuple

from indexer.kernel import xxh3
from router.simulation.workload import Arrival


class Client(NamedTuple):
    streams: bool = True
    asks: bool = False
    """It asks a plain `/v1/route` question, and sends the request to the worker itself."""
    give_up_seconds: float = math.inf
    """It leaves if it has had no part of its reply by then, and acts as after a refusal."""


class ClientMix(NamedTuple):
    """Shares of the requests. Each request is drawn alike under every policy."""

    unstreamed_share: float = 0.0
    question_share: float = 0.0
    give_up_seconds: float = math.inf

    def client_of(self, arrival: Arrival) -> Client:
        name = f"{arrival.user} {arrival.length} {arrival.output}".encode() + arrival.keys[-8:]
        return Client(
            xxh3(name, 1) / 2**64 >= self.unstreamed_share,
            xxh3(name, 2) / 2**64 < self.question_share,
            self.give_up_seconds,
        )
