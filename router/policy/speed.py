"""How long an engine takes, learnt as multiples of a rough guess.

The guess fixes only the shape of the costs. How fast the fleet is, and each worker beside it,
comes from observed timings.
"""

TOKEN_SECONDS = 35e-6
ATTENTION_PAIR_SECONDS = 1e-9
STEP_SECONDS = 0.01
KV_READ_SECONDS = 30e-9

_REMEMBERED_SECONDS = 30.0  # of guessed work: older observations fade
_FADE_PER_SECOND = 0.01  # so that a worker once slow is tried again
_SAME_SPEED = 1.25  # closer than this is noise, and must not outweigh a cached prefix
_LEAST_TELLING_WORK = 64 * TOKEN_SECONDS


def prefill_work(start: float, end: float) -> float:
    """Guessed seconds to prefill the tokens from `start` to `end`."""
    return (end - start) * (TOKEN_SECONDS + ATTENTION_PAIR_SECONDS * 0.5 * (start + end))


class _Ratio:
    """Observed over guessed seconds. A ratio of sums is right even when replies come in clumps."""

    __slots__ = ("_guessed", "_observed", "_trust")

    def __init__(self, trust: float) -> None:
        self._trust = trust  # how much work it takes to weigh as much as the prior
        self._observed = self._guessed = 0.0

    def add(self, observed: float, guessed: float) -> None:
        self.fade(guessed / (_REMEMBERED_SECONDS + guessed))
        self._observed += max(0.0, observed)
        self._guessed += guessed

    def fade(self, share: float) -> None:
        self._observed *= 1 - share
        self._guessed *= 1 - share

    def value(self, prior: float) -> float:
        return max(1e-3, (self._observed + self._trust * prior) / (self._guessed + self._trust))

    def relative_to(self, fleet: float) -> float:
        ratio = self.value(fleet) / fleet
        return 1.0 if 1 / _SAME_SPEED < ratio < _SAME_SPEED else ratio


class Pace:
    """A whole model's speed."""

    __slots__ = ("_decodes", "_prefills", "decode", "overhead_seconds", "prefill")

    def __init__(self) -> None:
        self.prefill = self.decode = 1.0
        self.overhead_seconds = 2 * STEP_SECONDS  # what even a cached prompt takes
        self._prefills, self._decodes = _Ratio(0.2), _Ratio(1.0)

    def note_prefill(self, seconds: float, work: float) -> None:
        self._prefills.add(seconds, work)
        self.prefill = self._prefills.value(1.0)

    def note_decode(self, seconds: float, work: float) -> None:
        self._decodes.add(seconds, work)
        self.decode = self._decodes.value(1.0)


class Speed:
    """One worker's slowness, as multiples of its model's pace. A new worker is taken as average."""

    __slots__ = ("_decodes", "_prefills", "decode", "prefill")

    def __init__(self) -> None:
        self.prefill = self.decode = 1.0
        self._prefills, self._decodes = _Ratio(0.3), _Ratio(2.0)

    def note_prefill(self, pace: Pace, seconds: float, work: float, was_idle: bool) -> None:
        if was_idle and work < _LEAST_TELLING_WORK:
            pace.overhead_seconds += 0.1 * (seconds - pace.overhead_seconds)
            return
        if was_idle:
            seconds -= min(pace.overhead_seconds, 0.5 * seconds)
        pace.note_prefill(seconds, work)
        self._prefills.add(seconds, work)
        self._compare(pace)

    def note_decode(self, pace: Pace, seconds: float, tokens: int, kv_tokens: float) -> None:
        work = tokens * (STEP_SECONDS + KV_READ_SECONDS * kv_tokens)
        pace.note_decode(seconds, work)
        self._decodes.add(seconds, work)
        self._compare(pace)

    def fade(self, pace: Pace, seconds: float) -> None:
        share = min(1.0, _FADE_PER_SECOND * seconds)
        self._prefills.fade(share)
        self._decodes.fade(share)
        self._compare(pace)

    def _compare(self, pace: Pace) -> None:
        self.prefill = self._prefills.relative_to(pace.prefill)
        self.decode = self._decodes.relative_to(pace.decode)
