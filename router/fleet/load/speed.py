"""How long an engine takes, learnt as multiples of a rough guess.

The guess fixes only the shape of the costs. How fast the fleet is, and each worker beside it,
comes from observed timings.
"""

import math
from dataclasses import dataclass, field

TOKEN_SECONDS = 35e-6
ATTENTION_PAIR_SECONDS = 1e-9
STEP_SECONDS = 0.01
OVERHEAD_SECONDS = 2 * STEP_SECONDS  # Even a cached prompt takes this long.
KV_READ_SECONDS = 30e-9
_PULL_SECONDS, _PULLED_TOKEN_SECONDS = 0.005, 7e-6

_FADE_SECONDS = 8.0  # A minute leaves 0.06% of a timing, so no wrong one lasts.
_SAME_SPEED = 1.25  # A smaller difference is noise, and must not outweigh a cached prefix.
_NEGLIGIBLE = 0.05  # A timing below this share of the guess is mostly the network's.
_TELLING_WORK = 512 * TOKEN_SECONDS  # A shorter prefill shows overhead more than speed.
_TELLING_PULL_TOKENS = 4096  # A shorter pull shows the engine's steps more than the network.


def prefill_work(start: float, end: float) -> float:
    """Guessed seconds to prefill the tokens from `start` to `end`."""
    return (end - start) * (TOKEN_SECONDS + ATTENTION_PAIR_SECONDS * 0.5 * (start + end))


def decode_work(tokens: int, kv_tokens: float) -> float:
    """Guessed seconds to generate so many tokens, beside `kv_tokens` in flight."""
    return tokens * (STEP_SECONDS + KV_READ_SECONDS * kv_tokens)


def pull_work(tokens: int) -> float:
    """Guessed seconds on the network to fetch so many tokens' KV from a peer."""
    return _PULL_SECONDS + tokens * _PULLED_TOKEN_SECONDS


class _Ratio:
    """Observed over guessed seconds. A ratio of sums is right even when replies come in clumps."""

    __slots__ = ("_guessed", "_observed", "_trust")

    def __init__(self, trust: float) -> None:
        self._trust = trust  # This much work weighs as much as the prior.
        self._observed = self._guessed = 0.0

    def add(self, observed: float, guessed: float) -> None:
        self._observed += max(0.0, observed)
        self._guessed += guessed

    def fade(self, seconds: float) -> None:
        left = math.exp(-seconds / _FADE_SECONDS)
        self._observed *= left
        self._guessed *= left

    def value(self, prior: float) -> float:
        return max(1e-3, (self._observed + self._trust * prior) / (self._guessed + self._trust))

    def relative_to(self, fleet: "_Ratio") -> float:
        """This ratio over the fleet's, rounded to steps so that like workers are equal."""
        usual = fleet._observed / fleet._guessed if fleet._guessed else 1.0
        steps = math.log((self.value(usual) + _NEGLIGIBLE) / (usual + _NEGLIGIBLE), _SAME_SPEED)
        return 1.0 if abs(steps) < 1 else _SAME_SPEED ** round(steps)


class Pace:
    """A whole model's speed."""

    __slots__ = ("decode", "decodes", "overhead_seconds", "prefill", "prefills", "pull", "pulls")

    def __init__(self) -> None:
        self.prefill = self.decode = self.pull = 1.0
        self.overhead_seconds = OVERHEAD_SECONDS
        self.prefills, self.decodes, self.pulls = _Ratio(0.02), _Ratio(0.1), _Ratio(0.1)

    def note_prefill(self, seconds: float, work: float) -> None:
        self.prefills.add(seconds, work)
        self.prefill = self.prefills.value(1.0)

    def note_decode(self, seconds: float, work: float) -> None:
        self.decodes.add(seconds, work)
        self.decode = self.decodes.value(1.0)

    def note_pull(self, seconds: float, tokens: int) -> None:
        weight = tokens**2 / (tokens**2 + _TELLING_PULL_TOKENS**2)
        self.pulls.add(weight * seconds, weight * pull_work(tokens))
        self.pull = self.pulls.value(1.0)

    def fade(self, seconds: float) -> None:
        self.pulls.fade(seconds)
        self.pull = self.pulls.value(1.0)
        self.prefills.fade(seconds)
        self.decodes.fade(seconds)
        self.prefill = self.prefills.value(1.0)
        self.decode = self.decodes.value(1.0)
        left = math.exp(-seconds / _FADE_SECONDS)
        self.overhead_seconds = OVERHEAD_SECONDS + left * (self.overhead_seconds - OVERHEAD_SECONDS)


@dataclass(slots=True, eq=False)
class Speed:
    """One worker's slowness, as multiples of its model's pace. A new worker is taken as average."""

    prefill: float = 1.0
    decode: float = 1.0
    # The engine's own figures teach only while the router times nothing itself.
    prefill_timed_at: float = -math.inf
    decode_timed_at: float = -math.inf
    unspent_seconds: float = 0.0
    """Recent time that none of the prefills in those figures has accounted for."""
    _prefills: _Ratio = field(default_factory=lambda: _Ratio(0.3))
    _decodes: _Ratio = field(default_factory=lambda: _Ratio(2.0))

    def note_prefill(
        self, pace: Pace, seconds: float, work: float, *, was_idle: bool, was_alone: bool
    ) -> None:
        """`seconds` are since the request arrived, if `was_idle`, or since the last first token."""
        weight = 1.0
        if was_idle and was_alone:
            weight = work**2 / (work**2 + _TELLING_WORK**2)
            overhead = max(0.0, seconds - work * pace.prefill * self.prefill)
            pace.overhead_seconds += 0.1 * (1 - weight) * (overhead - pace.overhead_seconds)
        if was_idle:
            seconds -= min(pace.overhead_seconds, 0.9 * seconds)
        pace.note_prefill(weight * seconds, weight * work)
        self._prefills.add(weight * seconds, weight * work)
        self._compare(pace)

    def note_decode(self, pace: Pace, seconds: float, tokens: int, kv_tokens: float) -> None:
        work = decode_work(tokens, kv_tokens)
        pace.note_decode(seconds, work)
        self._decodes.add(seconds, work)
        self._compare(pace)

    def fade(self, pace: Pace, seconds: float) -> None:
        self._prefills.fade(seconds)
        self._decodes.fade(seconds)
        self._compare(pace)

    def _compare(self, pace: Pace) -> None:
        self.prefill = self._prefills.relative_to(pace.prefills)
        self.decode = self._decodes.relative_to(pace.decodes)
