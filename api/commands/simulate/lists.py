"""Reads the options that take a list."""

from router.errors import quoted
from router.simulation.comparison import BadOption
from router.simulation.run import POLICY_NAMES

_MOST_USERS = 100_000


def policy_names(listed: str | None) -> list[str]:
    if listed is None:
        return list(POLICY_NAMES)
    names = list(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))
    for name in names or [listed]:
        if name not in POLICY_NAMES:
            raise BadOption(f"{quoted(name)} is no policy. Use {', '.join(POLICY_NAMES)}.")
    return names


def user_counts(listed: str | None) -> list[int]:
    if listed is None:
        return []
    try:
        counts = [int(part) for part in listed.split(",") if part.strip()]
    except ValueError:
        counts = []
    if not counts or not 1 <= min(counts) <= max(counts) <= _MOST_USERS:
        raise BadOption(f"--users takes numbers from 1 to {_MOST_USERS}, as in 64 or 64,96,128.")
    return list(dict.fromkeys(counts))
