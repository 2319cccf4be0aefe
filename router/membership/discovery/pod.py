"""The fields of a Kubernetes Pod that discovery reads."""

from msgspec import Struct, field

_INDEX_IN_GROUP = "leaderworkerset.sigs.k8s.io/worker-index"


class _PodMetadata(Struct, rename="camel"):
    name: str
    uid: str
    annotations: dict[str, str] | None = None
    labels: dict[str, str] | None = None
    deletion_timestamp: str | None = None


class _ContainerPort(Struct, rename="camel"):
    container_port: int


class _Container(Struct):
    name: str
    ports: list[_ContainerPort] | None = None


class _PodSpec(Struct):
    containers: list[_Container] = []


class _PodCondition(Struct):
    type: str
    status: str


class _ContainerStatus(Struct, rename="camel"):
    name: str
    restart_count: int = 0


class _PodStatus(Struct, rename="camel"):
    phase: str = ""
    pod_ip: str = field(default="", name="podIP")
    conditions: list[_PodCondition] | None = None
    container_statuses: list[_ContainerStatus] | None = None


class Pod(Struct):
    metadata: _PodMetadata
    spec: _PodSpec = field(default_factory=_PodSpec)
    status: _PodStatus = field(default_factory=_PodStatus)

    @property
    def is_running(self) -> bool:
        """A finished Pod keeps showing its address, which may be another's by now."""
        return bool(self.status.pod_ip) and self.status.phase not in ("Succeeded", "Failed")

    @property
    def takes_traffic(self) -> bool:
        is_ready = _PodCondition("Ready", "True") in (self.status.conditions or ())
        return is_ready and not self.metadata.deletion_timestamp

    @property
    def is_follower(self) -> bool:
        """Whether it is in a LeaderWorkerSet's group, and not its leader."""
        return (self.metadata.labels or {}).get(_INDEX_IN_GROUP, "0") != "0"

    @property
    def annotations(self) -> dict[str, str]:
        return self.metadata.annotations or {}

    def containers_serving(self, port: int) -> list[str]:
        return [c.name for c in self.spec.containers if _ContainerPort(port) in (c.ports or ())]

    def restarts(self, containers: list[str]) -> int:
        statuses = self.status.container_statuses or ()
        return sum(status.restart_count for status in statuses if status.name in containers)
