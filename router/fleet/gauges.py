"""The few figures that the router reads from an engine's Prometheus page."""

import math
import re
from dataclasses import dataclass, field

_FIELDS = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "sglang:num_running_reqs": "running",
    "sglang:num_queue_reqs": "waiting",
    "llamacpp:requests_processing": "running",
    "llamacpp:requests_deferred": "waiting",
    "sglang:max_total_num_tokens": "capacity",
    "vllm:prefix_cache_hits_total": "hits",
    "vllm:external_prefix_cache_hits_total": "hits",
    "sglang:cached_tokens_total": "hits",
    "vllm:prefix_cache_queries_total": "queries",
    "sglang:prompt_tokens_total": "queries",
    "vllm:generation_tokens_total": "progress",
    "vllm:kv_cache_usage_perc": "progress",  # Only this moves during a long prefill.
    "sglang:realtime_tokens_total": "progress",
    "llamacpp:n_decode_total": "progress",
    "vllm:cache_config_info": "config",
    "vllm:engine_sleep_state": "sleep",
    "process_start_time_seconds": "started",
}
# A general parser takes some 10 ms over vLLM's 70 KB page, every second, for every worker.
_SAMPLE = re.compile(rf"\n({'|'.join(_FIELDS)})(\{{.*\}})? +(\S+)")
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


@dataclass(slots=True)
class Gauges:
    running: dict[int, float] = field(default_factory=dict)
    waiting: dict[int, float] = field(default_factory=dict)
    hit_tokens: float | None = None
    queried_tokens: float | None = None
    progress: float | None = None
    """The sum of the figures that change with every step of the engine."""
    block_size: int | None = None
    capacity_tokens: int | None = None
    prefix_caching: bool = True
    asleep: bool = False
    started_at: float | None = None


def _whole(text: str | None) -> int:
    return int(text) if text and text.isdecimal() and len(text) < 13 else 0


def read_gauges(page: str) -> Gauges:
    gauges = Gauges()
    for name, label_text, number in _SAMPLE.findall("\n" + page):
        try:
            value = float(number)
        except ValueError:
            continue
        if math.isfinite(value) and value >= 0:
            _note(gauges, _FIELDS[name], dict(_LABEL.findall(label_text)), value)
    return gauges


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
    elif what == "capacity":
        gauges.capacity_tokens = int(value) or None
    elif what == "started":
        gauges.started_at = value
    elif what == "sleep":
        gauges.asleep |= labels.get("sleep_state") == "awake" and not value
    else:
        size = _whole(labels.get("block_size"))
        gauges.block_size = size if 0 < size <= 2**20 else None
        by_blocks = size * _whole(labels.get("num_gpu_blocks"))
        gauges.capacity_tokens = _whole(labels.get("kv_cache_size_tokens")) or by_blocks or None
        gauges.prefix_caching = labels.get("enable_prefix_caching") != "False"
