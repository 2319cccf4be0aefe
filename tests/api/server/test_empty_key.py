import pytest

from api.server.access import Access
from api.server.settings import load_settings
from router.errors import CannotStart
from router.requests.tenants.directory import TenantDirectory
from tests.support.router import run_command


async def test_an_empty_api_key_starts_the_router_and_is_reported(start_process):
    router = await start_process(KVROUTER_API_KEY="")
    assert "KVROUTER_API_KEY is empty" in router.log.read_text()
    assert await router.metric("router_problem", code="api_key_empty") == 1
    _, output = await run_command("status", KVROUTER_URL=router.url, KVROUTER_API_KEY="")
    assert "KVROUTER_API_KEY is empty" in output


def test_an_empty_api_key_does_not_open_a_router_that_listens_off_loopback(monkeypatch):
    monkeypatch.setenv("KVROUTER_API_KEY", "")
    settings = load_settings({"host": "0.0.0.0"}, None)
    with pytest.raises(CannotStart, match="KVROUTER_API_KEY is empty, so anyone"):
        Access(settings, TenantDirectory())
