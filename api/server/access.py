"""Who may call what."""

import hmac
from typing import Literal

from pydantic import SecretStr

from api.server.callers import is_from_other_site, is_local, origin_of
from api.server.head import RequestHead
from api.server.settings import Settings
from router.errors import BadInput, CannotStart, Forbidden, RouterError, Unauthorized, quoted
from router.fleet.spec import WorkerSpec
from router.requests.tenants.directory import TenantDirectory, key_digest
from router.scheduling.tenant import Tenant

Need = Literal["api", "ingest", "admin"]
_EXPOSES_KEY = (
    "Off loopback, a router that holds a worker's key needs --api-key: "
    "without one, anybody could use the workers."
)
_SET_ADMIN_KEY = "Start the router with --admin-key KEY, or set KVROUTER_ADMIN_KEY."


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
        self.cors_origins = settings.cors_origins
        self._has_worker_key = bool(settings.worker_key or any(w.api_key for w in settings.workers))
        if settings.worker_key and not self._may_hold_worker_keys:
            raise CannotStart(_EXPOSES_KEY)
        if settings.empty_api_key and self.is_open and not self._is_loopback:
            raise CannotStart(
                f"{settings.empty_api_key} is empty, so anyone could use the router. "
                "Give it a key, or remove it if none is meant."
            )

    @property
    def is_open(self) -> bool:
        return "api" not in self._keys and not self._tenants.has_keys

    @property
    def _may_hold_worker_keys(self) -> bool:
        return self._is_loopback or not self.is_open

    @property
    def why_admin_is_closed(self) -> str | None:
        """Why nobody can use the admin routes, and what to do about it."""
        if "admin" in self._keys:
            return None
        if self._keys or self._tenants.has_keys or self._has_worker_key:
            cause = "has other keys but no admin key"
        elif not self._is_loopback:
            cause = "listens off loopback and has no admin key"
        else:
            return None
        return f"The admin routes are closed, since the router {cause}. {_SET_ADMIN_KEY}"

    def check(self, head: RequestHead, need: Need) -> None:
        if need == "api":
            if self.is_open:
                # A gateway has a CORS policy of its own, and the picker lends it no key.
                if is_from_other_site(head) and not (head.is_from_gateway or self.keys_held(head)):
                    self.check_origin(head)
                return
            if self._is_vouched_for(head):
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

    def check_origin(self, head: RequestHead) -> None:
        origin = origin_of(head)
        if origin not in self.cors_origins and "*" not in self.cors_origins:
            site = quoted(origin) if origin else "another site"
            raise Forbidden(
                "other_origin",
                f"A page of {site} may not call the router. To let it, list it in cors_origins.",
            )

    def may_see_tenants(self, head: RequestHead) -> bool:
        """A router without tenants knows only `default`, which names nobody."""
        try:
            if self._tenants.is_shared:
                self.check(head, "admin")
        except RouterError:
            return False
        return True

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
        if why := self.why_admin_is_closed:
            other = " For pushed events, --ingest-key will do." if need == "ingest" else ""
            raise Forbidden("key_not_set", why + other)
        if not is_local(head):
            raise Forbidden(
                "other_origin",
                "Without --admin-key this is open only as localhost: not through a proxy, "
                f"and to no other site's page. {_SET_ADMIN_KEY}",
            )
