"""What an operator's search for requests means."""

import re
from collections.abc import Callable

from router.telemetry.requests.record import RequestRecord

_STATUS = re.compile("[1-5][0-9][0-9]")
_SHORTEST_PART_OF_AN_ID = 4  # A shorter one would turn up inside many random ids.
_MOST_WORDS = 8
_CONDITIONS: dict[str, Callable[[RequestRecord, float], bool]] = {
    "held": lambda record, now: record.held_since is not None or record.earlier_held_seconds > 0,
    "open": lambda record, now: record.ended_at is None,
    "slow": RequestRecord.is_slow,
    "retried": lambda record, now: len(record.attempts) > 1,
}


class Search:
    """Every word must match, in any case: as a status, a condition, or part of a name or an id.

    Text in double quotes matches only a whole name.
    """

    def __init__(self, text: str, now: float) -> None:
        self._text = text
        self._now = now
        self._whole_name = text[1:-1] if len(text) > 2 and text[0] == text[-1] == '"' else None
        self._words = text.lower().split()[:_MOST_WORDS]

    def matches(self, record: RequestRecord) -> bool:
        if record.id == self._text:
            return True
        names = _names_in(record)
        if self._whole_name:
            return self._whole_name in (record.id, *names)
        joined = "\n".join(["", *names, ""]).lower()
        return all(self._has_word(record, joined, word) for word in self._words)

    def _has_word(self, record: RequestRecord, names: str, word: str) -> bool:
        if condition := _CONDITIONS.get(word):
            return condition(record, self._now) or f"\n{word}\n" in names
        if _STATUS.fullmatch(word):  # It would also turn up inside workers' addresses.
            return record.status == int(word) or f"\n{word}\n" in names
        if word in names:
            return True
        is_long = len(word) >= _SHORTEST_PART_OF_AN_ID
        return is_long and (word in record.id.lower() or word in (record.trace_id or ""))


def _names_in(record: RequestRecord) -> list[str]:
    names = [record.tenant, record.model, record.route, record.error]
    for attempt in record.attempts:
        names += (attempt.worker, attempt.prefill_worker, attempt.reason)
    return [name for name in names if name]
