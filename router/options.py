"""The settings that the router itself reads. The HTTP service adds its own to them."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, SecretStr
from pydantic_settings import NoDecode

from router.fleet.spec import WorkerSpec

PolicyName = Literal["balanced", "overlap", "round-robin", "least-loaded"]


def header_safe(key: Any) -> Any:
    if isinstance(key, str):
        key = key.strip()  # a key read from a file often ends in a newline
        if not re.fullmatch(r"[!-~]+", key):
            raise ValueError("a key must be ASCII, without spaces, and not empty")
    return key


Key = Annotated[SecretStr | None, BeforeValidator(header_safe)]


class RouterOptions(BaseModel):
    workers: Annotated[list[WorkerSpec], NoDecode] = Field(
        [], description="A worker's URL; repeat it for each."
    )
    worker_key: Key = Field(None, description="The workers' bearer key.")
    tokenizer: str | None = Field(
        None, description="A hub name or folder. Default: the one each worker names."
    )
    policy: PolicyName = Field("balanced", description="The default routing policy.")
    state_dir: Path | None = Field(None, description="Keep workers and the index here.")
    redis_url: SecretStr | None = Field(None, description="Join the replicas on this Redis.")
    redis_prefix: str = Field("kvrouter", description="Keeps fleets on one Redis apart.")
    record: Path | None = Field(None, description="Append a trace of the traffic to this file.")

    discover_pods: str | None = Field(None, description="Follow Pods with this label selector.")
    discover_pool: str | None = Field(None, description="Follow this InferencePool's Pods.")
    discover_namespace: str | None = Field(None, description="Default: the router's own.")
    discover_port: int = Field(8000, ge=1, le=65535, description="Discovered Pods' HTTP port.")
    discover_events_port: int | None = Field(
        None, ge=1, le=65535, description="Discovered engines' event port, if they cannot tell."
    )
    discover_replay_port: int | None = Field(None, ge=1, le=65535, description="Their replay port.")
    discover_dns: str | None = Field(
        None, pattern=r"^[A-Za-z0-9._-]+:\d{1,5}$", description="NAME:PORT; a worker per address."
    )
    kubeconfig: Path | None = Field(None, description="Default: the Pod's account, or $KUBECONFIG.")

    hold: bool = Field(True, description="Hold proxied requests while their worker is backed up.")
    admission: bool = Field(
        True, description="Hold cold requests while returning sessions fill the caches."
    )
    max_held: int = Field(4096, ge=0, description="Requests held at once, before 429.")
    max_wait_seconds: float = Field(600.0, gt=0, description="How long one is held, before 429.")
    reservation_seconds: float = Field(300.0, gt=0, description="When a reservation expires.")
    prediction_seconds: float = Field(5.0, ge=0, description="How long a prompt awaits its events.")
    affinity_seconds: float = Field(600.0, ge=0, description="The same, where none will come.")
    tokenize_seconds: float = Field(1.0, gt=0, description="The deadline for a prompt's tokens.")
    probe_seconds: float = Field(1.0, gt=0, description="Between a worker's health checks.")
    stall_seconds: float = Field(30.0, gt=0, description="Without output, before a worker is out.")
    snapshot_seconds: float = Field(10.0, gt=0, description="Between a changing rank's snapshots.")
    snapshot_bytes_per_second: int = Field(16 << 20, gt=0, description="Snapshots' write budget.")
    startup_seconds: float = Field(30.0, ge=0, description="The longest wait before ready.")

    prefix_refresh_seconds: float = Field(
        30.0, gt=0, description="Between requests that keep a named prefix recently used."
    )
    lease_seconds: float = Field(30.0, gt=0, description="How long a prefill awaits its decode.")

    max_body_bytes: int = Field(64 << 20, gt=0, description="The largest body or event batch.")
    max_prompt_tokens: int = Field(4_000_000, gt=0, description="The longest prompt.")
    token_cache_bytes: int = Field(64 << 20, ge=0, description="Keeps the tokens of recent turns.")
    max_ranks: int = Field(4096, gt=0, description="Data-parallel ranks, over all workers.")
    max_blocks: int | None = Field(
        None, gt=0, description="Indexed blocks. Default: what fits in half the memory."
    )
    memory_budget_bytes: int | None = Field(
        None, ge=1 << 20, description="For requests and reservations. Default: a quarter of memory."
    )
    max_requests: int = Field(100_000, gt=0, description="Requests and reservations in flight.")
