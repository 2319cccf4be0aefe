"""An engine's own route for prompts that are token ids, which trainers use for their rollouts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from indexer import Media
from router.engines.text import Json
from router.engines.usage import UsageReader


class Rollout(NamedTuple):
    """A token route's body, in the terms that routing knows."""

    completion: Json
    """The fields of a completion that would cost the same, and hit the same blocks."""
    media: Sequence[Media] = ()
    is_exact: bool = True
    """False if the engine will add tokens for media that the body does not identify."""


@dataclass(frozen=True, slots=True, eq=False)
class TokenRoute:
    """How one such route differs from the completions API."""

    name: str
    path: str
    tokens_field: str
    read: Callable[[Json], Rollout]
    limit_field: str
    """The name, in `sampling_params`, of the most tokens to generate."""
    usage_reader: type[UsageReader] = UsageReader
    id_field: str | None = None
    """The body's name for the request, where the `x-request-id` header would overrule it."""
    rank_field: str | None = None
    """The field that picks a data-parallel rank, where the route ignores the header."""
    reads_model: bool = True

    def one_token_request(self, model: str | None, tokens: Sequence[int], rank: int | None) -> Json:
        body = {"model": model, self.tokens_field: tokens, "sampling_params": {self.limit_field: 1}}
        return body | {self.rank_field: rank} if self.rank_field and rank is not None else body


def first_of(value: object) -> object:
    """A batch may give a setting once for each prompt, and is routed by its first."""
    return next(iter(value), None) if isinstance(value, list) else value


def object_or_first(value: object) -> Json:
    first = first_of(value)
    return first if isinstance(first, dict) else {}
