"""Names a conversation's turns by their text, so that no tokenizer is needed to relate them."""

from collections.abc import Iterator
from itertools import islice

from indexer.kernel import xxh3
from router.policy.conversations import EXACT, Conversations, Turn
from router.prompts.reader import Reading
from router.prompts.text import Json, Text, message_bytes

_TURNS_SEARCHED = 8
_OPENING_MESSAGES = 4


def turn_of(
    conversations: Conversations, namespace: str, text: Text, reading: Reading, tokens: int
) -> Turn | None:
    """`namespace` keeps models, adapters and salts apart. None for what is not a chat."""
    messages = text.chat.get("messages")
    if not (isinstance(messages, list) and messages and text.api != "completions"):
        return None
    try:
        seed = xxh3(namespace.encode(errors="replace"))
        for message in messages[:_OPENING_MESSAGES]:
            seed = xxh3(message_bytes(message), seed)
            if message.get("role") not in ("system", "developer"):
                break
        earlier = islice(_earlier_keys(messages, seed), _TURNS_SEARCHED)
        basis = EXACT if reading.exact else reading.source
        return conversations.turn(_key(messages, len(messages), seed), earlier, basis, tokens)
    except AttributeError:  # a message is not an object, and the engine will refuse it
        return None


def _earlier_keys(messages: list[Json], seed: int) -> Iterator[int]:
    """An earlier request ended just before one of the assistant's messages."""
    for count in range(len(messages) - 1, 0, -1):
        if messages[count].get("role") == "assistant":
            yield _key(messages, count, seed)


def _key(messages: list[Json], count: int, seed: int) -> int:
    """The opening, the length and the last two messages tell turns apart, whatever the history."""
    last_two = b"".join(map(message_bytes, messages[max(0, count - 2) : count]))
    return xxh3(last_two, seed ^ count)
