"""The tenants that the router knows now."""

import hashlib
from collections.abc import Callable, Iterable, Sequence

from indexer import Salt, read_salt
from router.errors import BadInput
from router.requests.tenants.salts import MIXED_PREFIX, salt_of_name
from router.requests.tenants.spec import TenantSpec
from router.scheduling.tenant import DEFAULT_TENANT, MAX_NAME_LENGTH, Tenant

_MAX_KEPT_SALTS = 100_000


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()  # Comparing digests reveals not even a key's length.


class TenantDirectory:
    """Owns the list of tenants: whose a key or a name is, and which salts are taken.

    `has_keys`, `is_shared` and `has_isolated` never turn false again. Taking a tenant off the list
    must not open the router, nor what that tenant has left in the workers.
    """

    def __init__(self, specs: Sequence[TenantSpec] = (), header: str | None = None) -> None:
        self.header = header.lower().encode() if header else None
        """The header in which a trusted gateway names the tenant."""
        self.has_keys = False
        self.is_shared = header is not None
        """Whether a request may be of another tenant than `default`."""
        self.has_isolated = False
        self.error: str | None = None
        """Why the tenants file was not taken."""
        self._on_change: Callable[[Iterable[Tenant]], None] = lambda tenants: None
        self._taken_salts: dict[Salt, None] = {}
        self.replace(specs)

    def replace(self, specs: Sequence[TenantSpec]) -> None:
        listed = {spec.name: spec.as_tenant() for spec in specs}
        self.default = listed.setdefault(DEFAULT_TENANT.name, DEFAULT_TENANT)
        self.listed = listed
        self._by_key = {
            key_digest(key.get_secret_value().encode()): listed[spec.name]
            for spec in specs
            for key in spec.keys
        }
        for salt in (read_salt(t.cache_salt) for t in listed.values() if t.cache_salt):
            self._taken_salts.pop(salt, None)
            self._taken_salts[salt] = None
        while len(self._taken_salts) > max(_MAX_KEPT_SALTS, len(listed)):
            del self._taken_salts[next(iter(self._taken_salts))]
        self.has_keys |= bool(self._by_key)
        self.is_shared |= len(listed) > 1
        self.has_isolated = bool(self._taken_salts) or self.header is not None
        self._on_change(listed.values())

    def follow(self, on_change: Callable[[Iterable[Tenant]], None]) -> None:
        """`on_change` gets the listed tenants now, and whenever they change."""
        self._on_change = on_change
        on_change(self.listed.values())

    def with_key(self, digests: Iterable[bytes]) -> Tenant | None:
        return next((self._by_key[digest] for digest in digests if digest in self._by_key), None)

    def named(self, values: Sequence[bytes]) -> Tenant:
        """The tenant that a trusted gateway names, from each value of its header."""
        if len(values) > 1:
            raise BadInput(
                "bad_tenant",
                "The tenant's header comes twice. The gateway must set it, not add it.",
            )
        name = values[0].decode(errors="backslashreplace").strip() if values else ""
        if len(name) > MAX_NAME_LENGTH:
            raise BadInput(
                "bad_tenant", f"A tenant's name has at most {MAX_NAME_LENGTH} characters."
            )
        if not name:
            return self.default
        return self.listed.get(name) or Tenant(name, cache_salt=salt_of_name(name), is_listed=False)

    def is_taken(self, salt: str) -> bool:
        """Whether a salt is, or has been, an isolated tenant's, as the index would read it."""
        return MIXED_PREFIX in salt or read_salt(salt) in self._taken_salts
