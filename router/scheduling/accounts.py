"""What each tenant is using."""

from collections.abc import Iterable
from dataclasses import dataclass

from router.errors import Overloaded, quoted
from router.scheduling.tenant import OTHER_LABEL, Tenant


@dataclass(slots=True)
class TenantUsage:
    """One metrics label's use of this replica."""

    weight: float
    requests: int = 0
    held: int = 0
    prefill_seconds: float = 0.0
    """The expected prefill time of all its requests and questions."""

    @property
    def in_flight(self) -> int:
        return self.requests - self.held


class Accounts:
    """Owns the count of each tenant's requests, by name for limits and by label for metrics."""

    def __init__(self) -> None:
        self.by_label: dict[str, TenantUsage] = {}
        self._requests: dict[str, int] = {}

    def take_slot(self, tenant: Tenant) -> None:
        """A request has one slot from its first submission to its end, whatever its attempts."""
        requests = self._requests.get(tenant.name, 0)
        if tenant.max_requests is not None and requests >= tenant.max_requests:
            raise Overloaded(
                "tenant_limit",
                f"The tenant {quoted(tenant.name)} may have {tenant.max_requests} requests in "
                "flight or held. Retry later, or raise its max_requests.",
            )
        self._requests[tenant.name] = requests + 1
        self.usage(tenant).requests += 1

    def free_slot(self, tenant: Tenant) -> None:
        self.usage(tenant).requests -= 1
        if requests := self._requests.pop(tenant.name) - 1:
            self._requests[tenant.name] = requests

    def relist(self, tenants: Iterable[Tenant]) -> None:
        """Take the listed tenants' weights, and forget the idle ones that have left the list."""
        labels = {OTHER_LABEL}
        for tenant in tenants:
            self.usage(tenant).weight = tenant.weight
            labels.add(tenant.label)
        for label, usage in list(self.by_label.items()):
            if not (label in labels or usage.requests):
                del self.by_label[label]

    def usage(self, tenant: Tenant) -> TenantUsage:
        usage = self.by_label.get(tenant.label)
        if usage is None:
            usage = self.by_label[tenant.label] = TenantUsage(tenant.weight)
        return usage
