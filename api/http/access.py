"""Who may call what."""

import hashlib
import hmac
from typing import Literal

from pydantic import SecretStr
from starlette.types import Scope

from api.config.settings import Settings, is_loopback
from api.http.asgi import header
from router.core.errors import BadInput, CannotStart, Forbidden, Unauthorized
from router.fleet.spec import WorkerSpec

Need = Literal["api", "ingest", "admin"]
_EXPOSES_KEY = (
    "Off loopback, a router that holds a worker's key needs --api-key: "
    "without one, anybody could use the workers."
)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()  # Comparing digests reveals not even a key's length.


class Access:
    """Owns the router's keys, and checks a request's key against the one that its route needs."""

    def __init__(self, settings: Settings) -> None:
        given: dict[Need, list[SecretStr]] = {
            "api": settings.api_key,
            "ingest": settings.ingest_key,
            "admin": settings.admin_key,
        }
        self._keys = {
            need: [_digest(key.get_secret_value().encode()) for key in keys]
            for need, keys in given.items()
            if keys
        }
        self._is_loopback = settings.is_loopback
        self._may_hold_worker_keys = self._is_loopback or "api" in self._keys
        if settings.worker_key and not self._may_hold_worker_keys:
            raise CannotStart(_EXPOSES_KEY)

    def check(self, scope: Scope, need: Need) -> None:
        if need not in self._keys:
            if need == "api":
                return
            if "admin" not in self._keys:
                self._check_local(scope, need)
                return
        held = self.keys_held(scope)
        if need in held or "admin" in held:
            return
        wanted = need if need in self._keys else "admin"
        if held:
            raise Forbidden("wrong_key", f"That key does not open this. Use the {wanted} key.")
        raise Unauthorized(
            "invalid_api_key", f"Send the router's {wanted} key as `Authorization: Bearer KEY`."
        )

    def keys_held(self, scope: Scope) -> list[Need]:
        if not self._keys:
            return []
        scheme, _, token = (header(scope, b"authorization") or b"").partition(b" ")
        # Anthropic's clients have a header of their own.
        offered = [
            token.strip() if scheme.lower() == b"bearer" else None,
            header(scope, b"x-api-key"),
        ]
        digests = [_digest(key) for key in offered if key]
        return [
            need
            for need, keys in self._keys.items()
            if any(hmac.compare_digest(key, digest) for key in keys for digest in digests)
        ]

    def vet_worker(self, spec: WorkerSpec) -> None:
        if spec.api_key and not self._may_hold_worker_keys:
            raise BadInput("api_key_needed", _EXPOSES_KEY)

    def _check_local(self, scope: Scope, need: Need) -> None:
        if not self._is_loopback:
            flags = "--ingest-key or --admin-key" if need == "ingest" else "--admin-key"
            raise Forbidden("key_not_set", f"Off loopback this is closed. Start with {flags}.")
        host = (header(scope, b"host") or b"localhost").decode("latin-1")
        origin = (header(scope, b"origin") or b"").decode("latin-1")
        name = host if host.endswith("]") else host.rpartition(":")[0] or host
        # A page can point its own name at 127.0.0.1, and is then of the same origin.
        if (
            not is_loopback(name)
            or (origin and origin.partition("://")[2] != host)
            or header(scope, b"sec-fetch-site") in (b"cross-site", b"same-site")
        ):
            raise Forbidden(
                "other_origin",
                "Without --admin-key this is open only as localhost, and to no other web page.",
            )
