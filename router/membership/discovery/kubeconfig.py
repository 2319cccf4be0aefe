"""Reads kubectl's configuration files. `kube_api.py` says why no library does it."""

import os
import subprocess
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import yaml
from msgspec import Struct, field

from router.membership.discovery.access import (
    ClusterAccess,
    NoAccess,
    read_bytes,
    read_text,
    tls_context,
)

T = TypeVar("T")
_PLUGIN_SECONDS = 30.0


class _KubeContext(Struct):
    cluster: str
    user: str = ""
    namespace: str = ""


class _KubeCluster(Struct, rename="kebab"):
    server: str
    certificate_authority: str | None = None
    certificate_authority_data: bytes | None = None
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None
    proxy_url: str | None = None


class _ExecVariable(Struct):
    name: str
    value: str


class _ExecPlugin(Struct, rename="camel"):
    command: str
    api_version: str
    args: list[str] | None = None
    env: list[_ExecVariable] | None = None
    provide_cluster_info: bool = False


class _KubeUser(Struct, rename="kebab"):
    token: str | None = None
    token_file: str | None = field(default=None, name="tokenFile")
    client_certificate: str | None = None
    client_certificate_data: bytes | None = None
    client_key: str | None = None
    client_key_data: bytes | None = None
    exec: _ExecPlugin | None = None
    auth_provider: Any = None
    username: str | None = None
    impersonate: str | None = field(default=None, name="as")


class _UserCredential(Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str = ""
    client_key_data: str = ""


class _ExecCredential(Struct):
    status: _UserCredential


class _KubeconfigFile(Struct, rename="kebab"):
    current_context: str | None = None
    contexts: list[dict[str, Any]] | None = None
    clusters: list[dict[str, Any]] | None = None
    users: list[dict[str, Any]] | None = None


class _KubeconfigEntry(NamedTuple, Generic[T]):
    value: T
    folder: Path
    """Relative paths start at the file that names them."""


class Kubeconfig:
    """Owns the choice of context, and turns that context into a server and a credential."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths
        # The context is fixed now, so that `kubectl config use-context` cannot move the router.
        self._context = next(filter(None, (_parse(path).current_context for path in paths)), "")
        if not self._context:
            raise NoAccess(f"{paths[0]} has no current-context; run `kubectl config use-context`")

    def access(self) -> ClusterAccess:
        """Reads every file again, and may run the user's credential plugin."""
        files = {path: _parse(path) for path in self._paths}
        context = _find(files, "context", self._context, _KubeContext).value
        cluster, folder = _find(files, "cluster", context.cluster, _KubeCluster)
        if not cluster.server.startswith(("https://", "http://")):
            raise NoAccess(f"the server of the cluster {context.cluster!r} is no https:// URL")
        authority = _pem(cluster.certificate_authority_data, cluster.certificate_authority, folder)
        credential = _UserCredential()
        if context.user:
            credential = _credential(
                *_find(files, "user", context.user, _KubeUser), cluster, authority
            )
        identity = f"{credential.client_certificate_data}\n{credential.client_key_data}".strip()
        return ClusterAccess(
            server=cluster.server.rstrip("/"),
            namespace=context.namespace or "default",
            tls=tls_context(
                authority or None, identity, verify=not cluster.insecure_skip_tls_verify
            ),
            token=credential.token,
            server_name=cluster.tls_server_name,
            proxy=cluster.proxy_url,
        )


def _parse(path: Path) -> _KubeconfigFile:
    try:
        return msgspec.convert(yaml.safe_load(read_bytes(path)) or {}, _KubeconfigFile)
    except yaml.YAMLError:
        # The parser's own message is dropped, because it may quote a token.
        raise NoAccess(f"{path} is not YAML") from None
    except msgspec.ValidationError as error:
        raise NoAccess(f"{path} is no kubeconfig ({error})") from None


def _find(
    files: dict[Path, _KubeconfigFile], kind: str, name: str, shape: type[T]
) -> _KubeconfigEntry[T]:
    """As with kubectl, the first file to define a name wins."""
    for path, file in files.items():
        for entry in getattr(file, f"{kind}s") or ():
            if entry.get("name") == name:
                try:
                    value = msgspec.convert(entry.get(kind) or {}, shape)
                except msgspec.ValidationError as error:
                    raise NoAccess(f"the {kind} {name!r} in {path} is invalid ({error})") from None
                return _KubeconfigEntry(value, path.absolute().parent)
    raise NoAccess(f"{', '.join(map(str, files))} defines no {kind} {name!r}")


def _pem(data: bytes | None, file: str | None, folder: Path) -> str:
    if data:
        return data.decode(errors="replace")
    return read_text(folder / file) if file else ""


def _credential(
    user: _KubeUser, folder: Path, cluster: _KubeCluster, authority: str
) -> _UserCredential:
    if user.auth_provider or user.username or user.impersonate:
        raise NoAccess(
            "the kubeconfig's user has `auth-provider`, `username` or `as`, which are not "
            "supported; use a token, a client certificate or an `exec` plugin"
        )
    given = _UserCredential(
        read_text(folder / user.token_file) if user.token_file else user.token or None,
        _pem(user.client_certificate_data, user.client_certificate, folder),
        _pem(user.client_key_data, user.client_key, folder),
    )
    if user.exec and given == _UserCredential():
        return _run_plugin(user.exec, folder, cluster, authority)
    return given


def _run_plugin(
    plugin: _ExecPlugin, folder: Path, cluster: _KubeCluster, authority: str
) -> _UserCredential:
    spec: dict[str, Any] = {"interactive": False}
    if plugin.provide_cluster_info:
        spec["cluster"] = {
            "server": cluster.server,
            "certificate-authority-data": authority.encode(),
        }
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    variables = {variable.name: variable.value for variable in plugin.env or ()}
    variables["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(request).decode()
    command = str(folder / plugin.command) if os.sep in plugin.command else plugin.command
    try:
        done = subprocess.run(
            [command, *(plugin.args or ())],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PLUGIN_SECONDS,
            check=True,
        )
        return msgspec.json.decode(done.stdout, type=_ExecCredential).status
    except OSError as error:
        failure = f"cannot be run ({error.strerror})"
    except subprocess.TimeoutExpired:
        failure = "did not answer in time"
    except subprocess.CalledProcessError as error:
        failure = f"exited with {error.returncode}; run `kubectl get pods` to see why"
    except (msgspec.DecodeError, UnicodeError):
        failure = "printed no ExecCredential"
    raise NoAccess(f"the credential plugin {plugin.command} {failure}")
