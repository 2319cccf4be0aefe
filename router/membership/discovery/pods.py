"""Follows the Pods that a label selector or an InferencePool names."""

import asyncio
import os
import random
import re
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from router.engines.client import CallFailed, describe
from router.errors import CannotStart, quoted
from router.membership.discovery.access import ClusterAccess, NoAccess, account_access, in_cluster
from router.membership.discovery.followers import FollowerCheck
from router.membership.discovery.inference_pool import POOL_API, pool_changed, pool_query, read_pool
from router.membership.discovery.kube_api import KubeApi, KubeApiError, ResourceQuery
from router.membership.discovery.pod import Pod
from router.membership.discovery.pod_specs import PodSpecs
from router.membership.discovery.source import Found, Publish, report
from router.options import RouterOptions
from router.tasks import repeat

_MAX_BACKOFF_FACTOR = 8
_MAX_RETRY_AFTER_SECONDS = 300
_FOLLOWER_CHECK_FACTOR = 6
_VERSION_EXPIRED = 410
_USUAL_KUBECONFIG = "~/.kube/config"
_DNS_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


class PodDiscovery:
    """Owns the watch on the API server, and publishes the workers that its Pods stand for.

    Each round reads the credentials, lists the Pods, and watches them for a while. With an
    InferencePool, the round first reads the pool, and ends early if the pool changes.
    """

    name = "pods"

    def __init__(
        self, options: RouterOptions, *, relist_seconds: int = 60, retry_seconds: float = 0.5
    ) -> None:
        self.error: str | None = None
        self._pool_name = options.discover_pool
        self._selector = (options.discover_pods or "").strip()
        self._flag = "--discover-pods" if self._pool_name is None else "--discover-pool"
        self._check_target(options)
        try:
            self._read_access = _access_reader(options.kubeconfig)
            access = self._read_access()
        except NoAccess as error:
            raise CannotStart(f"{self._flag} cannot use Kubernetes: {error}.") from None
        self._server = access.server
        self._namespace = options.discover_namespace or access.namespace
        if not re.fullmatch(_DNS_LABEL, self._namespace):
            raise CannotStart(
                f"{quoted(self._namespace)} is no namespace's name; set --discover-namespace."
            )
        self._relist_seconds = relist_seconds
        self._retry_seconds = retry_seconds
        self._specs = PodSpecs(options)
        self._followers = FollowerCheck()
        self._published: list[Found] | None = None
        self._backoff_factor = 1
        self._retry_after_seconds = 0

    def _check_target(self, options: RouterOptions) -> None:
        if self._pool_name is None:
            if not self._selector:
                raise CannotStart("--discover-pods needs a label selector, such as app=vllm.")
        elif options.discover_pods is not None:
            raise CannotStart("--discover-pool has its own selector; drop --discover-pods.")
        elif not re.fullmatch(rf"{_DNS_LABEL}(\.{_DNS_LABEL})*", self._pool_name):
            raise CannotStart(
                f"--discover-pool needs an InferencePool's name, and {quoted(self._pool_name)} "
                "is none. Its namespace goes in --discover-namespace."
            )

    async def run(self, publish: Publish) -> None:
        check_seconds = _FOLLOWER_CHECK_FACTOR * self._retry_seconds
        await asyncio.gather(
            repeat(lambda: self._round(publish), self._pause_seconds),
            repeat(lambda: self._check_followers(publish), check_seconds),
        )

    async def _check_followers(self, publish: Publish) -> None:
        if self._published is not None and await self._followers.ask(self._specs.found):
            self._publish(publish)

    def _pause_seconds(self) -> float:
        # The jitter keeps replicas from returning to a busy API server all at once.
        backoff = self._retry_seconds * self._backoff_factor * random.uniform(0.5, 1.0)
        return self._retry_after_seconds + backoff

    async def _round(self, publish: Publish) -> None:
        self._backoff_factor = min(2 * self._backoff_factor, _MAX_BACKOFF_FACTOR)
        self._retry_after_seconds = 0
        try:
            access = await asyncio.to_thread(self._read_access)
            self._server = access.server
            async with aiohttp.ClientSession() as http:
                api = KubeApi(http, access, self._namespace)
                if self._pool_name is None:
                    await self._follow_pods(api, publish)
                else:
                    await self._follow_pool(api, self._pool_name, publish)
            self._backoff_factor = 1
        except KubeApiError as error:
            self._retry_after_seconds = max(
                0, min(error.retry_after_seconds, _MAX_RETRY_AFTER_SECONDS)
            )
            if error.status != _VERSION_EXPIRED:
                cause = f"it answered {error.status}, {str(error)[:400]!r}."
                self._report_outage(cause + self._remedy(error))
        except (NoAccess, CallFailed) as error:
            self._report_outage(f"{error}.")
        except (msgspec.DecodeError, UnicodeError):
            self._report_outage("it does not answer as a Kubernetes API server does.")
        except (aiohttp.ClientError, OSError) as error:
            self._report_outage(_why_unreachable(error))

    async def _follow_pool(self, api: KubeApi, name: str, publish: Publish) -> None:
        pool, version = await read_pool(api, name)
        async with api.watch(pool_query(name), version, self._relist_seconds) as changes:
            # An empty selector would name every Pod of the namespace.
            if pool and pool.label_selector and pool.ports:
                self._selector = pool.label_selector
                self._specs.use_pool_ports(pool.ports)
                await _until_first_ends(
                    pool_changed(changes, pool), self._follow_pods(api, publish)
                )
                return
            self._specs.keep_only([])
            self._publish(publish)
            fault = "has no selector or no target port" if pool else "does not exist"
            report(
                self,
                f"The InferencePool {name} {fault} in the namespace {self._namespace}. "
                "Check --discover-pool and --discover-namespace.",
            )
            await pool_changed(changes, pool)

    async def _follow_pods(self, api: KubeApi, publish: Publish) -> None:
        query = ResourceQuery("api/v1", "pods", Pod, {"labelSelector": self._selector})
        names = []
        version = ""
        async for page in api.pages(query):
            version = page.resource_version
            for pod in page.items:
                self._specs.update(pod)
                names.append(pod.metadata.name)
        self._specs.keep_only(names)
        if self._published is None:  # A restart must not drop the followers that were workers.
            await self._followers.ask(self._specs.found)
        self._publish(publish)
        async with api.watch(query, version, self._relist_seconds) as changes:
            # An error is cleared only once the watch is open, because an account may be allowed
            # to list but not to watch.
            report(self, self._complaint())
            async for pod, is_deleted in changes:
                if is_deleted:
                    self._specs.remove(pod)
                else:
                    self._specs.update(pod)
                report(self, self._complaint())
                self._publish(publish)

    def _publish(self, publish: Publish) -> None:
        found = self._followers.workers_among(self._specs.found)
        if found != self._published:
            publish(list(found))
            self._published = found

    def _complaint(self) -> str | None:
        if not self._specs:
            return (
                f"No Pod in the namespace {self._namespace} has the labels "
                f"{quoted(self._selector)}. Check {self._flag} and --discover-namespace."
            )
        first, *others = self._specs.complaints or [""]
        return f"{first} Other Pods with faults: {len(others)}." if others else first or None

    def _report_outage(self, cause: str) -> None:
        report(self, f"Pods cannot be followed at {self._server}: {cause} Known workers are kept.")

    def _remedy(self, error: KubeApiError) -> str:
        if error.status == 404 and error.plural == "inferencepools":
            return f" Install the InferencePool CRD, {POOL_API}."
        role = f"a Role that may list and watch {error.plural} in {self._namespace}"
        return {
            400: f" Check the selector in {self._flag}.",
            401: " Renew the router's token or certificate.",
            403: f" Give the router {role}.",
        }.get(error.status or 0, "")


async def _until_first_ends(*watches: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(watch) for watch in watches]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


def _why_unreachable(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted. Check the certificate authority and the host name."
    if isinstance(error, aiohttp.InvalidURL):
        return "that is no valid URL."
    return f"{describe(error)}."


def _access_reader(given: Path | None) -> Callable[[], ClusterAccess]:
    named = [Path(path) for path in os.environ.get("KUBECONFIG", "").split(os.pathsep) if path]
    paths = [given] if given else named
    if not paths and in_cluster():
        return account_access
    if not paths and not os.path.exists(os.path.expanduser(_USUAL_KUBECONFIG)):
        raise NoAccess(f"this is not a Pod, and there is no {_USUAL_KUBECONFIG}; set --kubeconfig")
    from router.membership.discovery.kubeconfig import Kubeconfig

    return Kubeconfig(paths or [Path(_USUAL_KUBECONFIG)]).access
