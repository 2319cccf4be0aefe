"""Finds the media in a chat, Messages or Responses body, and swaps them for other parts."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from indexer.kernel import xxh3
from router.engines.text import ApiName, Json, as_bytes, is_media, text_of

Path = tuple[str | int, ...]
_NESTED = ("content", "output")
_IMAGE_TYPES = ("image_url", "input_image", "image")
_URL_FIELDS = ("image_url", "audio_url", "video_url", "file_url", "source")
# S3, Google Cloud Storage, CloudFront and Azure sign a URL with these parameters.
_SIGNATURE = re.compile(
    r"(?i)[?&](x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|policy|sig|s[et]|sk[et])=[^&]*"
)
_BLANK_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAD0lEQVR42mNg"
    "GAWjgHwAAAJAAAHgTR1EAAAAAElFTkSuQmCC"
)


class MediaPart(NamedTuple):
    """One image, sound or video in a body."""

    path: Path
    digest: int
    """Of its bytes or its URL. It is the same on every API and on every replica."""
    likeness: int
    """The digest without a URL's signature, which a client may renew on every turn."""
    is_image: bool
    is_remote: bool
    """Whether a worker must fetch it."""
    size_bytes: int
    number: int = 0
    """How many of its kind come before it, if the prompt may show that."""


class MediaMessage(NamedTuple):
    """A message that has media."""

    parts: list[MediaPart]
    outline: int
    """A hash of all that a template may heed around its media, which leaves out its words."""


def turns_of(body: Json, api: ApiName) -> tuple[str, list[Any]]:
    """The name of the body's list of messages, and that list."""
    name = "input" if api == "responses" else "messages"
    return name, body[name] if isinstance(body.get(name), list) else []


def media_messages(body: Json, api: ApiName) -> list[MediaMessage]:
    name, turns = turns_of(body, api)
    found = []
    for at, message in enumerate(turns):
        if type(message) is not dict or message.get("type") == "reasoning":
            continue
        pieces = list(_pieces(message, (name, at)))
        parts = {path: _part(path, piece) for path, piece in pieces if _is_medium(piece, api)}
        if parts:
            around = [parts[p].digest if p in parts else _edges(piece) for p, piece in pieces]
            outline = repr((api, message.get("role"), [p[2:] for p in parts], around))
            # Engines put a message's tool results before its own parts.
            in_order = sorted(parts.values(), key=lambda part: -len(part.path))
            found.append(MediaMessage(in_order, xxh3(as_bytes(outline))))
    return found


def as_words(part: MediaPart, api: ApiName) -> Json:
    """A text part to stand in its place. Tokenizers do not join digits to the words beside them."""
    return {"type": "input_text" if api == "responses" else "text", "text": f"{part.likeness:020}"}


def blank_image(api: ApiName) -> Json:
    if api == "messages":
        source = {"type": "base64", "media_type": "image/png", "data": _BLANK_PNG}
        return {"type": "image", "source": source}
    url = f"data:image/png;base64,{_BLANK_PNG}"
    if api == "responses":
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "image_url", "image_url": {"url": url}}


def with_parts(body: Json, parts: Mapping[Path, Json]) -> Json:
    """A body with other parts at these paths. It shares all else with the original."""
    copies: dict[Path, Any] = {(): body.copy()}
    for path, part in parts.items():
        for depth in range(1, len(path)):
            if path[:depth] not in copies:
                parent, step = copies[path[: depth - 1]], path[depth - 1]
                parent[step] = copies[path[:depth]] = parent[step].copy()
        copies[path[:-1]][path[-1]] = part
    changed: Json = copies[()]
    return changed


def _pieces(holder: Json, path: Path) -> Iterator[tuple[Path, object]]:
    for name in _NESTED:
        listed = holder.get(name)
        for at, piece in enumerate(listed) if type(listed) is list else ():
            yield (*path, name, at), piece
            if len(path) == 2 and type(piece) is dict and piece.get("type") == "tool_result":
                yield from _pieces(piece, (*path, name, at))


def _is_medium(piece: Any, api: ApiName) -> bool:
    return is_media(piece) and (api != "messages" or piece.get("type") == "image")


def _part(path: Path, piece: Any) -> MediaPart:
    url = _url_of(piece)
    content = as_bytes(url or {k: v for k, v in piece.items() if k != "cache_control"})
    seed = xxh3(as_bytes(piece.get("uuid")))
    digest = likeness = xxh3(content, seed)
    is_remote = bool(url) and url[:5].lower() != "data:"
    if is_remote:
        likeness = xxh3(as_bytes(_SIGNATURE.sub("", url)), seed)
    is_image = piece.get("type") in _IMAGE_TYPES
    return MediaPart(path, digest, likeness, is_image, is_remote, len(content))


def _url_of(piece: Json) -> str:
    url = next(filter(None, map(piece.get, _URL_FIELDS)), None)
    if isinstance(url, dict) and url.get("type") == "base64":
        return f"data:{url.get('media_type')};base64,{url.get('data')}"
    url = url.get("url") if isinstance(url, dict) else url
    return url if isinstance(url, str) else ""


def _edges(piece: object) -> object:
    """White space gives other tokens beside an image than beside words."""
    text = text_of(piece) if isinstance(piece, dict) and "type" in piece else piece
    if not (isinstance(text, str) and text):
        return piece.get("type") if isinstance(piece, dict) else None
    return text[: len(text) - len(text.lstrip())], text[len(text.rstrip()) :]
