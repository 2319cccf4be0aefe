import pytest
from aiohttp.test_utils import TestServer

from router.membership.discovery.pods import PodDiscovery
from router.options import RouterOptions
from tests.router.membership.discovery.fake_api import FakeApi
from tests.support.cluster import write_kubeconfig


@pytest.fixture(autouse=True)
def no_real_cluster(monkeypatch, tmp_path):
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("router.membership.discovery.access.ACCOUNT", tmp_path / "account")


@pytest.fixture
async def api():
    fake = FakeApi()
    async with TestServer(fake.app) as server:
        fake.url = str(server.make_url(""))
        yield fake
        fake.drop_watches()


@pytest.fixture
def discover(api, tmp_path):
    def build(user=None, relist_seconds=600, **options):
        user = user or {"token": api.token}
        path = write_kubeconfig(tmp_path / "kubeconfig", {"server": api.url}, user)
        target = {} if "discover_pool" in options else {"discover_pods": "app=vllm"}
        options = RouterOptions(kubeconfig=path, **target, **options)
        return PodDiscovery(options, relist_seconds=relist_seconds, retry_seconds=0.01)

    return build
