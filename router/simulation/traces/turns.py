"""Gives every turn of a session its whole prompt, and its pause."""

import itertools
from collections import Counter
from collections.abc import Sequence

from indexer.kernel import xxh3
from router.simulation.traces.lines import BadTrace, ContextMode, Line
from router.telemetry.trace import MAX_TOKENS, TRACE_BLOCK

WHOLE: ContextMode = "message_array_with_responses"
NEW: ContextMode = "deltas_without_responses"
_AGREEING_SHARE = 0.9  # A session of whole prompts may still start afresh, as after a summary.
_CUE_TOKENS = 128  # A prompt ends in a cue for the reply, which the next turn may not repeat.

Session = Sequence[Line]


def link_chats(lines: Sequence[Line]) -> None:
    """Name each of Bailian's sessions after its first turn, which the file may lack."""
    sessions: dict[object, int | str | None] = {}
    for line in lines:
        parent = line.parent_chat_id
        first = line.chat_id if parent in (-1, "-1", None) else sessions.get(parent, parent)
        line.session_id = sessions[line.chat_id] = first


def sessions_with_later_turns(lines: Sequence[Line]) -> list[Session]:
    sessions: dict[object, list[Line]] = {}
    for line in lines:
        if line.session_id is not None:
            sessions.setdefault(line.session_id, []).append(line)
    return [turns for turns in sessions.values() if len(turns) > 1]


def mode_shown_by(sessions: Sequence[Session]) -> ContextMode | None:
    """Whether later turns list their whole prompts or only new tokens. None if that is unclear."""
    modes = Counter(filter(None, map(_mode_of, sessions)))
    if not modes:
        # Prompts under a block show nothing, but only a recording has both times on each line.
        turns = itertools.chain(*sessions)
        is_recording = all(None not in (turn.timestamp, turn.delay) for turn in turns)
        return WHOLE if is_recording else None
    [(mode, count)] = modes.most_common(1)
    return mode if count >= _AGREEING_SHARE * modes.total() else None


def _mode_of(session: Session) -> ContextMode | None:
    mode = None
    for before, turn in itertools.pairwise(session):
        have_ids = before.hash_ids and turn.hash_ids
        if have_ids and before.hash_ids[0] == turn.hash_ids[0]:
            return WHOLE
        repeatable = before.input_length - _CUE_TOKENS
        if turn.input_length < repeatable or (have_ids and repeatable >= TRACE_BLOCK):
            mode = NEW
    return mode


def often_shrink(sessions: Sequence[Session]) -> bool:
    """New tokens may repeat an id by chance, but a whole prompt seldom shrinks."""
    pairs = [pair for session in sessions for pair in itertools.pairwise(session)]
    shrunk = sum(turn.input_length < before.input_length - _CUE_TOKENS for before, turn in pairs)
    return shrunk > max(1, len(pairs) / 5)


def add_history(session: Session, mode: ContextMode) -> None:
    """Put the earlier prompts and replies before each later turn's new tokens."""
    first = session[0]
    # What follows the first prompt includes a reply, so no other session shares it.
    ids = first.hash_ids[: first.input_length // TRACE_BLOCK]
    length = 0
    for turn in session:
        length += turn.input_length
        if length > MAX_TOKENS:
            raise BadTrace(
                f"At line {turn.number}, the turns of one session add up to over {MAX_TOKENS:,} "
                "tokens. If each line lists its whole prompt, give --turns whole."
            )
        for block in range(len(ids), length // TRACE_BLOCK):
            ids.append(xxh3(f"{first.session_id!r} {block}".encode()))
        turn.input_length, turn.hash_ids = length, ids.copy()
        if mode == NEW:
            length += turn.output_length


def fill_pauses(sessions: Sequence[Session]) -> int:
    """Where a turn has only a `timestamp`, pause for the gap between arrivals. Count such turns."""
    filled = 0
    for session in sessions:
        for before, turn in itertools.pairwise(session):
            if turn.delay is None and turn.timestamp is not None and before.timestamp is not None:
                turn.delay = max(0.0, turn.timestamp - before.timestamp)
                filled += 1
    return filled
