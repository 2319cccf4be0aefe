"""Each way of proving oneself, and each refusal, against a real API server."""

import base64

import pytest

from router.membership.discovery import discoveries
from router.options import RouterOptions
from tests.support.cluster import following, until, write_kubeconfig

pytestmark = pytest.mark.slow


def data(path):
    return base64.b64encode(path.read_bytes()).decode()


@pytest.fixture
def attempt(cluster, namespace, tmp_path):
    """Returns the Pods found, or else the error."""
    namespace.add_pod("a")
    namespace.add_pod("other", app="other")

    async def attempt(user, selector="app in (vllm, sglang)", **server):
        server = server or {"certificate-authority-data": data(cluster.certificate)}
        path = tmp_path / "kubeconfig"
        write_kubeconfig(path, {"server": cluster.url} | server, user, namespace.name)
        (discovery,) = discoveries(RouterOptions(discover_pods=selector, kubeconfig=path))
        async with following(discovery) as lists:
            await until(lambda: lists or discovery.error)
        return list(lists[0]) if lists else discovery.error

    return attempt


async def test_tokens_and_client_certificates_are_accepted(cluster, attempt):
    certificate, key = cluster.client
    for user in [
        {"token": cluster.token},
        {"client-certificate": str(certificate), "client-key": str(key)},
        {"client-certificate-data": data(certificate), "client-key-data": data(key)},
    ]:
        assert await attempt(user) == ["a"]


async def test_the_servers_certificate_is_checked_unless_waived(cluster, attempt):
    user = {"token": cluster.token}
    stranger = {"certificate-authority": str(cluster.client[0])}
    misnamed = {"certificate-authority": str(cluster.certificate), "tls-server-name": "other"}
    assert "certificate is not trusted" in await attempt(user, **stranger)
    assert "certificate is not trusted" in await attempt(user, **misnamed)
    assert await attempt(user, **{"insecure-skip-tls-verify": True}) == ["a"]


async def test_each_refusal_names_its_fix(cluster, namespace, attempt):
    assert "Renew the router's token" in await attempt({"token": "expired"})
    assert "Give the router a Role" in await attempt({"token": namespace.token("default")})
    assert "Check the selector" in await attempt({"token": cluster.token}, selector="app in (")
