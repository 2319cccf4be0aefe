"""Requests that hold several prompts, or ask for several replies to one."""

from router.engines.text import Json
from router.prompts.fields import DecodedBody
from router.scheduling.policy.context import NO_EXTRA_PROMPTS, ExtraPrompts

_BATCH_FIELDS = {"completions": "prompt", "embeddings": "input"}
_SEQUENCE_FIELDS = frozenset(["prompt", "prompt_embeds", "n", "best_of", "use_beam_search"])
_BYTES_PER_TOKEN = 4
_BYTES_PER_LISTED_TOKEN = 6
_LONG_ENOUGH_TO_MEASURE = 32
_TYPICAL_TOKENS = 1000
_MOST_SEQUENCES = 16_384  # vLLM refuses a larger `n`.


def has_several_sequences(fields: Json) -> bool:
    """A hand-over from prefill to decode carries the cache of one sequence only."""
    return not _SEQUENCE_FIELDS.isdisjoint(fields) and bool(
        _prompts_in(fields.get("prompt"))
        or _prompts_in(fields.get("prompt_embeds"))
        or (fields.get("prompt") and fields.get("prompt_embeds"))
        or fields.get("n") not in (None, 1)
        or fields.get("best_of") not in (None, 1)
        or fields.get("use_beam_search")
    )


def sequences_of(fields: Json, batch: ExtraPrompts) -> int:
    """How many requests an engine counts for this one."""
    n = fields.get("n")
    return (1 + batch.prompts) * (min(n, _MOST_SEQUENCES) if type(n) is int and n > 0 else 1)


def batch_of(reads_as: str, body: DecodedBody, first_tokens: int) -> ExtraPrompts:
    """Only the first prompt is tokenized, so the others' text is measured against it."""
    if reads_as not in _BATCH_FIELDS or body.tokens is not None:
        return NO_EXTRA_PROMPTS
    if body.is_skimmed:  # Only a list of prompts has that many values.
        tokens = max(0, body.size_bytes // _BYTES_PER_LISTED_TOKEN - first_tokens)
        return ExtraPrompts(1 + tokens // _TYPICAL_TOKENS, tokens)
    prompts = _prompts_in(body.fields.get(_BATCH_FIELDS[reads_as]))
    if not prompts:
        return NO_EXTRA_PROMPTS
    first, others = prompts[0], prompts[1:]
    rate = 1 / _BYTES_PER_TOKEN
    if isinstance(first, str) and len(first) >= _LONG_ENOUGH_TO_MEASURE:
        rate = first_tokens / len(first)
    listed = sum(len(prompt) for prompt in others if isinstance(prompt, list))
    letters = sum(len(prompt) for prompt in others if isinstance(prompt, str))
    return ExtraPrompts(len(others), listed + round(rate * letters))


def _prompts_in(value: object) -> list[object]:
    """The prompts of a list that has several. A list of numbers is one prompt."""
    is_batch = isinstance(value, list) and len(value) > 1 and not isinstance(value[0], int)
    return value if is_batch and isinstance(value, list) else []
