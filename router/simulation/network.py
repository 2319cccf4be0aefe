"""The network over which simulated workers pull KV from each other."""

from collections import defaultdict

from router.simulation.engine import SimulatedEngine

ROUND_TRIPS_SECONDS = 0.02  # The lookup and the fetch each wait for a step of the source.


class Network:
    """Owns each worker's link, which sends one pull at a time and receives one at a time."""

    def __init__(self, gbits: float) -> None:
        self._bytes_a_second = gbits * 1e9 / 8
        self._sends_until: defaultdict[SimulatedEngine, float] = defaultdict(float)
        self._receives_until: defaultdict[SimulatedEngine, float] = defaultdict(float)

    def transfer(
        self, source: SimulatedEngine, puller: SimulatedEngine, size_bytes: int, now: float
    ) -> float:
        """Return the seconds until the bytes have arrived."""
        start = max(
            now + ROUND_TRIPS_SECONDS, self._sends_until[source], self._receives_until[puller]
        )
        end = start + size_bytes / self._bytes_a_second
        self._sends_until[source] = self._receives_until[puller] = end
        return end - now
