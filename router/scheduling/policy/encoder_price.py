"""The price of encoding a request's images on each target."""

from collections.abc import Sequence

from indexer import Prompt
from router.fleet.load.encoder_cache import EncoderInput
from router.fleet.load.speed import TOKEN_SECONDS
from router.fleet.worker import Target
from router.scheduling.policy.context import RoutingContext


def encoder_prices(context: RoutingContext, targets: Sequence[Target]) -> list[float]:
    """To decode, resize and encode an image is taken to last as long as its tokens' prefill."""
    if not context.encoder_inputs:
        return [0.0] * len(targets)
    inputs, seconds = context.encoder_inputs, TOKEN_SECONDS * context.traffic.pace.prefill
    return [
        seconds * target.load.encoded.tokens_to_encode(inputs, context.reach(target)[0])
        for target in targets
    ]


def inputs_named_in(prompt: Prompt, tenant: str) -> list[EncoderInput]:
    """For a caller that gives the ids of its media itself."""
    return [
        EncoderInput(hash((tenant, id)), min(length, prompt.length), offset + length)
        for id, offset, length in prompt.media
    ]
