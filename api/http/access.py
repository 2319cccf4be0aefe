"""Who may call what."""

import hmac
from typing import Literal

from pydantic import SecretStr

from api.config.settings import Settings, is_loopback
from api.http.head import RequestHead
from router.core.errors import BadInput, CannotStart, Forbidden, Unauthorized
from router.fleet.spec import WorkerSpec
from router.tenants.directory import TenantDirectory, key_digest
from router.tenants.tenant import Tenant

Need = Literal["api", "ingest", "admin"]
_EXPOSES_KEY = (
    "Off loopback, a router that holds a worker's key needs --api-key: "
    "without one, anybody could use the workers."
)


def _offered_digests(head: RequestHead) -> list[bytes]:
    scheme, _, token = (head.header(b"authorization") or b"").partition(b" ")
    # Anthropic's clients have a header of their own.
    offered = [token.strip() if scheme.lower() == b"bearer" else None, head.header(b"x-api-key")]
    return [key_digest(key) for key in offered if key]


class Access:
    """Owns the router's keys, and checks a request's key against the one that its route needs."""

    def __init__(self, settings: Settings, tenants: TenantDirectory) -> None:
        self._tenants = tenants
        given: dict[Need, list[SecretStr]] = {
            "api": settings.api_key,
            "ingest": settings.ingest_key,
            "admin": settings.admin_key,
        }
        self._keys = {
            need: [key_digest(key.get_secret_value().encode()) for key in keys]
            for need, keys in given.items()
            if keys
        }
        self._is_loopback = settings.is_loopback
        if settings.worker_key and not self._may_hold_worker_keys:
            raise CannotStart(_EXPOSES_KEY)

    @property
    def is_open(self) -> bool:
        return "api" not in self._keys and not self._tenants.has_keys

    @property
    def _may_hold_worker_keys(self) -> bool:
        return self._is_loopback or not self.is_open

    def check(self, head: RequestHead, need: Need) -> None:
        if need == "api":
            if self.is_open or self._is_vouched_for(head):
                return
        elif need not in self._keys and "admin" not in self._keys:
            self._check_local(head, need)
            return
        held = self.keys_held(head)
        if need in held or "admin" in held:
            return
        wanted = need if need == "api" or need in self._keys else "admin"
        if held:
            raise Forbidden("wrong_key", f"That key does not open this. Use the {wanted} key.")
        raise Unauthorized(
            "invalid_api_key", f"Send the router's {wanted} key as `Authorization: Bearer KEY`."
        )

    def keys_held(self, head: RequestHead) -> list[Need]:
        """A tenant's key counts as the API key."""
        if not self._keys and not self._tenants.has_keys:
            return []
        digests = _offered_digests(head)
        held = [
            need
            for need, keys in self._keys.items()
            if any(hmac.compare_digest(key, digest) for key in keys for digest in digests)
        ]
        return [*held, "api"] if self._tenants.with_key(digests) else held

    def tenant_of(self, head: RequestHead) -> Tenant:
        """Whose request this is. A tenant's own key outranks the header."""
        tenants = self._tenants
        if not tenants.is_shared:
            return tenants.default
        if tenant := tenants.with_key(_offered_digests(head)):
            return tenant
        self.check(head, "api")  # A tenant's key may have been revoked while the body came.
        return tenants.named([value for name, value in head.headers if name == tenants.header])

    def vet_worker(self, spec: WorkerSpec) -> None:
        if spec.api_key and not self._may_hold_worker_keys:
            raise BadInput("api_key_needed", _EXPOSES_KEY)

    def _is_vouched_for(self, head: RequestHead) -> bool:
        """A gateway that names a tenant to the picker has authenticated the client itself."""
        name = self._tenants.header
        return head.is_from_gateway and bool(name and (head.header(name) or b"").strip())

    def _check_local(self, head: RequestHead, need: Need) -> None:
        if not self._is_loopback:
            flags = "--ingest-key or --admin-key" if need == "ingest" else "--admin-key"
            raise Forbidden("key_not_set", f"Off loopback this is closed. Start with {flags}.")
        host = (head.header(b"host") or b"localhost").decode("latin-1")
        origin = (head.header(b"origin") or b"").decode("latin-1")
        name = host if host.endswith("]") else host.rpartition(":")[0] or host
        # A page can point its own name at 127.0.0.1, and is then of the same origin.
        if (
            not is_loopback(name)
            or (origin and origin.partition("://")[2] != host)
            or head.header(b"sec-fetch-site") in (b"cross-site", b"same-site")
        ):
            raise Forbidden(
                "other_origin",
                "Without --admin-key this is open only as localhost, and to no other web page.",
            )
