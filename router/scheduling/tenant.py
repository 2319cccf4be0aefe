"""A team or an application that shares the fleet."""

import hashlib
from dataclasses import dataclass, field

OTHER_LABEL = "other"
MAX_NAME_LENGTH = 128


@dataclass(frozen=True, slots=True)
class Tenant:
    """Who sent a request, with the terms that held when it arrived. Its name is its identity."""

    name: str
    weight: float = 1.0
    priority: int = 0
    max_requests: int | None = None
    cache_salt: str | None = field(default=None, repr=False)
    is_listed: bool = True
    """False for a name that only a gateway's header gave."""
    label: str = field(init=False)
    """Its name in metrics. Only the listed names appear there, so the labels are bounded."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "label", self.name if self.is_listed else OTHER_LABEL)

    @property
    def tag(self) -> str:
        """Marks what it owns, alike on every replica. What bears no mark is `default`'s."""
        if self.name == DEFAULT_TENANT.name:
            return ""
        return hashlib.sha256(self.name.encode()).hexdigest()[:24]


DEFAULT_TENANT = Tenant("default")
