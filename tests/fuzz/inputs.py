"""Random inputs that are nearly right, which is what gets past a parser's first lines."""

import json
import struct
from itertools import pairwise

import msgspec

from indexer.kernel import xxh3
from tests.support.events import as_array, batch, cleared, offloaded, removed, stored

_TELLING_BYTES = (
    b'\0\x7f\x80\x90\x91\x92\xc0\xc1\xc4\xc9\xcc\xcd\xce\xcf\xd3\xdb\xdc\xdd\xdf\xff"\\,[]{} 09'
)
_MARKER_LOOKALIKES = [0xCC, 0xCDCD, 0xCECE, 0xCCCDCE, 0xCECECECE, 0, 127, 128, 2**32 - 1]


def random_tokens(rng, count=None):
    count = rng.choice([0, 1, 5, 63, 64, 65, 130, 300]) if count is None else count
    widths = rng.choice([[7], [16], [7, 8, 16, 18], [3, 17, 27, 32]])
    return [
        rng.choice(_MARKER_LOOKALIKES)
        if rng.random() < 0.05
        else rng.getrandbits(rng.choice(widths))
        for _ in range(count)
    ]


def random_body(rng):
    members = [("token_ids", random_tokens(rng)), ("model", 'm"\\'), ("x", {"token_ids": [[1]]})]
    rng.shuffle(members)
    layout = rng.choice([{"separators": (",", ":")}, {}, {"indent": 1}])
    return json.dumps(dict(members[: rng.randint(1, 3)]), **layout).encode()


def random_event(rng):
    names = [0, 1, 2, 3, -1, 2**63, 2**64 - 1, b"", bytes(32), bytes(70), "ab" * 32]
    hashes, size = rng.choices(names, k=rng.randint(0, 5)), rng.choice([1, 4, 16, 16, 16, 70])
    group, kind = rng.choice([(0, None), (0, None), (1, "mamba"), (2, "sliding_window")])
    tokens = random_tokens(rng, len(hashes) * size + (rng.random() < 0.1))
    if rng.random() < 0.1:
        tokens = list(pairwise([0, *tokens]))
    medium = rng.choice(["GPU", "GPU", "CPU", "cpu", "STORAGE", None])
    fields = {
        "extra_keys": rng.choice([None, [None] * len(hashes), [["salt", ["ab" * 32, -1], b"e"]]]),
        "group_idx": group,
        "kv_cache_spec_kind": kind,
        "kv_cache_spec_sliding_window": 33 if group == 2 else None,
    }
    store = stored(hashes, tokens, rng.choice([None, *names]), size, medium, **fields)
    others = [removed(hashes, medium, group_idx=group), offloaded(hashes), cleared()]
    event = rng.choices([store, *others], [10, 6, 2, 1])[0]
    return as_array(event) if rng.random() < 0.3 else event


def random_batch(rng):
    events = [random_event(rng) for _ in range(rng.randint(0, 4))]
    events += [removed([rng.getrandbits(64)]) for _ in range(rng.choice([0, 0, 3]))]
    return batch(*events) if rng.random() < 0.5 else msgspec.msgpack.encode([0.0, events])


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([0, 1, 1, 2, 5])):
        at, source = rng.randint(0, len(data)), rng.randint(0, len(data))
        insert = rng.choice(
            [b"", rng.randbytes(1), [rng.choice(_TELLING_BYTES)], data[source : source + 20]]
        )
        data[at : at + rng.choice([0, 1, 1, 1, 3, len(data)])] = insert
    return bytes(data)


def snapshot_payloads(data):
    payloads, at = [], 12
    while at < len(data):
        (size,) = struct.unpack_from("<I", data, at)
        payloads.append(data[at + 12 : at + 12 + size])
        at += 12 + size
    return payloads


def framed_snapshot(payloads):
    """With right checksums, so that a mutation reaches the code behind them."""
    data, checksum = b"KVROUTER\1\0\0\0", 0
    for payload in payloads:
        checksum = xxh3(payload, checksum)
        data += struct.pack("<IQ", len(payload), checksum) + payload
    return data
