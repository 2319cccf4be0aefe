"""Names the kind of a worker's error. Its message is left out, since it may quote the prompt."""

import re

from router.engines.streams import error_of
from router.requests.misrouting import LENGTH_WORDS

_READ_BYTES = 16 << 10
_NAME = re.compile(r"[A-Za-z][A-Za-z_]{0,47}")
_FIELD = re.compile(r"(?:body\.)?([a-z_]{1,40})(?:$|[.\[])")
_CAUSES = {
    "too long for the context": LENGTH_WORDS,
    "out of memory": re.compile(rb"(?i)out of memory"),
    "the engine has died": re.compile(rb"EngineDead|EngineCore encountered"),
    "the chat template": re.compile(rb"(?i)chat template|roles must alternate"),
}


def describe_answer(status: int, body: bytes) -> str:
    """Such as "it answered 400 (BadRequestError, too long for the context, in `max_tokens`)"."""
    opening = body[:_READ_BYTES]
    error = error_of(opening)
    names = (error.get("type"), error.get("code"))
    kinds = [*dict.fromkeys(n for n in names if isinstance(n, str) and _NAME.fullmatch(n))]
    kinds += [cause for cause, words in _CAUSES.items() if words.search(opening)][:1]
    if field := _FIELD.match(str(error.get("param") or "")):
        kinds.append(f"in `{field[1]}`")
    return f"it answered {status}" + (f" ({', '.join(kinds)})" if kinds else "")
