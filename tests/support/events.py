"""Builders of events and batches as vLLM puts them on the wire."""

import hashlib

import msgspec

_ARRAY_FIELDS = {
    "BlockStored": [
        *("block_hashes", "parent_block_hash", "token_ids", "block_size"),
        *("lora_id", "medium", "lora_name", "extra_keys"),
    ],
    "BlockRemoved": ["block_hashes", "medium"],
    "AllBlocksCleared": [],
}


def stored(hashes, tokens, parent=None, block_size=None, medium="GPU", **fields):
    """Unless it is given, the block size is whatever gives each hash one block."""
    hashes, tokens = list(hashes), list(tokens)
    return {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": parent,
        "token_ids": tokens,
        "block_size": len(tokens) // len(hashes) if block_size is None else block_size,
        "lora_id": None,
        "medium": medium,
        "lora_name": None,
        **fields,
    }


def offloaded(hashes, medium="CPU", **fields):
    """What the offloading connector sends by default: hashes, and no tokens or parent."""
    return stored(hashes, [], block_size=0, medium=medium, **fields)


def removed(hashes, medium="GPU", **fields):
    return {"type": "BlockRemoved", "block_hashes": list(hashes), "medium": medium, **fields}


def cleared():
    return {"type": "AllBlocksCleared"}


def as_array(event, fields=None):
    """The form of releases before 0.24, cut to so many fields."""
    return [event["type"], *(event.get(name) for name in _ARRAY_FIELDS[event["type"]][:fields])]


def batch(*events, rank=0, timestamp=0.0):
    return msgspec.msgpack.encode([timestamp, events, rank])


def json_batch(*events, rank=0, timestamp=0.0):
    return msgspec.json.encode([timestamp, events, rank])


def chain_hashes(tokens, block_size=16, seed=""):
    """An engine's hash for each full block. Engines with other seeds share none."""
    tokens, hashes, digest = list(tokens), [], repr(seed).encode()
    for end in range(block_size, len(tokens) + 1, block_size):
        digest = hashlib.sha256(digest + repr(tokens[end - block_size : end]).encode()).digest()
        hashes.append(int.from_bytes(digest[-8:], "big"))
    return hashes


def stored_prompt(tokens, block_size=16, start=0, seed="", **fields):
    """A prompt's full blocks from block number `start` on, named by `chain_hashes`."""
    tokens = list(tokens)
    hashes = chain_hashes(tokens, block_size, seed)
    own_tokens = tokens[start * block_size : len(hashes) * block_size]
    parent = hashes[start - 1] if start else None
    return stored(hashes[start:], own_tokens, parent, block_size, **fields)


def removed_prompt(tokens, block_size=16, start=0, seed="", **fields):
    """The removals that undo `stored_prompt`: one event a block, tail first."""
    hashes = chain_hashes(tokens, block_size, seed)[start:]
    return [removed([name], **fields) for name in reversed(hashes)]
