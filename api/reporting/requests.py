"""Recent requests and tenants, as the dashboard shows them."""

import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from router.telemetry.requests.record import RequestRecord
from router.telemetry.requests.window import RequestWindow
from router.tenants.accounts import TenantUsage


def request_view(record: RequestRecord, now: float) -> dict[str, Any]:
    explanation = record.explanation or {}
    return record.fields(now) | {
        "key": f"{record.id} {record.arrived_at}",  # A client may use one id again.
        "at": time.time() - (now - record.arrived_at),
        "ending": record.ending,
        "is_held": record.held_since is not None,
        "failed_attempts": [
            {"worker": attempt.worker, "failure": attempt.failure}
            for attempt in record.attempts
            if attempt.failure
        ],
        "candidates": explanation.get("candidates"),
    }


def tenant_views(window: RequestWindow, usages: Mapping[str, TenantUsage]) -> list[dict[str, Any]]:
    """The last minute of each tenant that has sent a request."""
    return [
        asdict(window.tenant(name))
        | {
            "name": name,
            "weight": usage.weight,
            "in_flight": usage.in_flight,
            "held": usage.held,
            "prefill_seconds": window.prefill_seconds(name, usage.prefill_seconds),
        }
        for name, usage in usages.items()
    ]
