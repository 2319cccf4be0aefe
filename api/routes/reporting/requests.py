"""Recent requests and tenants, as the dashboard shows them."""

import time
from dataclasses import asdict
from typing import Any

from router.service.service import Service
from router.telemetry.requests.record import RequestRecord


def request_view(record: RequestRecord, now: float) -> dict[str, Any]:
    explanation = record.explanation or {}
    return record.fields(now) | {
        "key": f"{record.id} {record.arrived_at}",  # A client may use one id again.
        "at": time.time() - (now - record.arrived_at),
        "ending": record.ending,
        "is_held": record.is_held,
        "failed_attempts": [
            {"worker": attempt.worker, "failure": attempt.failure}
            for attempt in record.attempts
            if attempt.failure
        ],
        "candidates": explanation.get("candidates"),
        "why_no_candidates": None if explanation else _why_no_candidates(record),
    }


def _why_no_candidates(record: RequestRecord) -> str:
    if record.is_held:
        return "held"
    if not record.attempts:
        return "unrouted"
    return "dropped" if record.is_explanation_dropped else "unsampled"


def tenant_views(service: Service, now: float) -> list[dict[str, Any]]:
    """Each tenant's last minute and open requests. One that was always refused has no usage."""
    window, usages = service.journal.window, service.scheduler.accounts.by_label
    figures = {name: window.tenant(name) for name in usages.keys() | window.tenant_labels()}
    for record in service.journal.recent.open:
        if record.parsed_at is not None and record.tenant_label in figures:
            figures[record.tenant_label].add_open(record, now)
    views = []
    for name, own in figures.items():
        usage, listed = usages.get(name), service.tenants.listed.get(name)
        prefill_seconds = window.prefill_seconds(name, usage.prefill_seconds if usage else 0)
        views.append(
            asdict(own)
            | {
                "name": name,
                "priority": listed.priority if listed else 0,
                "weight": usage and usage.weight,
                "held": usage.held if usage else 0,
                "prefill_seconds": prefill_seconds,
            }
        )
    return views
