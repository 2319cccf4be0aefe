"""What the kernel's parsers must agree with, for property tests and the fuzzer alike."""

import msgspec

from indexer.events.decode import DECODE_ERRORS
from indexer.kernel import Segments, count_values, cut_tokens, engine_hash, split_batch
from indexer.kernel.packed import MAX_TOKEN, pack_hashes, pack_tokens

INVALID = object()
_PLACES = {"block_hashes": 1, "token_ids": 3, "extra_keys": 8}
_raw_list = msgspec.msgpack.Decoder(list[msgspec.Raw])


def _decoded(decode, data):
    try:
        return decode(data)
    except (*DECODE_ERRORS, TypeError, OverflowError, ValueError):
        return INVALID


def are_tokens(value):
    return type(value) is list and all(type(x) is int and 0 <= x <= MAX_TOKEN for x in value)


def check_cut_tokens(body):
    """Return whether the kernel took the tokens."""
    rest, tokens = cut_tokens(body, b"token_ids")
    if tokens is None:
        assert rest == body
        return False
    whole, left = _decoded(msgspec.json.decode, body), _decoded(msgspec.json.decode, rest)
    if whole is INVALID:
        assert left is INVALID
    else:
        assert are_tokens(whole["token_ids"])
        assert tokens == pack_tokens(whole["token_ids"])
        assert left == whole | {"token_ids": None}
    return True


def check_split_batch(payload):
    """Return whether the kernel took the payload for a batch."""
    parts = _decoded(_raw_list.decode, payload)
    is_batch = parts is not INVALID and len(parts) >= 2
    events = _decoded(_raw_list.decode, parts[1]) if is_batch else INVALID
    try:
        rest, raw_events = split_batch(payload)
    except ValueError:
        assert events is INVALID
        return False
    assert events is not INVALID
    assert _raw_list.decode(rest) == [parts[0], msgspec.Raw(b"\xc0"), *parts[2:]]
    assert sum(raw.count for raw in raw_events) == len(events)
    remaining = iter(events)
    for raw in raw_events:
        run = [_decoded(msgspec.msgpack.decode, next(remaining)) for _ in range(raw.count)]
        if not any(event is INVALID for event in run):
            _check_run(raw, run)
    return True


def _check_run(raw, run):
    hashes = [_packed_hashes(_field(event, "block_hashes")) for event in run]
    assert raw.hashes == (None if None in hashes else b"".join(hashes))
    for event in run:
        tokens, paired = _packed_tokens(_field(event, "token_ids"))
        assert raw.tokens == tokens
        assert tokens is None or raw.paired == paired
        assert len(run) == 1 or not tokens
        extra = _field(event, "extra_keys")
        taken = {
            "block_hashes": raw.hashes is not None,
            "token_ids": tokens is not None,
            "extra_keys": type(extra) is list and all(entry is None for entry in extra),
        }
        for name in filter(taken.get, taken):
            event[name if type(event) is dict else _PLACES[name]] = None
        assert repr(msgspec.msgpack.decode(raw.fields)) == repr(event) or "Ext" in repr(event)


def _field(event, name):
    if type(event) is list:
        event = {field: event[at] for field, at in _PLACES.items() if at < len(event)}
    return event.get(name) if type(event) is dict else None


def _packed_hashes(names):
    if type(names) is not list or not all(type(x) in (int, bytes, str) for x in names):
        return None
    names = [x.encode() if type(x) is str else x for x in names]
    return pack_hashes(x if type(x) is int else engine_hash(x) for x in names)


def _packed_tokens(value):
    if are_tokens(value):
        return pack_tokens(value), False
    if type(value) is list and all(are_tokens(pair) and len(pair) == 2 for pair in value):
        tokens = [value[0][0], *(pair[1] for pair in value)]
        if [pair[0] for pair in value] == tokens[:-1]:
            return pack_tokens(tokens), True
    return None, False


def check_segments(rng):
    """Segments join up to their text, and two have one key only if they are equal."""
    separator = rng.choice(["<s>", "<", "<é>", "—s—", "🙂!"])
    parts = [separator, separator, separator[:1], "a", "b", "é", "—", "🙂", "\0", "\ud800"]
    parts = parts[: rng.randint(4, len(parts))]
    text_by_key = {}
    for _ in range(4):
        pieces = ["".join(rng.choices(parts, k=rng.randrange(6))) for _ in range(rng.randrange(5))]
        most_cuts = rng.choice([0, 2, 1000])
        segments = Segments(pieces, separator, 7, most_cuts)
        texts = [segments.text(at) for at in range(len(segments.keys))]
        assert separator.join(texts) == "".join(pieces)
        assert len(texts) - 1 == min(most_cuts, sum(piece.count(separator) for piece in pieces))
        for at, (key, text) in enumerate(zip(segments.keys, texts, strict=True)):
            assert text_by_key.setdefault(key, (at == 0, text)) == (at == 0, text)


def check_count_values(data):
    assert count_values(data) == sum(map(data.count, b",[{"))
