"""Switches on the access log and the spans, where the settings or the environment ask for them."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from typing import TYPE_CHECKING

from api.server.settings import Settings
from router.tasks import in_daemon_thread
from router.telemetry.requests.access_log import AccessLog
from router.telemetry.requests.journal import RequestJournal

if TYPE_CHECKING:
    from router.telemetry.requests.spans import OtlpTracer

log = logging.getLogger(__name__)
_STANDARD_OUTPUT = 1
_LAST_EXPORT_SECONDS = 3.0


@asynccontextmanager
async def request_sinks(settings: Settings, journal: RequestJournal) -> AsyncIterator[None]:
    if settings.access_log:
        journal.access_log = AccessLog(_STANDARD_OUTPUT, as_json=settings.log_format == "json")
    tracer = journal.tracer = _tracer()
    try:
        yield
    finally:
        if journal.access_log:
            await in_daemon_thread(journal.access_log.close)
        if tracer:
            with suppress(TimeoutError):
                await asyncio.wait_for(in_daemon_thread(tracer.close), _LAST_EXPORT_SECONDS)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _tracer() -> "OtlpTracer | None":
    """Platforms set these variables for every Pod, so one that cannot be obeyed only warns."""
    exporter = _variable("OTEL_TRACES_EXPORTER")
    has_endpoint = _variable("OTEL_EXPORTER_OTLP_ENDPOINT") or _variable(
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
    )
    is_off = _variable("OTEL_SDK_DISABLED") == "true" or exporter == "none"
    if is_off or not (exporter or has_endpoint):
        return None
    if exporter and "otlp" not in exporter.replace(" ", "").split(","):
        log.warning("Spans are off: OTEL_TRACES_EXPORTER is %r, and only otlp is known", exporter)
        return None
    try:
        from router.telemetry.requests.spans import OtlpTracer

        return OtlpTracer(version("kvrouter"))
    except ImportError:
        log.warning("Spans are off: OTEL_* asks for them, but kvrouter[tracing] is not installed")
    except (ValueError, OSError) as error:
        log.warning("Spans are off: %s", error)
    return None
