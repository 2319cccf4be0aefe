"""What each tenant is using."""

from collections.abc import Iterable
from dataclasses import dataclass

from router.core.errors import Overloaded, quoted
from router.tenants.tenant import OTHER_LABEL, Tenant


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
        self._requests: dict[str, int] = {}

    def check_room(self, tenant: Tenant) -> None:
        if (
            tenant.max_requests is not None
            and self._requests.get(tenant.name, 0) >= tenant.max_requests
        ):
            raise Overloaded(
                "tenant_limit",
                f"The tenant {quoted(tenant.name)} may have {tenant.max_requests} requests in "
                "flight or held. Retry later, or raise its max_requests.",
            )

    def relist(self, tenants: Iterable[Tenant]) -> None:
        """Take the listed tenants' weights, and forget the idle ones that have left the list."""
        labels = {OTHER_LABEL}
        for tenant in tenants:
            self.usage(tenant).weight = tenant.weight
            labels.add(tenant.label)
        for label, usage in list(self.by_label.items()):
            if not (label in labels or usage.in_flight or usage.held):
                del self.by_label[label]

    def add(self, tenant: Tenant, *, in_flight: int = 0, held: int = 0) -> TenantUsage:
        usage = self.by_label.get(tenant.label) or self.usage(tenant)
        usage.in_flight += in_flight
        usage.held += held
        if requests := self._requests.pop(tenant.name, 0) + in_flight + held:
            self._requests[tenant.name] = requests
        return usage

    def usage(self, tenant: Tenant) -> TenantUsage:
        usage = self.by_label.get(tenant.label)
        if usage is None:
            usage = self.by_label[tenant.label] = TenantUsage(tenant.weight)
        return usage
