"""Decides which Pods are workers, and with what settings. It does no I/O."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ValidationError

from router.engines.addresses import bracketed
from router.errors import quoted
from router.fleet.spec import WorkerSpec
from router.membership.discovery.pod import Pod
from router.membership.discovery.source import Found
from router.options import RouterOptions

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
    "peer",
)
_ANNOTATIONS = ("port", "events-port", "replay-port", "container", *_SPEC_FIELDS)
_ACTIVE_PORTS = ("llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports")


class _BadAnnotation(Exception):
    def __init__(self, key: str, value: str, why: str) -> None:
        super().__init__(f"{_PREFIX}{key} is {quoted(value)}: {why}")


class _KnownPod(NamedTuple):
    pod: Pod
    workers: tuple[Found, ...] = ()
    settings: dict[str, str] | None = None
    """The last annotations that were valid. It is None until the Pod has joined."""
    complaint: str | None = None


class PodSpecs:
    """Owns the table of known Pods, and the workers that each one stands for."""

    def __init__(self, options: RouterOptions) -> None:
        self._defaults = {
            "port": str(options.discover_port),
            "events-port": str(options.discover_events_port or ""),
            "replay-port": str(options.discover_replay_port or ""),
        }
        self._pool_ports: list[int] = []
        self._pods: dict[str, _KnownPod] = {}

    def __len__(self) -> int:
        return len(self._pods)

    @property
    def found(self) -> list[Found]:
        return [worker for name in sorted(self._pods) for worker in self._pods[name].workers]

    @property
    def complaints(self) -> list[str]:
        return [known.complaint for known in self._pods.values() if known.complaint]

    def use_pool_ports(self, ports: list[int]) -> None:
        """Each port of an InferencePool is a worker of its own, on each Pod."""
        if ports != self._pool_ports:
            self._pool_ports = ports
            for known in list(self._pods.values()):
                self._store(known.pod, known.settings)

    def keep_only(self, names: Iterable[str]) -> None:
        self._pods = {name: self._pods[name] for name in names}

    def remove(self, pod: Pod) -> None:
        self._pods.pop(pod.metadata.name, None)

    def update(self, pod: Pod) -> None:
        old = self._pods.get(pod.metadata.name)
        if old is None or old.pod.metadata.uid != pod.metadata.uid:
            self._store(pod, None)
        elif old.pod != pod:
            self._store(pod, old.settings)

    def _store(self, pod: Pod, joined_with: dict[str, str] | None) -> None:
        # A router that starts during a rollout must know the leaving Pods too, to pull from them.
        is_source = pod.metadata.deletion_timestamp and f"{_PREFIX}peer" in pod.annotations
        is_member = pod.is_running and (pod.takes_traffic or is_source or joined_with is not None)
        known = self._member(pod, joined_with) if is_member else _KnownPod(pod)
        self._pods[pod.metadata.name] = known

    def _member(self, pod: Pod, joined_with: dict[str, str] | None) -> _KnownPod:
        name = pod.metadata.name
        settings = self._defaults | {
            key.removeprefix(_PREFIX): value
            for key, value in pod.annotations.items()
            if key.startswith(_PREFIX)
        }
        try:
            workers = self._workers(pod, settings)
        except _BadAnnotation as error:
            # A slip of `kubectl annotate` must not take a serving worker away.
            if joined_with is not None:
                with suppress(_BadAnnotation):  # The pool's ports may have changed since.
                    complaint = f"The Pod {name} keeps its earlier settings, as {error}."
                    return _KnownPod(pod, self._workers(pod, joined_with), joined_with, complaint)
            return _KnownPod(pod, complaint=f"The Pod {name} is left out, as {error}.")
        if unknown := sorted(settings.keys() - _ANNOTATIONS):
            complaint = (
                f"The Pod {name} has the unknown annotation {_PREFIX}{unknown[0]}, which is "
                f"ignored. Known ones: {', '.join(_ANNOTATIONS)}."
            )
            return _KnownPod(pod, workers, settings, complaint)
        if not workers:
            complaint = f"The Pod {name} is left out, as none of the pool's ports is active on it."
            return _KnownPod(pod, workers, settings, complaint)
        return _KnownPod(pod, workers, settings)

    def _workers(self, pod: Pod, settings: dict[str, str]) -> tuple[Found, ...]:
        name = pod.metadata.name
        ports = self._pool_ports
        if not ports:
            return (_worker(pod, name, _port("port", settings["port"]), settings),)
        return tuple(
            _worker(pod, name, port, settings)
            if len(ports) == 1
            else _worker(pod, f"{name}:{port}", port, _rank_settings(settings, rank, len(ports)))
            for rank, port in enumerate(ports)
            if _is_active(pod, port)
        )


def _is_active(pod: Pod, port: int) -> bool:
    listed = next((pod.annotations[key] for key in _ACTIVE_PORTS if key in pod.annotations), None)
    return listed is None or str(port) in map(str.strip, listed.split(","))


def _rank_settings(settings: dict[str, str], rank: int, ranks: int) -> dict[str, str]:
    """Gives one of a Pod's several servers its own ZeroMQ ports."""
    own = dict(settings)
    for key in ("events-port", "replay-port"):
        if not settings[key]:
            continue
        ports = [_port(key, text) for text in settings[key].split(",")]
        if len(ports) not in (1, ranks):
            why = f"it must be one port, or one for each of the pool's {ranks} ports"
            raise _BadAnnotation(key, settings[key], why)
        # Engines add the data-parallel rank to the one port that they are given.
        own[key] = str(ports[rank] if len(ports) > 1 else ports[0] + rank)
    return own


