"""Refusals that the router's own choice caused, and which another attempt can avoid.

A client's text can appear in an engine's error. So the words of a refusal amend only that one
request, and what is believed of the worker changes only after the router's own calls to it.
"""

import re

from msgspec.structs import replace

from router.fleet.fleet import Fleet
from router.fleet.model import Model
from router.scheduling.decision import Decision, Question

REFUSALS = (400, 404, 422)
_READ_BYTES = 2048
_RANK_WORDS = re.compile(rb"(parallel|dp)[-_ ]rank", re.IGNORECASE)
_ADAPTER_WORDS = re.compile(rb"adapter|lora", re.IGNORECASE)
LENGTH_WORDS = re.compile(rb"(context|model|allowed)[-_ ](len|size|window)", re.IGNORECASE)


def _model_of(fleet: Fleet, leg: Decision) -> Model | None:
    """None if its last worker has left while the request ran."""
    return fleet.model(leg.model) if fleet.serves(leg.model) else None


def note_refusal(fleet: Fleet, leg: Decision) -> None:
    """Have the worker's monitor check whatever the choice of it rested on."""
    worker = leg.target.worker
    model = _model_of(fleet, leg)
    worker.numbering.is_in_doubt |= leg.rank_header is not None
    worker.wants_probe |= leg.rank_header is not None or bool(model and model.adapter)


def corrected(
    fleet: Fleet, question: Question, leg: Decision, status: int, body: bytes
) -> tuple[str, Question] | None:
    """If the refusal is the router's fault, its cause and the question that avoids it."""
    words = body[:_READ_BYTES]
    if leg.rank_header is not None and _RANK_WORDS.search(words):
        return "rank_refused", replace(question, omits_rank=True)
    worker = leg.target.worker
    model = _model_of(fleet, leg)
    if model is None or question.bound_to == worker.id:
        return None
    others = {t.worker for t in model.servers if t.worker.id not in question.exclude} - {worker}
    elsewhere = replace(question, exclude={*question.exclude, worker.id})
    length = worker.max_model_len
    if length and LENGTH_WORDS.search(words):
        if not any(other.fits(length + 1) for other in others if other.max_model_len):
            return None
        return "context_too_short", replace(elsewhere, context_tokens=length + 1)
    if others and model.adapter and (status == 404 or _ADAPTER_WORDS.search(words)):
        return "adapter_gone", elsewhere
    return None
