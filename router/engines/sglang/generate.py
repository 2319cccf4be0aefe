"""SGLang's /generate, whose replies count their tokens in `meta_info`."""

import re

from router.engines.rendering.common import given
from router.engines.text import Json
from router.engines.token_route import Rollout, TokenRoute, first_of, object_or_first
from router.engines.usage import Usage, UsageReader

_MEDIA_FIELDS = ("image_data", "video_data", "audio_data", "input_embeds")
_COUNTS = (b"prompt_tokens", b"cached_tokens", b"completion_tokens")
# Logprobs of any length lie between these. Quotes in the model's own words are escaped.
_FIELD = re.compile(
    rb'"(?:meta_info"|id": ?"(?P<id>[^"]{1,200})"|(?P<name>%b)": ?(?P<count>\d{1,12})(?=\D))'
    % b"|".join(_COUNTS)
)
_LONGEST_FIELD_BYTES = 210
_MAX_REPLIES = 16_384


def _read(body: Json) -> Rollout:
    sampling = object_or_first(body.get("sampling_params"))
    completion = given(body, "model", "lora_path", "priority", "stream") | given(sampling, "n")
    completion |= {
        "prompt": body.get("input_ids") or body.get("text"),
        "cache_salt": first_of(body.get("cache_salt")),
        "max_tokens": sampling.get("max_new_tokens"),
        "use_beam_search": sampling.get("beam_width") not in (None, 0, 1),
        "prompt_embeds": bool(body.get("input_embeds")),
    }
    start = first_of(body.get("logprob_start_len"))
    if first_of(body.get("return_logprob")) and type(start) is int and start >= 0:
        completion["prompt_logprobs"] = 0  # The prompt is computed again from there on.
    return Rollout(completion, is_exact=not any(map(body.get, _MEDIA_FIELDS)))


class MetaInfoReader(UsageReader):
    """Adds up the latest counts of each reply. A batch has several, and a stream repeats each."""

    __slots__ = ("_by_id", "_latest", "_latest_has_id", "_totals", "_unread")

    def __init__(self) -> None:
        super().__init__()
        self._unread = b""
        self._totals: dict[bytes, int] = {}
        self._by_id: dict[bytes, dict[bytes, int]] = {}
        self._latest: dict[bytes, int] = {}
        self._latest_has_id = False

    def feed(self, chunk: bytes) -> None:
        super().feed(chunk)  # It counts the events, and finds the stream's end.
        data, read_to = self._unread + chunk, 0
        for found in _FIELD.finditer(data):
            read_to = found.end()
            if name := found["name"]:
                change = int(found["count"]) - self._latest.get(name, 0)
                self._latest[name] = int(found["count"])
                self._totals[name] = self._totals.get(name, 0) + change
            elif found["id"] and not self._latest_has_id:
                self._continue_reply(found["id"])
            elif not found["id"] and self._latest_has_id:
                self._latest, self._latest_has_id = {}, False
        self._unread = data[max(read_to, len(data) - _LONGEST_FIELD_BYTES) :]
        self.usage = Usage(*map(self._totals.get, _COUNTS))

    def _continue_reply(self, id: bytes) -> None:
        for name, count in self._by_id.pop(id, {}).items():
            if name in self._latest:
                self._totals[name] -= count
            self._latest.setdefault(name, count)
        self._by_id[id], self._latest_has_id = self._latest, True
        if len(self._by_id) > _MAX_REPLIES:
            del self._by_id[next(iter(self._by_id))]


ROUTE = TokenRoute(
    "sglang_generate",
    "/generate",
    "input_ids",
    _read,
    "max_new_tokens",
    MetaInfoReader,
    rank_field="routed_dp_rank",
    reads_model=False,
)
