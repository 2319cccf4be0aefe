"""What one model's requests have been like."""

import math
from dataclasses import dataclass

from router.fleet.load.returns import Returns
from router.fleet.load.speed import Pace

_SMOOTHING = 0.02
_ADMISSION_SECONDS = 60.0  # The rule stays on this long after its last cause.
_COMMON_TURNS = 4  # A prefix that returns this often stays in use, however slow the traffic.
_PREFIXES_PER_GENERATION = 20_000
_PREFILL_SHARE_SECONDS = 4.0
_AMPLE_DECODE_SHARE, _MOST_SQUEEZE = 0.25, 5.0


@dataclass(slots=True)
class PrefixUse:
    """The recent requests whose longest cached prefix ended at one key."""

    since: float
    last_prompt: int
    latest_end: float
    second_latest_end: float = -math.inf
    turn: int = 0
    requests: int = 0
    """Those that were reserved, and so are known to have been sent."""


class Traffic:
    """Owns one model's running averages, and the record of which prefixes are in use."""

    def __init__(self) -> None:
        self.pace = Pace()
        self.returns = Returns()
        self.crowded_at = -math.inf
        """When requests last asked for enough of the caches to wake the admission rule."""
        self.session_lost_at = -math.inf
        """When a session last found its blocks evicted, as it came back or while it was held."""
        self.cache_full_at = -math.inf
        """When a cold request last had to wait for room in a cache."""
        self.turn = 0
        self.output_tokens = 256.0
        self.prompt_tokens = self.uncached_tokens = 1024.0
        self.revisit_share = 0.0
        """The share of requests that hit a cached prefix which nothing else was using."""
        self.decode_squeeze = 1.0
        """It is 1 while prefills leave ample time for decoding, and doubles as that time halves."""
        self._prefill_share = 0.0
        self._outputs = 0
        self._uses: dict[int, PrefixUse] = {}
        self._older_uses: dict[int, PrefixUse] = {}

    def is_admission_on(self, now: float) -> bool:
        """Whether sessions return, crowd the caches, and have been seen to lose their blocks."""
        since = now - min(self.crowded_at, self.session_lost_at)
        return self.returns.are_common and since < _ADMISSION_SECONDS

    def note_found(self, had: int, found: int, block_size: int, now: float) -> None:
        """A session that `had` so many tokens cached is lost if it finds under half of them."""
        if had > 2 * found + block_size:
            self.session_lost_at = now
            self.returns.note_lost(had)

    def note_prompt(self, tokens: int, uncached: int) -> None:
        self.prompt_tokens += _SMOOTHING * (tokens - self.prompt_tokens)
        self.uncached_tokens += _SMOOTHING * (uncached - self.uncached_tokens)
        self.revisit_share *= 1 - _SMOOTHING

    def note_prefilling(self, share: float, elapsed: float) -> None:
        """`share` of the workers have a prefill under way."""
        weight = min(1.0, elapsed / _PREFILL_SHARE_SECONDS)
        self._prefill_share += weight * (share - self._prefill_share)
        left = max(1 - self._prefill_share, _AMPLE_DECODE_SHARE / _MOST_SQUEEZE)
        self.decode_squeeze = max(1.0, _AMPLE_DECODE_SHARE / left)

    def note_output(self, tokens: int) -> None:
        self._outputs += 1
        self.output_tokens += max(_SMOOTHING, 1 / (self._outputs + 1)) * (
            tokens - self.output_tokens
        )

    def use_of(self, prefix: int, now: float) -> PrefixUse | None:
        """The prefix's recent requests, or None if it is not in use now."""
        use = self._uses.get(prefix) or self._older_uses.get(prefix)
        if use and (use.latest_end >= now or self.turn - use.turn <= _COMMON_TURNS):
            return use
        return None

    def note_use(self, prefix: int, prompt: int | None, now: float, until: float) -> None:
        """`prompt` names a plain question's prompt, so that asking it again is no new request."""
        use = self.use_of(prefix, now)
        if use is None:
            use = PrefixUse(now, prompt or 0, until)
            self.revisit_share += _SMOOTHING
        elif prompt != use.last_prompt:
            use.last_prompt = prompt or 0
            if until > use.latest_end:
                use.latest_end, until = until, use.latest_end
            if until > use.second_latest_end:
                use.second_latest_end = until
        use.turn = self.turn
        use.requests += prompt is None
        self._uses[prefix] = use
        if len(self._uses) > _PREFIXES_PER_GENERATION:
            self._older_uses, self._uses = self._uses, {}
