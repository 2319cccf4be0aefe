"""Reads the recorded vLLM scenarios as batches to deliver and questions to ask, in order."""

import base64
import json
from typing import NamedTuple

from tests.support.tools import CAPTURES

VLLM_CAPTURES = sorted(path.stem for path in (CAPTURES / "vllm").glob("*.jsonl"))
JUDGED_REQUESTS = 209


class Frame(NamedTuple):
    rank: int
    topic: bytes
    seq: int
    payload: bytes


class Question(NamedTuple):
    rank: int
    body: dict
    """What to send to /v1/overlap, but for `model`."""
    cached_tokens: int
    note: str


class Capture(NamedTuple):
    ranks: int
    steps: list

    @property
    def questions(self):
        return [step for step in self.steps if isinstance(step, Question)]


def read_lines(name):
    return [json.loads(line) for line in (CAPTURES / name).read_bytes().splitlines()]


def read_capture(name):
    """Requests that events cannot predict are left out; tests/captures/vllm/README.md says why."""
    meta, *lines = read_lines(f"vllm/{name}.jsonl")
    steps, restart_is_unseen = [], False
    for line in lines:
        if line["kind"] == "frame":
            restart_is_unseen = False
            steps.append(frame_of(line))
        elif line.get("event") == "restarted":
            restart_is_unseen = True
        elif line["kind"] == "request" and not restart_is_unseen and _is_predictable(line):
            steps.append(_question_of(line, meta["model"]))
    return Capture(1 + max(step.rank for step in steps), steps)


def frame_of(line):
    payload = base64.b64decode(line["payload_b64"])
    return Frame(line.get("socket", 0), line["topic"].encode(), line["seq"], payload)


def _is_predictable(request):
    return "unpredictable" not in request and "prompt_embeds" not in request["body"]


def _question_of(request, base_model):
    sent, body = request["body"], {"token_ids": request["prompt_token_ids"]}
    if sent["model"] not in {"base", base_model}:
        body["lora_name"] = sent["model"]
    if salt := sent.get("cache_salt"):
        body["cache_salt"] = salt
    if rendered := request.get("render_features"):
        places = rendered["mm_placeholders"]["image"]
        body["media"] = [
            {"id": identifier, "offset": place["offset"], "length": place["length"]}
            for identifier, place in zip(rendered["mm_hashes"]["image"], places, strict=True)
        ]
    rank = request.get("headers", {}).get("X-data-parallel-rank", 0)
    return Question(int(rank), body, request["cached_tokens"], request["note"])
