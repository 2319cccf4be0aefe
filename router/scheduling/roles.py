"""Which prefill and decode workers can serve a request together, and which can alone."""

from collections.abc import Sequence

from router.errors import BadInput, quoted
from router.fleet.model import Model
from router.fleet.worker import Target, Worker
from router.scheduling.decision import Question


def are_partners(prefiller: Worker, decoder: Worker, api: str) -> bool:
    """Both must speak one handshake, and it must cover the request's API."""
    engine = decoder.engine
    is_covered = api in engine.split_apis
    return is_covered and prefiller.engine.decodes_alone == engine.decodes_alone


def self_sufficient(targets: Sequence[Target]) -> Sequence[Target]:
    kept = [target for target in targets if not target.worker.needs_prefiller]
    return targets if len(kept) == len(targets) else kept


def cannot_split(model: Model, question: Question) -> BadInput | None:
    """The refusal for a request that no worker of this model will ever serve, if it is one."""
    if question.may_split or not model.has_pairs:
        return None
    if any(worker.role != "prefill" and not worker.needs_prefiller for worker in model.workers):
        return None
    return BadInput(
        "cannot_split",
        f"{quoted(model.name)} runs only on pairs of prefill and decode workers, which this "
        "request cannot use. Send the proxy one prompt at a time, without n, beam search, "
        "the prompt's logprobs, previous_response_id or background, "
        "or add a worker that does both.",
    )
