"""Finds workers in Kubernetes or in DNS."""

from router.errors import CannotStart
from router.fleet.discovery.dns import DnsDiscovery
from router.fleet.discovery.pods import PodDiscovery
from router.fleet.discovery.source import Discovery, Found
from router.options import RouterOptions

__all__ = ["Discovery", "Found", "discoveries"]


def discoveries(options: RouterOptions) -> list[Discovery]:
    """Raises `CannotStart` for a set-up that cannot work."""
    sources: list[Discovery] = []
    if options.discover_pods is not None:
        sources.append(PodDiscovery(options))
    elif options.discover_namespace or options.kubeconfig:
        flag = "--discover-namespace" if options.discover_namespace else "--kubeconfig"
        raise CannotStart(f"{flag} needs --discover-pods, such as --discover-pods app=vllm.")
    if options.discover_dns is not None:
        sources.append(DnsDiscovery(options))
    return sources
