"""Finds workers in Kubernetes or in DNS."""

from router.errors import CannotStart
from router.membership.discovery.dns import DnsDiscovery
from router.membership.discovery.pods import PodDiscovery
from router.membership.discovery.source import Discovery, Found
from router.options import RouterOptions

__all__ = ["Discovery", "Found", "discoveries"]


def discoveries(options: RouterOptions) -> list[Discovery]:
    """Raises `CannotStart` for a set-up that cannot work."""
    sources: list[Discovery] = []
    if options.discover_pods is not None or options.discover_pool is not None:
        sources.append(PodDiscovery(options))
    elif options.discover_namespace or options.kubeconfig:
        flag = "--discover-namespace" if options.discover_namespace else "--kubeconfig"
        raise CannotStart(
            f"{flag} needs --discover-pods, such as --discover-pods app=vllm, or --discover-pool."
        )
    if options.discover_dns is not None:
        sources.append(DnsDiscovery(options))
    return sources
