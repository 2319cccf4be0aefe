"""Which Pods are workers, and with what settings. No sockets."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec import Struct, field
from pydantic import ValidationError

from router.config.options import RouterOptions
from router.core.errors import quoted
from router.fleet.spec import WorkerSpec, bracketed
from router.membership.discovery.source import Found

_PREFIX = "kvrouter.io/"
_SPEC_FIELDS = (
    "role",
    "model",
    "engine",
    "draining",
    "block-size",
    "capacity-tokens",
    "report-mode",
    "routing-group",
    "pool",
)
_ANNOTATIONS = ("port", "events-port", "replay-port", "container", *_SPEC_FIELDS)


class _Metadata(Struct, rename="camel"):
    name: str
    uid: str
    annotations: dict[str, str] | None = None
    deletion_timestamp: str | None = None


class _Port(Struct, rename="camel"):
    container_port: int


class _Container(Struct):
    name: str
    ports: list[_Port] | None = None


class _Spec(Struct):
    containers: list[_Container] = []


class _Condition(Struct):
    type: str
    status: str


class _ContainerStatus(Struct, rename="camel"):
    name: str
    restart_count: int = 0


class _Status(Struct, rename="camel"):
    phase: str = ""
    pod_ip: str = field(default="", name="podIP")
    conditions: list[_Condition] | None = None
    container_statuses: list[_ContainerStatus] | None = None


class Pod(Struct):
    metadata: _Metadata
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    @property
    def is_running(self) -> bool:
        """A finished Pod keeps showing its address, which may be another's by now."""
        return bool(self.status.pod_ip) and self.status.phase not in ("Succeeded", "Failed")

    @property
    def takes_traffic(self) -> bool:
        is_ready = _Condition("Ready", "True") in (self.status.conditions or ())
        return is_ready and not self.metadata.deletion_timestamp

    @property
    def settings(self) -> dict[str, str]:
        annotations = (self.metadata.annotations or {}).items()
        return {k.removeprefix(_PREFIX): v for k, v in annotations if k.startswith(_PREFIX)}


class _BadAnnotation(Exception):
    def __init__(self, key: str, value: str, why: str) -> None:
        super().__init__(f"{_PREFIX}{key} is {quoted(value)}: {why}")


class _Entry(NamedTuple):
    pod: Pod
    found: Found | None = None
    settings: dict[str, str] | None = None
    """The last annotations that worked; None until the Pod has joined."""
    complaint: str | None = None


class PodSpecs:
    def __init__(self, options: RouterOptions) -> None:
        self._defaults = {
            "port": str(options.discover_port),
            "events-port": str(options.discover_events_port or ""),
            "replay-port": str(options.discover_replay_port or ""),
        }
        self._entries: dict[str, _Entry] = {}

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def found(self) -> list[Found]:
        return [entry.found for _, entry in sorted(self._entries.items()) if entry.found]

    @property
    def complaints(self) -> list[str]:
        return [entry.complaint for entry in self._entries.values() if entry.complaint]

    def keep_only(self, names: Iterable[str]) -> None:
        self._entries = {name: self._entries[name] for name in names}

    def remove(self, pod: Pod) -> None:
        self._entries.pop(pod.metadata.name, None)

    def update(self, pod: Pod) -> None:
        old = self._entries.get(pod.metadata.name)
        if old and old.pod == pod:
            return
        joined_with = old.settings if old and old.pod.metadata.uid == pod.metadata.uid else None
        if pod.is_running and (pod.takes_traffic or joined_with is not None):
            self._entries[pod.metadata.name] = self._member(pod, joined_with)
        else:
            self._entries[pod.metadata.name] = _Entry(pod)

    def _member(self, pod: Pod, joined_with: dict[str, str] | None) -> _Entry:
        settings, name = self._defaults | pod.settings, pod.metadata.name
        try:
            found = _found(pod, settings)
        except _BadAnnotation as error:
            if joined_with is None:
                return _Entry(pod, complaint=f"The Pod {name} is left out, as {error}.")
            # A slip of `kubectl annotate` must not take a serving worker away.
            complaint = f"The Pod {name} keeps its earlier settings, as {error}."
            return _Entry(pod, _found(pod, joined_with), joined_with, complaint)
        if unknown := sorted(settings.keys() - _ANNOTATIONS):
            complaint = (
                f"The Pod {name} has the unknown annotation {_PREFIX}{unknown[0]}, which is "
                f"ignored. Known ones: {', '.join(_ANNOTATIONS)}."
            )
            return _Entry(pod, found, settings, complaint)
        return _Entry(pod, found, settings)


def _found(pod: Pod, settings: dict[str, str]) -> Found:
    host, port = bracketed(pod.status.pod_ip), _port("port", settings["port"])
    fields: dict[str, Any] = {
        key.replace("-", "_"): settings[key] for key in _SPEC_FIELDS if key in settings
    }
    for socket in ("events", "replay"):
        key = f"{socket}-port"
        if settings[key]:
            by_rank = [f"tcp://{host}:{_port(key, text)}" for text in settings[key].split(",")]
            fields[socket] = by_rank if len(by_rank) > 1 else by_rank[0]
    if "pool" in fields:
        try:
            fields["pool"] = json.loads(fields["pool"])
        except (ValueError, RecursionError):
            raise _BadAnnotation("pool", settings["pool"], "it must be a JSON object") from None
    try:
        spec = WorkerSpec(id=pod.metadata.name, url=f"http://{host}:{port}", **fields)
    except ValidationError as error:
        raise _blame(error, settings) from None
    if not pod.takes_traffic:
        spec = spec.model_copy(update={"draining": True})
    return Found(spec, f"{pod.metadata.uid}/{_restarts(pod, settings.get('container'), port)}")


def _port(key: str, text: str) -> int:
    digits = text.strip()
    if not (digits.isdecimal() and len(digits) <= 5 and 0 < int(digits) < 65536):
        raise _BadAnnotation(key, text, "a port is a number from 1 to 65535")
    return int(digits)


def _blame(error: ValidationError, settings: dict[str, str]) -> _BadAnnotation:
    fault = error.errors()[0]
    why = fault["msg"].removeprefix("Value error, ")
    # Only two checks span several fields.
    name, *inner = map(str, fault["loc"] or ["pool" if "pool" in why else "replay"])
    key = {"events": "events-port", "replay": "replay-port"}.get(name, name.replace("_", "-"))
    return _BadAnnotation(key, settings.get(key, ""), ": ".join([*inner[:1], why]))


def _restarts(pod: Pod, container: str | None, port: int) -> int:
    """Counts the engine's container alone, if it can be told from its sidecars."""
    names = [c.name for c in pod.spec.containers]
    if container is not None and container not in names:
        raise _BadAnnotation("container", container, f"the containers are {', '.join(names)}")
    serving = [c.name for c in pod.spec.containers if _Port(port) in (c.ports or ())]
    engines = [container] if container else serving or names
    return sum(s.restart_count for s in pod.status.container_statuses or () if s.name in engines)
