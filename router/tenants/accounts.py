"""What each tenant is using."""

from collections import Counter
from dataclasses import dataclass

from router.tenants.tenant import Tenant


@dataclass(slots=True)
class TenantUsage:
    """One metrics label's use of this replica."""

    weight: float
    in_flight: int = 0
    held: int = 0
    prefill_seconds: float = 0.0
    """The expected prefill time of all the requests that it has sent to workers."""


class Accounts:
    """Owns the count of each tenant's requests, by name for limits and by label for metrics."""

    def __init__(self) -> None:
        self.by_label: dict[str, TenantUsage] = {}
        self._requests: Counter[str] = Counter()

    def requests(self, tenant: Tenant) -> int:
        """How many it has in flight or held."""
        return self._requests[tenant.name]

    def add(self, tenant: Tenant, *, in_flight: int = 0, held: int = 0) -> None:
        usage = self.usage(tenant)
        usage.in_flight += in_flight
        usage.held += held
        self._requests[tenant.name] += in_flight + held
        if not self._requests[tenant.name]:
            del self._requests[tenant.name]

    def usage(self, tenant: Tenant) -> TenantUsage:
        usage = self.by_label.get(tenant.label)
        if usage is None:
            usage = self.by_label[tenant.label] = TenantUsage(tenant.weight)
        return usage
