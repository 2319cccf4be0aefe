"""Turns a worker's silent failures into messages, each with its likely fix."""

from collections.abc import Iterator
from typing import NamedTuple

from router.fleet.worker import Worker

_SHOWN_SECONDS = 600.0
_MANY_SKIPPED_SHARE = 0.2
_MANY_SKIPPED = 10


class Problem(NamedTuple):
    code: str
    message: str


def problems_of(worker: Worker, now: float) -> list[Problem]:
    if _is_in_maintenance(worker):
        return []
    found = [*_reach(worker), *_events(worker, now), *_hits(worker), *_pool(worker)]
    found += _peer(worker, now)
    return found + [Problem(*notice) for notice in worker.notices.items()]


def _is_in_maintenance(worker: Worker) -> bool:
    """A worker is drained so that its engine can be stopped, and then that is no fault."""
    health = worker.health
    is_down = not health.passed_last_check and not health.key_refused
    return worker.spec.draining and not worker.is_unready and is_down


def _reach(worker: Worker) -> Iterator[Problem]:
    health = worker.health
    if health.key_refused or health.request_refused:
        yield Problem(
            "key_refused",
            "The worker refused the router's key (401 or 403). "
            "Set --worker-key, or this worker's `api_key`, to the engine's --api-key.",
        )
    elif health.is_stalled and health.passed_last_check:
        yield Problem(
            "stalled",
            "It passes its health check, but has work and generates nothing. Check the engine's "
            "log, and restart it. If it is only slow, raise stall_seconds.",
        )
    elif health.is_broken and health.up:
        yield Problem(
            "failing",
            f"Its last {health.strikes} requests failed ({health.last_strike}). It gets traffic "
            "because too few workers are left, or to see if it has recovered. Check its log.",
        )
    elif health.error and health.answers:
        yield Problem(
            "failing",
            f"{worker.spec.url} answers with errors, so it takes no traffic: {health.error}. "
            "Check the engine's log. It is tried again by itself.",
        )
    elif health.error:
        yield Problem(
            "unreachable",
            f"{worker.spec.url} takes no traffic: {health.error}. "
            "Check the URL and the engine's log. It rejoins by itself.",
        )
    # SGLang turns its cache off on a decode worker, which computes no prompts.
    if not worker.caches_prefixes and not worker.needs_prefiller:
        yield Problem("prefix_caching_off", worker.engine.caching_fix)
    if worker.numbering.is_refused:
        ranks = ", ".join(str(target.rank) for target in worker.targets[:16])
        yield Problem(
            "rank_refused",
            f"The worker refuses the router's X-data-parallel-rank for the ranks {ranks}, so it "
            "picks a rank itself and hits are lost. List only this server's ranks in its `events`.",
        )


def why_unconnected(worker: Worker) -> str:
    """A sentence on the first event socket that does not answer, or "" if all do."""
    down = [f.source.events for f in worker.followers if not f.subscriber.connected]
    if not down:
        return ""
    cause = ""
    if len(down) < len(worker.followers):
        cause = (
            " A rank on another node is dialled at the worker's host if it binds a fixed port: "
            "give vLLM tcp://*:0, or list each rank's address in the worker's `events`."
        )
    elif "[" in down[0]:
        cause = " vLLM's tcp://*:PORT listens on IPv4 only: use tcp://*:0."
    return f"Nothing answers at {down[0]}.{cause}"


def _events(worker: Worker, now: float) -> Iterator[Problem]:
    # An engine that caches nothing has nothing to announce.
    fix = worker.engine.events_fix if worker.caches_prefixes else None
    targets = worker.targets
    is_known_off = worker.facts and worker.facts.engine and not worker.followers
    silent = [t for t in targets if t.silence.is_suspect(t.stream.batches, now)]
    if fix and silent:
        cause = f" {why_unconnected(worker)}".rstrip()
        yield Problem("no_events", f"It gets traffic but no events arrive.{cause} {fix}")
    elif fix and is_known_off and not any(t.stream.batches for t in targets):
        yield Problem("no_events", f"It names no event socket, so its hits are guessed. {fix}")
    for follower in worker.followers:
        if follower.replay_error:
            yield Problem(
                "replay_failed",
                f"The replay socket {follower.source.replay} failed: {follower.replay_error}. "
                "Check the engine's replay_endpoint, and that the router can reach it.",
            )
    for target in targets:
        name, index = f"Rank {target.rank}", target.index
        if target.stream.lost and now - target.stream.lost[0] < _SHOWN_SECONDS:
            yield Problem(
                "events_lost",
                f"{name} has a gap: {target.stream.lost[1]}. What was lost is learnt again "
                "from new traffic. A replay_endpoint with enough buffer_steps fills gaps.",
            )
        shed_at = worker.streams.index.shed_at.get(index.id)
        if shed_at is not None and now - shed_at < _SHOWN_SECONDS:
            yield Problem(
                "index_full",
                f"{name}'s blocks were shed at the limit of {worker.streams.index.max_blocks} "
                "blocks. Raise max_blocks, or give the router more memory.",
            )
        skipped = index.skipped.total()
        if skipped >= max(_MANY_SKIPPED, _MANY_SKIPPED_SHARE * (skipped + index.applied)):
            reason = index.skipped.most_common(1)[0][0]
            advice = (
                "The router joined after their parents were stored; routing heals this."
                if reason == "unknown_parent"
                else "Check the engine's release against docs/engines.md."
            )
            yield Problem(
                "events_skipped",
                f"{name} had {skipped} events skipped, mostly as {reason}. {advice}",
            )


def _hits(worker: Worker) -> Iterator[Problem]:
    accuracy = worker.accuracy
    if accuracy.replies_disagree or accuracy.counters_disagree:
        evidence = "replies" if accuracy.replies_disagree else "hit counters"
        cause = (
            "It is overloaded: cached prompts are evicted while their requests wait in its "
            "queue. Add workers or send it less, and keep admission on."
            if accuracy.blames_overload
            else f"Run `kvrouter doctor --worker {worker.spec.url}`; the usual causes are lost "
            "events, another tokenizer, and kv_cache_report_mode full without the worker's "
            "`report_mode`."
        )
        yield Problem(
            "predictions_miss", f"The engine's {evidence} disagree with the predicted hits. {cause}"
        )


def _peer(worker: Worker, now: float) -> Iterator[Problem]:
    if worker.spec.peer and not worker.peer_group:
        yield Problem("peer_ignored", "Only vLLM can pull from a peer. Remove its `peer`.")
    avoided = {id: last for id, last in worker.peering.avoided.items() if now < last.until}
    if avoided:
        id, last = next(iter(avoided.items()))
        yield Problem(
            "pulls_failing",
            f"A pull from {id} {'was slow' if last.cause == 'slow' else 'missed'}, so this worker "
            f"computes those prefixes itself for {last.until - now:.0f} s. If that recurs, run "
            "`kvrouter doctor` on both workers, with --peer-port.",
        )


def _pool(worker: Worker) -> Iterator[Problem]:
    pool, layout = worker.streams.traits.pool, worker.spec.pool
    if pool and layout and pool.error:
        yield Problem(
            "pool_unreachable",
            f"The pool's master at {layout.master} failed: {pool.error}. Name its HTTP port.",
        )
    if pool and pool.saw_short_hashes:
        yield Problem(
            "pool_needs_full_hashes",
            "Pool keys need full hashes. Start vLLM with VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES=0.",
        )
