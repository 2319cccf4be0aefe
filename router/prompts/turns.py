"""Names a conversation's turns by their text, so that no tokenizer is needed to relate them."""

from indexer.kernel import TOKEN_BYTES, xxh3
from router.engines.text import Json, PromptText, message_bytes
from router.prompts.reader import PromptTokens
from router.scheduling.policy.conversations import (
    EXACT,
    CachedTurn,
    Conversations,
    ConversationTurn,
)

_TURNS_SEARCHED = 8
_OPENING_MESSAGES = 4


def turn_of(
    conversations: Conversations,
    namespace: str,
    text: PromptText,
    reading: PromptTokens,
    tokens: int,
) -> ConversationTurn | None:
    """`namespace` keeps models, adapters and salts apart. None for what is not a chat."""
    messages = text.chat.get("messages")
    if not (isinstance(messages, list) and messages and text.api != "completions"):
        return None
    try:
        seed, opening = xxh3(namespace.encode(errors="replace")), 0
        for message in messages[:_OPENING_MESSAGES]:
            seed, opening = xxh3(message_bytes(message), seed), opening + 1
            if message.get("role") not in ("system", "developer"):
                break
        basis = EXACT if reading.exact else reading.source
        if len(messages) == opening:  # This is a first turn, which the seed alone names.
            return ConversationTurn(conversations, seed, basis, tokens)
        turn = ConversationTurn(conversations, _key(messages, len(messages), seed), basis, tokens)
        for count in _earlier_lengths(messages):
            key = seed if count == opening else _key(messages, count, seed)
            if earlier := conversations.sent_turn(key):
                if earlier.basis != basis:
                    covered = _covered_tokens(earlier, turn, messages[count:])
                    turn.earlier = CachedTurn(earlier.worker, earlier.rank, earlier.clears, covered)
                break
    except AttributeError:  # A message is not an object, and the engine will refuse it.
        return None
    return turn


def _earlier_lengths(messages: list[Json]) -> list[int]:
    """An earlier request ended just before one of the assistant's messages."""
    counts = []
    for count in range(len(messages) - 1, 0, -1):
        if messages[count].get("role") == "assistant":
            counts.append(count)
            if len(counts) == _TURNS_SEARCHED:
                break
    return counts


def _covered_tokens(
    earlier: ConversationTurn, turn: ConversationTurn, new_messages: list[Json]
) -> int:
    """A stand-in counts in other units than a tokenizer, so its length does not carry over."""
    if "text" not in (earlier.basis, turn.basis):
        return earlier.tokens
    return max(0, turn.tokens - sum(len(message_bytes(m)) for m in new_messages) // TOKEN_BYTES)


def _key(messages: list[Json], count: int, seed: int) -> int:
    """The opening, the length and the last two messages tell turns apart, whatever the history."""
    last_two = b"".join(map(message_bytes, messages[max(0, count - 2) : count]))
    return xxh3(last_two, seed ^ count)
