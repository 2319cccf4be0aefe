"""Where the Kubernetes API server is, and how the router proves who it is."""

import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from router.engines.addresses import bracketed

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class NoAccess(Exception):
    """The router has no usable credential. The message names the cause, and holds no secret."""


@dataclass(frozen=True, slots=True)
class ClusterAccess:
    server: str
    namespace: str
    tls: ssl.SSLContext
    token: str | None = field(repr=False)
    server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.token is not None and not re.fullmatch(r"[!-~]+", self.token):
            raise NoAccess("the token is empty, or is not one line of ASCII")


def in_cluster() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST"))


def account_access() -> ClusterAccess:
    if not (ACCOUNT / "token").exists():
        raise NoAccess(
            f"this Pod has no token in {ACCOUNT}; set automountServiceAccountToken to true"
        )
    host = bracketed(os.environ["KUBERNETES_SERVICE_HOST"])
    return ClusterAccess(
        server=f"https://{host}:{os.environ.get('KUBERNETES_SERVICE_PORT', '443')}",
        namespace=read_text(ACCOUNT / "namespace"),
        tls=tls_context(str(ACCOUNT / "ca.crt")),
        token=read_text(ACCOUNT / "token"),
    )


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise NoAccess(f"{path} cannot be read ({error.strerror})") from None


def tls_context(authority: str | None, *, verify: bool = True) -> ssl.SSLContext:
    """`authority` is a file's path. Without one, the system's authorities are trusted."""
    # From Python 3.13, `create_default_context` would refuse the authorities of older clusters.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif authority is None:
        context.load_default_certs()
    else:
        try:
            context.load_verify_locations(cadata=read_text(Path(authority)))
        except (ssl.SSLError, ValueError, TypeError):
            raise NoAccess("the certificate authority is not a PEM certificate") from None
    return context
