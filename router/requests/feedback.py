"""What a finished reply teaches: whether its prediction held, and how fast its worker decodes."""

from indexer import ANY_TIER, NO_MATCH
from router.engines.usage import NO_USAGE, Usage
from router.fleet.accuracy import Miss
from router.requests.parsed import ParsedRequest
from router.requests.reply import ReplyReader
from router.scheduling.decision import Decision
from router.scheduling.pulls import check_pull
from router.scheduling.reservation import Reservation
from router.telemetry.requests.record import RequestRecord


def learn_from_usage(
    parsed: ParsedRequest, leg: Decision, usage: Usage, record: RequestRecord, now: float
) -> None:
    """`leg` is the part of the request that computed its prompt."""
    worker, usage = leg.target.worker, _believed(parsed, leg, usage)
    record.on_usage(usage.prompt_tokens, usage.cached_tokens, is_comparable=parsed.is_comparable)
    usage = usage if parsed.is_comparable else NO_USAGE
    # Where the engine picked the rank itself, its hits say nothing of the one that we chose.
    if not (leg.pins_rank and (leg.omits_rank or parsed.api.name in worker.engine.ignores_rank_on)):
        _check_prediction(leg, usage, now)
    if parsed.on_count and usage.prompt_tokens:
        parsed.on_count(worker, usage.prompt_tokens)


def count_unfinished(
    parsed: ParsedRequest, decision: Decision, reply: ReplyReader | None, record: RequestRecord
) -> None:
    """The worker's time was spent, though the client did not get all of the reply."""
    record.has_run = True
    if reply is None:
        return
    usage, estimate = _believed(parsed, decision, reply.counts.usage), reply.estimated_output_tokens
    # A split request's prefill worker has already reported its cached tokens.
    cached_tokens = record.cached_tokens if decision.prefill else usage.cached_tokens
    record.on_usage(usage.prompt_tokens, cached_tokens, is_comparable=parsed.is_comparable)
    # The Messages API reports a first count at once, and the true one only at the end.
    if usage.output_tokens and usage.output_tokens >= (estimate or 0):
        record.output_tokens = usage.output_tokens
    else:
        record.estimated_output_tokens = estimate


def learn_from_decode(reservation: Reservation, tokens: int, now: float) -> None:
    """Only a reply whose prefill was seen to end shows how long its decoding took."""
    target, traffic = reservation.target, reservation.traffic
    if traffic is None:
        return
    traffic.note_output(tokens)
    if reservation.prefilled_at is None or tokens < 2 or reservation.sequences > 1:
        return
    if target.load.outside_running:  # Other callers' tokens slowed it by an unknown amount.
        return
    seconds = now - reservation.prefilled_at
    # Other requests' prefills stall decoding, and are not the worker's slowness.
    stalled = target.load.backlog.prefilled_seconds - reservation.prefilled_mark
    kv_tokens = (reservation.kv_tokens_mark + target.load.tokens) / 2
    target.speed.decode_timed_at = now
    own_seconds = max(seconds - stalled, 0.3 * seconds)
    target.speed.note_decode(traffic.pace, own_seconds, tokens - 1, kv_tokens)


def _believed(parsed: ParsedRequest, leg: Decision, usage: Usage) -> Usage:
    facts = leg.target.worker.facts
    # SGLang's own route reports cached tokens whatever its flags.
    if facts and not (facts.reports_cached_tokens or parsed.api.token_route):
        return usage._replace(cached_tokens=None)
    return usage


def _check_prediction(decision: Decision, usage: Usage, now: float) -> None:
    """Compare a reply's cached tokens with the prediction, and correct the index."""
    target, batches_before = decision.target, decision.batches_before
    if target.worker.removed:
        return
    prompt, predicted = decision.context.prompt, decision.overlap_tokens
    block_size, actual = target.index.shape.block_size, usage.cached_tokens
    is_same_prompt = prompt.exact and usage.prompt_tokens in (None, prompt.length)
    is_exact = actual is not None and is_same_prompt and target.worker.hears_events(target, now)
    match = decision.context.matches.get(target.index.id, NO_MATCH)
    cause: Miss = "overload" if any(target.worker.gauges.waiting.values()) else "unexplained"
    if is_same_prompt and actual is not None and actual < max(match):
        if target.index.disbelieve(prompt, actual, max(match), decision.revision):
            cause = "unexplained"
        elif actual < match[ANY_TIER]:  # Events have told of the eviction since the decision.
            cause = "overload"
    if is_exact and actual is not None and predicted == match[ANY_TIER]:
        target.worker.note_hit(predicted, actual, block_size)
    if not prompt.exact and usage.prompt_tokens and prompt.length:
        # Stand-in tokens are counted in other units than the engine's.
        length = usage.prompt_tokens
        predicted = predicted * length // prompt.length
    else:
        length = prompt.length
        target.worker.accuracy.estimated_tokens += 0 if prompt.exact else length
    target.worker.accuracy.note_reply(
        length, predicted, actual, block_size if is_exact else None, cause
    )

    if decision.pull and actual is not None:
        check_pull(decision.pull, actual, now)
    computed = length - max(match[ANY_TIER], actual or 0)
    if computed > block_size or (length > block_size and not batches_before):
        target.silence.note_request(batches_before, now)
