"""Sets an engine's own account of a request beside the prediction, and corrects the index."""

from typing import NamedTuple

from indexer.blocks.tables import NO_MATCH
from indexer.events.model import Tier
from router.scheduling.ledger import Reservation


class Usage(NamedTuple):
    """None is unknown, not zero."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None


def check_reply(reservation: Reservation, usage: Usage, batches_before: int, now: float) -> None:
    """`batches_before` is how many event batches the rank had sent when the request left."""
    decision, target = reservation.decision, reservation.target
    if decision is None or target.worker.removed:
        return
    prompt, predicted = decision.context.prompt, decision.overlap_tokens
    block_size, actual = target.index.shape.block_size, usage.cached_tokens
    is_exact = prompt.exact and target.worker.hears_events(target, now)
    if not prompt.exact and usage.prompt_tokens and prompt.length:
        # Stand-in tokens are counted in other units than the engine's.
        length = usage.prompt_tokens
        predicted = predicted * length // prompt.length
    else:
        length = prompt.length
    target.worker.accuracy.note_reply(length, predicted, actual, block_size if is_exact else None)

    match = decision.context.matches.get(target.index.id, NO_MATCH)
    computed = length - max(match[Tier.DISK], actual or 0)
    if computed > block_size or (length > block_size and not batches_before):
        target.silence.note_request(batches_before, now)
    is_same_prompt = prompt.exact and usage.prompt_tokens in (None, prompt.length)
    if is_same_prompt and actual is not None and actual < max(match):
        target.index.disbelieve(prompt, actual, max(match), decision.revision)
