"""One line a record, for a terminal or as JSON."""

import json
import logging
import re
from datetime import UTC, datetime

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_FIELDS = ("request_id", "traceparent", "worker", "status", "reason")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value}" for name, value in _fields_of(record).items())
        # Callers' text must not start a line of its own, or steer the terminal.
        message = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], record.message + fields)
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname:7} {message}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        trace = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(entry | _fields_of(record) | trace)


def _fields_of(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name in _FIELDS if (value := getattr(record, name, None)) is not None}


def configure_logs(form: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if form == "json" else _Text())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    for package in ("api", "router", "indexer"):
        logging.getLogger(package).setLevel(level.upper())
    hub = logging.getLogger("huggingface_hub")
    hub.addFilter(lambda record: record.levelno >= logging.ERROR)
