"""What one model's requests have been like."""

import math
from dataclasses import dataclass

from router.policy.speed import Pace

_SMOOTHING = 0.02
_PREFIXES_PER_GENERATION = 20_000


@dataclass(slots=True)
class Use:
    """The recent requests whose longest cached prefix ended at one key."""

    since: float
    last_prompt: int
    latest_end: float
    second_latest_end: float = -math.inf


class Traffic:
    def __init__(self) -> None:
        self.pace = Pace()
        self.turn = 0
        self.output_tokens = 256.0
        self.prompt_tokens = self.uncached_tokens = 1024.0
        self.median_age = math.inf
        self._outputs = 0
        self._uses: dict[int, Use] = {}
        self._older_uses: dict[int, Use] = {}

    def note_prompt(self, tokens: int, uncached: int) -> None:
        self.prompt_tokens += _SMOOTHING * (tokens - self.prompt_tokens)
        self.uncached_tokens += _SMOOTHING * (uncached - self.uncached_tokens)

    def note_output(self, tokens: int) -> None:
        self._outputs += 1
        self.output_tokens += max(_SMOOTHING, 1 / (self._outputs + 1)) * (
            tokens - self.output_tokens
        )

    def use_of(self, prefix: int) -> Use | None:
        return self._uses.get(prefix) or self._older_uses.get(prefix)

    def note_use(self, prefix: int, prompt: int | None, now: float, until: float) -> None:
        """`prompt` tells a question asked again, which is no new request, from another one."""
        use = self.use_of(prefix)
        if use is None or use.latest_end < now:
            use = Use(now, prompt or 0, until)
        elif prompt != use.last_prompt:
            use.second_latest_end = max(use.second_latest_end, min(use.latest_end, until))
            use.latest_end, use.last_prompt = max(use.latest_end, until), prompt or 0
        self._uses[prefix] = use
        if len(self._uses) > _PREFIXES_PER_GENERATION:
            self._older_uses, self._uses = self._uses, {}
