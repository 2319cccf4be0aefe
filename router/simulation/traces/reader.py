"""Reads a trace, and says whatever it had to assume."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from indexer.kernel import xxh3
from router.simulation.traces import turns
from router.simulation.traces.lines import BadTrace, Line, read_lines
from router.telemetry.trace import TRACE_BLOCK, TraceRequest

_BAILIAN_BLOCK = 16

Turns = Literal["whole", "new"]


class Trace(NamedTuple):
    requests: list[TraceRequest]
    """Each has its whole prompt, with an id for each 512 tokens, and its times in milliseconds."""
    warnings: list[str]


def read_trace(
    path: Path,
    *,
    block_size: int | None = None,
    later_turns: Turns | None = None,
    is_closed_loop: bool = False,
) -> Trace:
    lines = read_lines(path)
    if _is_bailians(lines, path):
        for line in lines:
            line.timestamp = line.timestamp and 1000 * line.timestamp
        turns.link_chats(lines)
        block_size, later_turns = block_size or _BAILIAN_BLOCK, later_turns or "whole"
    block_size = block_size or TRACE_BLOCK
    _check_id_counts(lines, block_size, path)
    warnings = list(_warnings_about_ids(lines, block_size))
    if block_size != TRACE_BLOCK:
        for line in lines:
            line.hash_ids = _regrouped_ids(line, block_size)
    sessions = turns.sessions_with_later_turns(lines)
    warnings += _complete_prompts(sessions, later_turns, path)
    if (filled := turns.fill_pauses(sessions)) and is_closed_loop:
        warnings.append(
            f"{filled:,} turns have no `delay`, so each pauses for the time between two arrivals. "
            "That includes the earlier reply, so the users are somewhat slower than the real ones."
        )
    if 2 * (unseen := sum(not line.output_length for line in lines)) >= len(lines):
        warnings.append(
            f"{unseen:,} of {len(lines):,} requests have no output, as recorded calls to /v1/route "
            "do. They are simulated without decoding, so the fleet seems faster than it is."
        )
    return Trace(list(lines), warnings)


def _is_bailians(lines: Sequence[Line], path: Path) -> bool:
    """A line with a `session_id` is Mooncake's, whatever fields a converter has left in it."""
    kinds = {}
    for line in lines:
        if line.session_id is None and line.parent_chat_id is not None:
            kinds[True] = line
        elif line.session_id is not None or line.chat_id is None:  # A first turn needs no parent.
            kinds[False] = line
    if len(kinds) > 1:
        raise BadTrace(
            f"{path}: line {kinds[True].number} has a `parent_chat_id`, so its time is in "
            f"seconds, but line {kinds[False].number} is in Mooncake's format. Use one format."
        )
    return True in kinds


def _check_id_counts(lines: Sequence[Line], block_size: int, path: Path) -> None:
    for line in lines:
        if len(line.hash_ids) > -(-line.input_length // block_size):
            raise BadTrace(
                f"{path}, line {line.number}: {len(line.hash_ids)} hash_ids are too many for "
                f"{line.input_length} tokens. If an id does not stand for {block_size} tokens, "
                "give --block-size."
            )


def _warnings_about_ids(lines: Sequence[Line], block_size: int) -> Iterator[str]:
    lacking = sum(len(line.hash_ids) < line.input_length // block_size for line in lines)
    if lacking:
        yield (
            f"{lacking:,} of {len(lines):,} prompts have too few hash_ids, and their other tokens "
            f"count as unique. If an id does not stand for {block_size} tokens, give --block-size."
        )
    if block_size < TRACE_BLOCK and (tokens := sum(line.input_length for line in lines)):
        unseen = sum(min(line.input_length, TRACE_BLOCK - block_size) for line in lines)
        yield (
            f"The trace has an id for {block_size} tokens, but the simulator hits only whole "
            f"blocks of {TRACE_BLOCK}. An engine with the trace's blocks could hit up to "
            f"{100 * unseen / tokens:.0f} percentage points more."
        )


def _regrouped_ids(line: Line, block_size: int) -> list[int]:
    """An id for each 512 tokens, made of the line's ids for those tokens."""
    named_tokens = min(line.input_length, len(line.hash_ids) * block_size)
    groups = (
        line.hash_ids[(end - TRACE_BLOCK) // block_size : -(-end // block_size)]
        for end in range(TRACE_BLOCK, named_tokens + 1, TRACE_BLOCK)
    )
    return [xxh3(f"{group}".encode()) for group in groups]


def _complete_prompts(
    sessions: Sequence[turns.Session], later_turns: Turns | None, path: Path
) -> list[str]:
    """Go by the option, else by a session's `context_mode`, else by what the sessions show."""
    chosen = later_turns and {"whole": turns.WHOLE, "new": turns.NEW}[later_turns]
    undeclared = [] if chosen else [session for session in sessions if not session[0].context_mode]
    shown = turns.mode_shown_by(undeclared)
    if shown is None:
        raise BadTrace(
            f"{path} does not show whether a session's later turns, such as line "
            f"{undeclared[0][1].number}, list their whole prompt or only the new tokens, as "
            "AIPerf's do. Give --turns whole or --turns new."
        )
    for session in sessions:
        if (mode := chosen or session[0].context_mode or shown) != turns.WHOLE:
            turns.add_history(session, mode)
    if shown != turns.WHOLE:
        return [
            "Later turns do not repeat the start of their sessions, so they are read as only the "
            "new tokens, as AIPerf's are. If each lists its whole prompt, give --turns whole."
        ]
    if turns.often_shrink(undeclared):
        return [
            "Later turns are read as whole prompts, but many are shorter than the turn before. "
            "If each lists only the new tokens, as AIPerf's do, give --turns new."
        ]
    return []
