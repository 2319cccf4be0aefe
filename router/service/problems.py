"""What is wrong with the router itself, rather than with one worker."""

import time
from collections.abc import Iterator

from router.scheduling.pressure import pressures, tier_tokens_needed
from router.service.service import Service
from router.telemetry.problems import Problem

_MOST_OF_A_KIND = 10
_MEMORY_NOTICE_SECONDS = 60.0


def router_problems(service: Service) -> Iterator[Problem]:
    if not service.fleet.workers:
        yield Problem("no_workers", "There are no workers. Give --worker URL, or POST /v1/workers.")
    if service.empty_api_key:
        yield Problem(
            "api_key_empty",
            f"{service.empty_api_key} is empty, so the router runs without that key. "
            "Give it a key, or remove it if none is meant.",
        )
    if limit := service.requests.limits.problem(time.monotonic()):
        yield Problem("router_limit", limit)
    yield from _oversubscriptions(service)
    if service.replica and service.replica.link.error:
        yield Problem(
            "redis_down",
            f"{service.replica.link.error}. Routing goes on, but changes are refused and other "
            "replicas' load is unseen. Check --redis-url.",
        )
    if service.replica and (denial := service.replica.link.denial):
        yield Problem(
            "redis_denied",
            f"{denial}. Routing goes on. Give the user the commands that docs/redis.md lists, "
            "and the keys and channels that start with redis_prefix.",
        )
    if service.replica and service.replica.link.is_full:
        yield Problem(
            "redis_full",
            "Redis has reached its maxmemory. Pushed batches get 503 until old ones are trimmed, "
            "and snapshots may not be saved. If it lasts or recurs, raise maxmemory.",
        )
    if time.monotonic() - service.memory.refused_at < _MEMORY_NOTICE_SECONDS:
        yield Problem(
            "memory_full",
            f"Requests got 429 because the memory budget of {service.memory.limit_bytes >> 20} MiB "
            "was full. Add memory or replicas, or release reservations sooner.",
        )
    if service.folder and service.folder.error:
        yield Problem("state_dir_failed", f"State cannot be saved in {service.folder.error}.")
    for store in service.stores:
        for note in store.set_aside_notes[:_MOST_OF_A_KIND]:
            yield Problem("record_unreadable", note)
    for note in list(service.registry.refused.values())[:_MOST_OF_A_KIND]:
        yield Problem("worker_left_out", note)
    for discovery in service.discoveries:
        if discovery.error:
            yield Problem("discovery_problem", discovery.error)
    if (slot := service.prompts.reader.given_slot) and slot.error:
        yield Problem(
            "tokenizer_failed",
            f"--tokenizer {slot.name} cannot be loaded: {slot.error}. "
            "Name a hub model or a folder with tokenizer.json; a gated model needs HF_TOKEN.",
        )
    if service.tenants.error:
        yield Problem("tenants_file_bad", service.tenants.error)
    if service.recorder and service.recorder.error:
        yield Problem("record_failed", f"--record cannot write: {service.recorder.error}.")


def _oversubscriptions(service: Service) -> Iterator[Problem]:
    for pressure in pressures(service.fleet, service.scheduler, time.monotonic()):
        if not pressure.is_oversubscribed:
            continue
        if pressure.is_admission_on:
            effect = (
                f"Cached ones keep running, while {pressure.cold_requests:,} cold request(s) wait, "
                f"the longest for {pressure.longest_wait_seconds:.0f} s."
            )
        else:
            flag = "--no-admission" if service.options.hold else "--no-hold"
            effect = (
                "They evict each other, so most turns are computed anew. Switch admission on: "
                f"start the router without {flag}."
            )
        needed = tier_tokens_needed(service.fleet.model(pressure.model), time.monotonic())
        yield Problem(
            "caches_oversubscribed",
            f"The sessions of {pressure.model} no longer fit in its workers' caches. {effect} "
            f"Add workers, or give each rank a CPU tier of about {round(needed, -3) or needed:,} "
            "tokens, which would hold the sessions of the last five minutes.",
        )
