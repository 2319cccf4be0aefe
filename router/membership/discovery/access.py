"""Where the Kubernetes API server is, and how the router proves who it is."""

import os
import re
import ssl
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from router.fleet.spec import bracketed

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
        tls=tls_context(read_text(ACCOUNT / "ca.crt")),
        token=read_text(ACCOUNT / "token"),
    )


def read_text(path: Path) -> str:
    return read_bytes(path).decode("utf-8-sig", errors="replace").strip()


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise NoAccess(f"{path} cannot be read ({error.strerror})") from None


def tls_context(
    authority: str | None, identity: str | None = None, *, verify: bool = True
) -> ssl.SSLContext:
    """`identity` is a client certificate and its key, as PEM."""
    # From Python 3.13, `create_default_context` would refuse the authorities of older clusters.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif authority is None:
        context.load_default_certs()
    else:
        try:
            context.load_verify_locations(cadata=authority)
        except (ssl.SSLError, ValueError, TypeError):
            raise NoAccess("the certificate authority is not a PEM certificate") from None
    if identity:
        try:
            _load_identity(context, identity.encode())
        except ssl.SSLError:
            raise NoAccess("the client certificate and key are no unencrypted PEM pair") from None
    return context


def _load_identity(context: ssl.SSLContext, pem: bytes) -> None:
    # `ssl` takes keys only from files. Where the system allows, this one never touches a disk.
    # The empty password keeps OpenSSL from prompting for one.
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("identity"), "wb", buffering=0) as memory:
            memory.write(pem)
            context.load_cert_chain(f"/proc/self/fd/{memory.fileno()}", password="")
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(pem)
            context.load_cert_chain(file.name, password="")
