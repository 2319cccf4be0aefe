"""What the body parser hands to a `Request`."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from router.engines.apis import Api
from router.fleet.worker import Worker
from router.scheduling.decision import Question
from router.scheduling.tenant import Tenant


class ParsedRequest(Struct):
    """What the router needs to know of a request. Only tenants' rules change its body."""

    api: Api
    question: Question
    streams: bool = False
    is_comparable: bool = True
    """Whether the reply's cached tokens will be this prompt's hit, and not a sibling's too."""
    is_stored: bool = False
    """Whether the worker will keep the reply, for later requests to name by its id."""
    on_count: Callable[[Worker, int], None] | None = None
    """Takes the reply's own count of the prompt's tokens, which shows whether ours were right."""
    salted_body: bytes | None = None
    """What to forward in place of the client's body, if its tenant's rules changed it."""
    withheld_headers: Sequence[bytes] = ()
    own_id: str | None = None
    """The body's name for the request, by which its caller may later abort it on the engine."""

    @property
    def tenant(self) -> Tenant:
        return self.question.tenant

    @property
    def memory_bytes(self) -> int:
        """Its tokens, and about as much again for their block keys."""
        return 2 * len(self.question.prompt.tokens)
