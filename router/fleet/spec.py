"""What an operator says about a worker. Whatever is left out is probed."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from indexer import PoolLayout, Source
from router.engines.addresses import TCP_ENDPOINT, WILDCARD_HOSTS, with_host
from router.engines.known import EngineName
from router.engines.profile import Role


def _check_name(name: str) -> str:
    if not name.isprintable() or name != name.strip():
        raise ValueError("it must be printable text, with no space at either end")
    return name


def _check_endpoint(endpoint: str) -> str:
    address = endpoint.removeprefix("bind:")
    found = TCP_ENDPOINT.fullmatch(address)
    if not (0 < int(found[2]) < 65536 if found else re.fullmatch(r"ipc://[ -~]{1,100}", address)):
        raise ValueError(f"{endpoint!r} is no ZeroMQ endpoint; write tcp://HOST:PORT or ipc://PATH")
    return endpoint


def normal_url(url: str) -> str:
    """Accepts what people paste: no scheme, or an OpenAI base URL that ends in /v1."""
    url = url.strip()
    parts = urlsplit(url if "://" in url else f"http://{url}")
    if parts.scheme not in ("http", "https"):
        raise ValueError("it must start with http:// or https://; event sockets go in `events`")
    if parts.username is not None or parts.query or parts.fragment:
        raise ValueError("it must have no credentials or query; a key goes in `api_key`")
    if not re.fullmatch(r"[A-Za-z0-9._:-]+", parts.hostname or "") or parts.port == 0:
        raise ValueError("it must name a host and port, as in http://127.0.0.1:8000")
    if not re.fullmatch(r"[!-~]*", parts.path):
        raise ValueError("its path must be ASCII without spaces")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


Name = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_check_name)]
Endpoint = Annotated[str, AfterValidator(_check_endpoint)]
Endpoints = Endpoint | Annotated[list[Endpoint | None], Field(max_length=4096)] | None


class PeerSpec(BaseModel):
    """How other workers pull KV from this one."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    group: Name = Field(description="Names the weights. Workers pull only within one group.")
    port: int = Field(5710, ge=1, le=65535, description="Of its `p2p` tier, for rank 0.")
    host: str | None = Field(
        None,
        pattern=r"^[A-Za-z0-9._:-]{1,253}$",
        description="Exactly as its `p2p` tier binds it. Default: the URL's host.",
    )


class WorkerFields(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
        json_schema_extra={
            "examples": [
                {"url": "http://127.0.0.1:8000"},
                {"id": "a", "model": "my-model", "events": "tcp://127.0.0.1:5557"},
            ]
        },
    )

    id: Name | None = Field(None, description="Default: the URL's host and port.")
    url: Annotated[str, Field(max_length=1024), AfterValidator(normal_url)] | None = None
    model: Name | None = None
    events: Endpoints = Field(
        None, description="An endpoint, or a list by rank. With `bind:` first, the router binds."
    )
    replay: Endpoints = None
    engine: EngineName | None = None
    role: Role = "both"
    draining: bool = False
    api_key: str | None = Field(None, pattern=r"^[!-~]+$", max_length=4096, repr=False)
    block_size: int | None = Field(None, ge=1, le=2**20, description="Used until events tell.")
    capacity_tokens: int | None = Field(None, ge=1, le=2**40, description="Each rank's KV cache.")
    report_mode: Literal["incremental", "full"] = Field(
        "incremental", description="`full` if requests set vLLM's kv_cache_report_mode to it."
    )
    routing_group: Name = Field("default", description="Read only by the Dynamo routes.")
    pool: PoolLayout | None = None
    peer: PeerSpec | None = None

    @field_validator("role", mode="before")
    @classmethod
    def _null_is_both(cls, role: Any) -> Any:
        return "both" if role is None else role


class WorkerSpec(WorkerFields):
    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if not self.url and not (self.id and self.model):
            raise ValueError("a worker needs a `url`, or else both `id` and `model`")
        if self.peer and not (self.url or self.peer.host):
            raise ValueError("without a `url`, its `peer` needs a `host`")
        events, replay = by_rank(self.events), by_rank(self.replay)
        if any(endpoint.startswith("bind:") for endpoint in replay.values()):
            raise ValueError(
                "the engine always binds its replay socket; drop `bind:` from `replay`"
            )
        if (events or not self.url) and not replay.keys() <= events.keys():
            raise ValueError("each `replay` endpoint needs an `events` endpoint of the same rank")
        for endpoint in [*events.values(), *replay.values()] if not self.url else ():
            if (found := TCP_ENDPOINT.fullmatch(endpoint)) and found[1] in WILDCARD_HOSTS:
                raise ValueError(f"{endpoint} names no host; give one, or start it with `bind:`")
        return self

    @property
    def name(self) -> str:
        return self.id or (self.url or "").partition("://")[2]

    @property
    def host(self) -> str:
        return urlsplit(self.url or "").hostname or ""

    def sources(self, probed: list[Source]) -> list[Source]:
        """Explicit endpoints win over those that the engine reports."""
        events, replay = by_rank(self.events), by_rank(self.replay)
        replay = {rank: with_host(endpoint, self.host) for rank, endpoint in replay.items()}
        if self.events is None:
            return [s._replace(replay=replay.get(s.rank or 0, s.replay)) for s in probed]
        is_sole = list(events) == [0]
        return [
            Source(with_host(endpoint, self.host), replay.get(rank), None if is_sole else rank)
            for rank, endpoint in events.items()
        ]


def by_rank(endpoints: str | list[str | None] | None) -> dict[int, str]:
    listed = [endpoints] if isinstance(endpoints, str) else endpoints or []
    return {rank: endpoint for rank, endpoint in enumerate(listed) if endpoint}