def _worker(pod: Pod, id: str, port: int, settings: dict[str, str]) -> Found:
    host = bracketed(pod.status.pod_ip)
    fields: dict[str, Any] = {
        key.replace("-", "_"): settings[key] for key in _SPEC_FIELDS if key in settings
    }
    for socket in ("events", "replay"):
        key = f"{socket}-port"
        if settings[key]:
            by_rank = [f"tcp://{host}:{_port(key, text)}" for text in settings[key].split(",")]
            fields[socket] = by_rank if len(by_rank) > 1 else by_rank[0]
    for key in sorted(fields.keys() & {"pool", "peer"}):
        try:
            fields[key] = json.loads(fields[key])
        except (ValueError, RecursionError):
            raise _BadAnnotation(key, settings[key], "it must be a JSON object") from None
    try:
        spec = WorkerSpec(id=id, url=f"http://{host}:{port}", **fields)
    except ValidationError as error:
        raise _annotation_at_fault(error, settings) from None
    is_unready = not (pod.takes_traffic or spec.draining or pod.metadata.deletion_timestamp)
    if not pod.takes_traffic:
        spec = spec.model_copy(update={"draining": True})
    restarts = _restarts(pod, settings.get("container"), port)
    return Found(spec, f"{pod.metadata.uid}/{restarts}", is_unready, pod.is_follower)


def _port(key: str, text: str) -> int:
    digits = text.strip()
    if not (digits.isdecimal() and len(digits) <= 5 and 0 < int(digits) < 65536):
        raise _BadAnnotation(key, text, "a port is a number from 1 to 65535")
    return int(digits)


def _annotation_at_fault(error: ValidationError, settings: dict[str, str]) -> _BadAnnotation:
    fault = error.errors()[0]
    why = fault["msg"].removeprefix("Value error, ")
    # An error names no field when its check spans several, as those of `pool` and `replay` do.
    name, *inner = map(str, fault["loc"] or ["pool" if "pool" in why else "replay"])
    key = {"events": "events-port", "replay": "replay-port"}.get(name, name.replace("_", "-"))
    return _BadAnnotation(key, settings.get(key, ""), ": ".join([*inner[:1], why]))


def _restarts(pod: Pod, container: str | None, port: int) -> int:
    """Counts the restarts of the engine's container, if it can be told from its sidecars."""
    names = [each.name for each in pod.spec.containers]
    if container is not None and container not in names:
        raise _BadAnnotation("container", container, f"the containers are {', '.join(names)}")
    return pod.restarts([container] if container else pod.containers_serving(port) or names)
