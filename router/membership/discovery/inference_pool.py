"""Reads an InferencePool of the Gateway API: which Pods serve a model, and on which ports."""

from collections.abc import AsyncIterator

from msgspec import Struct, field

from router.membership.discovery.kube_api import KubeApi, ObjectChange, ResourceQuery

POOL_API = "inference.networking.k8s.io/v1"


class _LabelSelector(Struct, rename="camel"):
    match_labels: dict[str, str] = {}


class _TargetPort(Struct):
    number: int


class InferencePoolSpec(Struct, rename="camel"):
    selector: _LabelSelector = field(default_factory=_LabelSelector)
    target_ports: list[_TargetPort] = []

    @property
    def label_selector(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.selector.match_labels.items())

    @property
    def ports(self) -> list[int]:
        return list(dict.fromkeys(port.number for port in self.target_ports))


class InferencePool(Struct):
    spec: InferencePoolSpec = field(default_factory=InferencePoolSpec)


def pool_query(name: str) -> ResourceQuery[InferencePool]:
    selectors = {"fieldSelector": f"metadata.name={name}"}
    return ResourceQuery(f"apis/{POOL_API}", "inferencepools", InferencePool, selectors)


async def read_pool(api: KubeApi, name: str) -> tuple[InferencePoolSpec | None, str]:
    """Returns the pool, or None if there is none, and the version from which to watch it."""
    pages = [page async for page in api.pages(pool_query(name))]
    specs = [pool.spec for page in pages for pool in page.items]
    return specs[0] if specs else None, pages[-1].resource_version


async def pool_changed(
    changes: AsyncIterator[ObjectChange[InferencePool]], known: InferencePoolSpec | None
) -> None:
    """Returns once the pool's selector or ports differ from `known`, or the watch ends."""
    async for pool, is_deleted in changes:
        # Gateways write the pool's status, which must not make us list every Pod again.
        if is_deleted or pool.spec != known:
            return
