"""The few figures that the router reads from an engine's Prometheus page."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from router.engines.known import ENGINES

_FIELDS = {"process_start_time_seconds": "started"} | {
    # Every engine's series are read from every page, as a server may borrow another's names.
    series: figure
    for engine in ENGINES.values()
    for series, figure in engine.gauges.items()
}
_MAX_ADAPTERS = 1024
# A general parser takes some 10 ms over vLLM's 70 KB page, every second, for every worker.
_SAMPLE = re.compile(rf"\n({'|'.join(_FIELDS)})(\{{.*\}})? +(\S+)")
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


class EngineTimings(NamedTuple):
    """An engine's running totals over its finished requests."""

    requests: float = 0.0
    prefill_seconds: float = 0.0
    prefill_tokens: float = 0.0
    decode_seconds: float = 0.0
    output_tokens: float = 0.0


@dataclass(slots=True)
class Gauges:
    running: dict[int, float] = field(default_factory=dict)
    waiting: dict[int, float] = field(default_factory=dict)
    hit_tokens: float | None = None
    queried_tokens: float | None = None
    progress: float | None = None
    """The sum of the figures that change with every step of the engine."""
    timings: dict[str, float] = field(default_factory=dict)
    """The engine's running totals, by their names in `EngineTimings`."""
    block_size: int | None = None
    capacity_tokens: int | None = None
    prefix_caching: bool = True
    asleep: bool = False
    speculates: bool = False
    started_at: float | None = None
    adapter_slots: int | None = None
    adapters: Sequence[str] = ()
    """Those that have requests, the running ones first."""


def _whole(text: str | None) -> int:
    return int(text) if text and text.isdecimal() and len(text) < 13 else 0


def read_gauges(page: str) -> Gauges:
    gauges, newest_adapters = Gauges(), (-1.0, "")
    for name, label_text, number in _SAMPLE.findall("\n" + page):
        try:
            value = float(number)
        except ValueError:
            continue
        if not (math.isfinite(value) and value >= 0):
            continue
        if _FIELDS[name] == "adapters":
            # vLLM keeps a series for every set of adapters that it has had, with its last time.
            newest_adapters = max(newest_adapters, (value, label_text))
        else:
            _note(gauges, _FIELDS[name], dict(_LABEL.findall(label_text)), value)
    if newest_adapters[1]:
        _note_adapters(gauges, dict(_LABEL.findall(newest_adapters[1])))
    return gauges


def _note_adapters(gauges: Gauges, labels: dict[str, str]) -> None:
    gauges.adapter_slots = _whole(labels.get("max_lora")) or None
    # vLLM 0.32 names each adapter under both labels, in the order of their arrival.
    listed = ",".join(labels.get(f"{state}_lora_adapters", "") for state in ("running", "waiting"))
    gauges.adapters = list(dict.fromkeys(filter(None, listed.split(",")[:_MAX_ADAPTERS])))


def _note(gauges: Gauges, what: str, labels: dict[str, str], value: float) -> None:
    rank = _whole(labels.get("engine") or labels.get("dp_rank"))
    if what in ("running", "waiting"):
        # SGLang repeats a figure for each tensor-parallel rank.
        by_rank = gauges.running if what == "running" else gauges.waiting
        by_rank[rank] = max(by_rank.get(rank, 0.0), value)
    elif what == "hits":
        gauges.hit_tokens = (gauges.hit_tokens or 0) + value
    elif what == "queries":
        gauges.queried_tokens = (gauges.queried_tokens or 0) + value
    elif what == "progress":
        gauges.progress = (gauges.progress or 0) + value
    elif what in EngineTimings._fields:
        gauges.timings[what] = gauges.timings.get(what, 0.0) + value
    elif what == "capacity":
        gauges.capacity_tokens = int(value) or None
    elif what == "adapter_slots":
        gauges.adapter_slots = int(value) or None
    elif what == "started":
        gauges.started_at = value
    elif what == "drafts":
        gauges.speculates = True
    elif what == "sleep":
        gauges.asleep |= labels.get("sleep_state") == "awake" and not value
    else:
        size = _whole(labels.get("block_size"))
        gauges.block_size = size if 0 < size <= 2**20 else None
        by_blocks = size * _whole(labels.get("num_gpu_blocks"))
        gauges.capacity_tokens = _whole(labels.get("kv_cache_size_tokens")) or by_blocks or None
        gauges.prefix_caching = labels.get("enable_prefix_caching") != "False"
