"""Expects a routed prompt's blocks on its worker, before or instead of the worker's events."""

from typing import NamedTuple

from indexer import NO_MATCH, ON_GPU, Claim, Prompt
from indexer.kernel import HASH_BYTES
from router.fleet.worker import Target
from router.options import RouterOptions
from router.scheduling.decision import Decision

_DEFAULT_AFFINITY_TOKENS = 2_000_000


class Prediction(NamedTuple):
    """Blocks that a rank should hold for a while. Replicas send these to each other."""

    keys: bytes
    seconds: float
    lasting: bool
    """True where no event will confirm the blocks."""

    def enter(self, target: Target, now: float) -> Claim | None:
        tokens = target.worker.capacity_tokens if self.lasting else None
        most_blocks = (tokens or _DEFAULT_AFFINITY_TOKENS) // target.index.shape.block_size
        return target.index.predictions.add(
            self.keys, now + self.seconds, lasting=self.lasting, most_blocks=most_blocks
        )


def prediction_for(decision: Decision, options: RouterOptions, now: float) -> Prediction | None:
    target = decision.target
    prompt = decision.context.prompt
    shape = target.index.shape
    healer = target.index.healer
    # Without healing, events that continue an unseen prefix will never confirm this prompt.
    stays_orphaned = not prompt.may_heal and healer is not None and bool(healer.orphans.by_parent)
    lasting = stays_orphaned or not (prompt.exact and target.worker.hears_events(target, now))
    keys = prompt.keys(shape)
    if not lasting:  # Blocks that events have already confirmed need no prediction.
        on_gpu = decision.context.matches.get(target.index.id, NO_MATCH)[ON_GPU]
        keys = keys[on_gpu // shape.block_size * HASH_BYTES :]
    if not keys:
        return None
    wait = target.load.backlog.seconds(now) + options.prediction_seconds
    return Prediction(keys, options.affinity_seconds if lasting else wait, lasting)


def offer_to_healer(target: Target, prompt: Prompt, now: float) -> None:
    """A rank that was joined late can place its orphaned blocks by the prompts sent to it."""
    worker = target.worker
    healer = target.index.healer
    may_hear_events = target.stream.batches or worker.followers or not worker.spec.url
    if healer and prompt.exact and may_hear_events:
        healer.note_routed(prompt, now)
