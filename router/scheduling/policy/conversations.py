"""Brings a conversation back to its worker when its tokens cannot.

The index finds a worker by a prompt's tokens. That fails where the last turn's tokens were wrong,
or came from another token source. So each turn is also remembered by a hash of its text.
"""

from collections import OrderedDict
from typing import NamedTuple

from msgspec import Struct

from indexer import ANY_TIER, EXPECTED, NO_MATCH, Index, Match, Matcher, Prompt, Shape
from indexer.kernel import HASH_BYTES
from router.fleet.model import Model
from router.fleet.worker import Target

EXACT, WRONG = "exact", "wrong"
_MAX_TURNS = 100_000
_MAX_UNCONFIRMED = 1024


class ConversationTurn(Struct):
    """One request of a conversation, and where it went."""

    table: "Conversations"
    key: int
    basis: str
    """`EXACT`, `WRONG`, or the source of an estimate. The index relates turns of one basis."""
    tokens: int
    earlier: "CachedTurn | None" = None
    """Where the turn before went, if it had another basis."""
    worker: str = ""
    rank: int = 0
    clears: int = 0
    """How often that rank's cache had been emptied by then."""
    expires_at: float = 0.0

    def credit_earlier(self, model: Model, prompt: Prompt, matches: dict[int, Match]) -> None:
        """Expect the turn before to be cached where it went, unless the index points there too."""
        assert self.earlier is not None
        worker, rank, clears, tokens = self.earlier
        target = next((t for t in model.targets if (t.worker.id, t.rank) == (worker, rank)), None)
        if target is None or target.index.clears != clears:
            return
        block_size = target.index.shape.block_size
        tokens = min(tokens, prompt.reusable) // block_size * block_size
        own = matches.get(target.index.id, NO_MATCH)
        others = (matches.get(t.index.id, NO_MATCH) for t in model.targets if t is not target)
        is_found = 2 * max(own) >= tokens and all(max(match) < max(own) for match in others)
        if tokens > own[EXPECTED] and not is_found:
            matches[target.index.id] = (*own[:EXPECTED], tokens)


class CachedTurn(NamedTuple):
    """Where an earlier turn went, and how many of the present prompt's tokens it covers."""

    worker: str
    rank: int
    clears: int
    tokens: int


class _Unconfirmed(NamedTuple):
    turn: ConversationTurn
    target: Target
    shape: Shape
    last_block: bytes
    due_at: float


class Conversations:
    """Owns the recent turns of every conversation, and notices those whose tokens were wrong."""

    def __init__(self, index: Index, keep_seconds: float, event_seconds: float) -> None:
        self._index = index
        self._keep_seconds = keep_seconds
        self._event_seconds = event_seconds
        self._turns: OrderedDict[int, ConversationTurn] = OrderedDict()
        self._unconfirmed: dict[int, _Unconfirmed] = {}

    def sent_turn(self, key: int) -> ConversationTurn | None:
        return self._turns.get(key)

    def note_sent(self, turn: ConversationTurn, prompt: Prompt, target: Target, now: float) -> None:
        turn.worker, turn.rank, turn.clears = target.worker.id, target.rank, target.index.clears
        turn.expires_at = now + self._keep_seconds
        self._turns[turn.key] = turn
        self._turns.move_to_end(turn.key)
        if len(self._turns) > _MAX_TURNS:
            self._turns.popitem(last=False)
        # A hybrid model's match cannot be told from one block.
        shape = None if target.index.groups.side else target.index.learnt_shape
        is_checkable = shape and turn.basis == EXACT and len(self._unconfirmed) < _MAX_UNCONFIRMED
        if shape and is_checkable and (last_block := prompt.keys(shape)[-HASH_BYTES:]):
            due_at = now + target.load.backlog.seconds(now) + self._event_seconds
            self._unconfirmed[turn.key] = _Unconfirmed(turn, target, shape, last_block, due_at)

    def note_count(self, turn: ConversationTurn, counted: int) -> None:
        """The reply has said how many tokens the prompt had."""
        self._unconfirmed.pop(turn.key, None)
        if turn.basis == EXACT and counted != turn.tokens:
            turn.basis = WRONG

    def tick(self, now: float) -> None:
        """A reply need not count its prompt. Tokens that no event then confirms were wrong."""
        for key, (turn, target, shape, last_block, due_at) in list(self._unconfirmed.items()):
            found = Matcher(self._index, [target.index]).match(Prompt.from_keys(last_block, shape))
            if found.get(target.index.id, NO_MATCH)[ANY_TIER]:
                del self._unconfirmed[key]
            elif now >= due_at:
                del self._unconfirmed[key]
                turn.basis = WRONG
        turns = self._turns
        while turns and next(iter(turns.values())).expires_at <= now:
            turns.popitem(last=False)
