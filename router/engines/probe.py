"""Asks an engine what it serves and where it publishes."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from router.engines.client import CallFailed, WorkerClient
from router.engines.known import ENGINES
from router.engines.profile import Facts

_MAX_NAMES = 10_000


class _ModelCard(Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None


class _ModelList(Struct):
    data: Annotated[list[dict[str, Any]], Meta(max_length=_MAX_NAMES)]


async def probe(client: WorkerClient, host: str, model: str | None, name: str | None) -> Facts:
    """`model` and the engine's `name` are what the operator gave, if anything."""
    facts = Facts()
    try:
        facts = await list_models(client)
    except CallFailed as error:
        # Explicit settings stand in for a server that cannot list its models.
        if not (model and error.status in (200, 404, 405)):
            raise
    if name:
        facts.engine = ENGINES[name]
    for engine in ENGINES.values():
        if engine.probe and facts.engine in (engine, None):
            try:
                if await engine.probe(client, host, facts):
                    facts.engine = engine
            except CallFailed as error:
                if error.status is None or error.status == 401 or error.status > 501:
                    raise
    if not (facts.names or model):
        raise CallFailed("/v1/models lists no model", 200)
    return facts


async def list_models(client: WorkerClient) -> Facts:
    """Only the facts that /v1/models gives."""
    facts = Facts()
    listed = (await client.json("/v1/models", _ModelList)).data
    try:
        cards = msgspec.convert(listed, list[_ModelCard])
    except msgspec.ValidationError:
        raise CallFailed("/v1/models did not answer as an LLM server does", 200) from None
    facts.cards = {card["id"]: card for card in listed}
    bases = [card for card in cards if not card.parent]
    facts.names = [card.id for card in bases]
    facts.adapters = [card.id for card in cards if card.parent]
    if bases:
        facts.tokenizer = bases[0].root or bases[0].id
        owners = (e for e in ENGINES.values() if bases[0].owned_by in e.owned_by)
        facts.engine = next(owners, None)
        length = facts.cards[bases[0].id].get("max_model_len")
        facts.max_model_len = length if type(length) is int and length > 0 else None
    return facts
