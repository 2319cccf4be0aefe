"""Follows the Pods that a label selector names."""

import asyncio
import os
import random
import re
from collections.abc import Callable
from pathlib import Path

import aiohttp
import msgspec

from router.config.options import RouterOptions
from router.core.errors import CannotStart, quoted
from router.core.tasks import repeat
from router.fleet.client import CallFailed, describe
from router.membership.discovery.access import ClusterAccess, NoAccess, account_access, in_cluster
from router.membership.discovery.kube_api import PodApi
from router.membership.discovery.kubeconfig import Kubeconfig
from router.membership.discovery.pod_specs import PodSpecs
from router.membership.discovery.source import Found, Publish, report

_MAX_BACKOFF = 8  # times the first pause
_EXPIRED = 410


class PodDiscovery:
    """Each round reads the credentials, lists the Pods, and watches them for a while."""

    name = "pods"

    def __init__(
        self, options: RouterOptions, *, relist_seconds: int = 60, retry_seconds: float = 0.5
    ) -> None:
        self.error: str | None = None
        self._selector = (options.discover_pods or "").strip()
        if not self._selector:
            raise CannotStart("--discover-pods needs a label selector, such as app=vllm.")
        try:
            self._read_access = _access_reader(options.kubeconfig)
            access = self._read_access()
        except NoAccess as error:
            raise CannotStart(f"--discover-pods cannot use Kubernetes: {error}.") from None
        self._server, self._namespace = (
            access.server,
            options.discover_namespace or access.namespace,
        )
        if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", self._namespace):
            raise CannotStart(
                f"{quoted(self._namespace)} is no namespace's name; set --discover-namespace."
            )
        self._relist_seconds, self._retry_seconds = relist_seconds, retry_seconds
        self._specs = PodSpecs(options)
        self._published: list[Found] | None = None
        self._backoff = 1

    async def run(self, publish: Publish) -> None:
        await repeat(
            lambda: self._round(publish),
            lambda: self._retry_seconds * self._backoff * random.uniform(0.5, 1.0),
        )

    async def _round(self, publish: Publish) -> None:
        self._backoff = min(2 * self._backoff, _MAX_BACKOFF)
        try:
            access = await asyncio.to_thread(self._read_access)
            self._server = access.server
            async with aiohttp.ClientSession() as http:
                await self._follow(PodApi(http, access, self._namespace, self._selector), publish)
        except NoAccess as error:
            self._away(f"{error}.")
        except CallFailed as error:
            if error.status != _EXPIRED:
                self._away(f"it answered {error.status}, {str(error)[:400]!r}.{self._fix(error)}")
        except (msgspec.DecodeError, UnicodeError):
            self._away("it does not answer as a Kubernetes API server does.")
        except (aiohttp.ClientError, OSError) as error:
            self._away(_unreachable(error))

    async def _follow(self, api: PodApi, publish: Publish) -> None:
        names, version = [], ""
        async for page in api.pages():
            version = page.metadata.resource_version
            for pod in page.items or ():
                self._specs.update(pod)
                names.append(pod.metadata.name)
        self._specs.keep_only(names)
        self._publish(publish)
        async with api.watch(version, self._relist_seconds) as changes:
            # Only now, or an account that may list but not watch would look well half the time.
            report(self, self._complaint())
            async for pod, is_deleted in changes:
                if is_deleted:
                    self._specs.remove(pod)
                else:
                    self._specs.update(pod)
                report(self, self._complaint())
                self._publish(publish)
        self._backoff = 1

    def _publish(self, publish: Publish) -> None:
        found = self._specs.found
        if found != self._published:
            publish(list(found))
            self._published = found

    def _complaint(self) -> str | None:
        if not self._specs:
            return (
                f"No Pod in the namespace {self._namespace} has the labels "
                f"{quoted(self._selector)}. Check --discover-pods and --discover-namespace."
            )
        first, *others = self._specs.complaints or [""]
        return f"{first} Other Pods with faults: {len(others)}." if others else first or None

    def _away(self, cause: str) -> None:
        report(self, f"Pods cannot be followed at {self._server}: {cause} Known workers are kept.")

    def _fix(self, error: CallFailed) -> str:
        return {
            400: " Check the selector in --discover-pods.",
            401: " Renew the router's token or certificate.",
            403: f" Give the router a Role that may list and watch pods in {self._namespace}.",
        }.get(error.status or 0, "")


def _unreachable(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted. Check the certificate authority and the host name."
    if isinstance(error, aiohttp.InvalidURL):
        return "that is no valid URL."
    return f"{describe(error)}."


def _access_reader(given: Path | None) -> Callable[[], ClusterAccess]:
    if given:
        return Kubeconfig([given.expanduser()]).access
    if named := [Path(path) for path in os.environ.get("KUBECONFIG", "").split(os.pathsep) if path]:
        return Kubeconfig([path for path in named if os.path.exists(path)] or named).access
    if in_cluster():
        return account_access
    if os.path.exists(usual := os.path.expanduser("~/.kube/config")):
        return Kubeconfig([Path(usual)]).access
    raise NoAccess("this is not a Pod, and there is no ~/.kube/config; set --kubeconfig")
