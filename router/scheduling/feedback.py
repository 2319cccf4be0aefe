"""Compares a reply's cached tokens with the prediction, and corrects the index."""

from indexer.blocks.tables import ANY_TIER, NO_MATCH
from router.policy.decision import Decision
from router.scheduling.usage import Usage


def check_reply(decision: Decision, usage: Usage, batches_before: int, now: float) -> None:
    """`batches_before` is how many event batches the rank had sent when the request left."""
    target = decision.target
    if target.worker.removed:
        return
    prompt, predicted = decision.context.prompt, decision.overlap_tokens
    block_size, actual = target.index.shape.block_size, usage.cached_tokens
    is_exact = actual is not None and prompt.exact and target.worker.hears_events(target, now)
    if not prompt.exact and usage.prompt_tokens and prompt.length:
        # Stand-in tokens are counted in other units than the engine's.
        length = usage.prompt_tokens
        predicted = predicted * length // prompt.length
    else:
        length = prompt.length
    target.worker.accuracy.note_reply(length, predicted, actual, block_size if is_exact else None)

    match = decision.context.matches.get(target.index.id, NO_MATCH)
    computed = length - max(match[ANY_TIER], actual or 0)
    if computed > block_size or (length > block_size and not batches_before):
        target.silence.note_request(batches_before, now)
    is_same_prompt = prompt.exact and usage.prompt_tokens in (None, prompt.length)
    if is_same_prompt and actual is not None and actual < max(match):
        target.index.disbelieve(prompt, actual, max(match), decision.revision)
