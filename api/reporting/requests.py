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
    """The last minute of each tenant. One whose every request was refused has no usage."""
    views = []
    for name in usages.keys() | window.tenant_labels():
        usage = usages.get(name)
        views.append(
            asdict(window.tenant(name))
            | {
                "name": name,
                "weight": usage and usage.weight,
                "held": usage.held if usage else 0,
                "prefill_seconds": window.prefill_seconds(
                    name, usage.prefill_seconds if usage else 0
                ),
            }
        )
    return views
