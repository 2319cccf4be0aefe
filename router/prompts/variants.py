"""Notices workers of one name that differ in tokenizer or chat template, as during a rollout."""

import asyncio
from contextlib import suppress
from weakref import WeakKeyDictionary

from indexer.kernel import xxh3
from router.engines.client import CallFailed
from router.engines.rendering.common import function_tool, tool_call, tool_message
from router.engines.text import Json, PromptText, objects_in
from router.engines.tokenize_routes import tokenize
from router.fleet.worker import Worker

_RETRY_SECONDS = 10.0
_WORDS = "Is the café open at 7:30?\n  Answer in a word."
_ASKING = {"role": "user", "content": _WORDS}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [tool_call("call00001", "f", {})]}
_ANSWERING = {"role": "assistant", "content": "Yes."}
# The first of these that a worker takes is its sample.
_SAMPLES: tuple[Json, ...] = (
    {
        "messages": [_ASKING, _CALLING, tool_message("call00001", "t"), _ANSWERING, _ASKING],
        "tools": [function_tool({"name": "f", "description": "d", "parameters": {}})],
    },
    {"messages": [_ASKING, _ANSWERING, _ASKING]},
    {"prompt": _WORDS},
)


class TokenVariants:
    """Owns what each of a model's workers made of one sample, and groups the workers by it."""

    def __init__(self) -> None:
        self.groups: dict[int, list[Worker]] = {}
        """By a hash of their sample. Empty while the workers agree."""
        self._samples: WeakKeyDictionary[Worker, int] = WeakKeyDictionary()
        self._turn = 0

    async def sample(self, worker: Worker) -> None:
        self._samples.pop(worker, None)
        while True:
            with suppress(CallFailed):
                sample = await _sample_of(worker)
                break
            await asyncio.sleep(_RETRY_SECONDS)
            if worker.removed or not worker.health.up or worker in self._samples:
                return
        if sample is None:
            return
        # A template may print the date, so an older sample that differs is taken again.
        for older, other in {s: w for w, s in self._samples.items() if s != sample}.items():
            with suppress(CallFailed):
                if await _sample_of(other) == sample:
                    self._samples |= {w: sample for w, s in self._samples.items() if s == older}
        self._samples[worker] = sample

    def regroup(self, workers: list[Worker]) -> None:
        by_sample: dict[int, list[Worker]] = {}
        for worker in workers:
            if worker in self._samples and worker.state not in ("unhealthy", "draining"):
                by_sample.setdefault(self._samples[worker], []).append(worker)
        self.groups = by_sample if len(by_sample) > 1 else {}

    def groups_for(self, text: PromptText) -> list[list[Worker]]:
        """A later turn may be cached in any group's tokens. New chats take the groups in turn."""
        groups = list(self.groups.values())
        messages = objects_in(text.chat.get("messages")) if groups else None
        if not messages or any(message.get("role") == "assistant" for message in messages):
            return groups
        self._turn += 1
        return [groups[self._turn % len(groups)]]

    def variant_of(self, worker: Worker) -> int | None:
        return self._samples.get(worker) if self.groups else None

    def complaint(self) -> str | None:
        if not self.groups:
            return None
        one, other, *_ = (group[0].id for group in self.groups.values())
        return (
            f"{one} and {other} serve one name with different "
            "tokenizers or chat templates, so a worker of each kind is asked for a prompt's "
            "tokens. That is to be expected during a rollout. Otherwise, start them alike."
        )


async def _sample_of(worker: Worker) -> int | None:
    """Raises `CallFailed` only if asking again may help."""
    for body in _SAMPLES:
        if not (worker.client and worker.model):
            break
        try:
            asking = tokenize(
                worker.client, worker.model, PromptText(body, 0), worker.engine.rendering
            )
            return xxh3((await asking).tokens)
        except CallFailed as error:
            if error.is_passing:
                raise
            if error.status not in (400, 422):
                break
    return None
