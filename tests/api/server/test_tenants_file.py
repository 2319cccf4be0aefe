import asyncio
import os

import pytest

from api.server.settings import Settings, load_settings
from api.server.tenants_file import TenantsSource
from router.errors import CannotStart
from router.requests.tenants.salts import salt_of_name
from router.scheduling.tenant import Tenant
from tests.support.router import eventually

GOOD = """\
tenants:
  - name: search
    keys: [0123, new-key]
    weight: 3
    priority: -1
    max_requests: 64
    cache_salt: a-secret
"""
SEARCH = Tenant("search", 3, -1, 64, "a-secret")


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "tenants.yaml"
    path.write_text(GOOD)
    return path


def source_of(path):
    return TenantsSource(Settings(tenants_file=path, api_key="api-s3cret"))


@pytest.mark.parametrize(
    "content",
    [
        GOOD.encode("utf-8-sig"),
        GOOD.replace("\n", "\r\n").encode("utf-16"),
        GOOD.removeprefix("tenants:\n").encode(),
        GOOD.replace("[0123, new-key]", "0123").encode(),
    ],
    ids=["bom", "windows", "bare list", "one key"],
)
def test_a_file_reads_the_same_however_it_is_saved(path, content):
    path.write_bytes(content)
    assert source_of(path).directory.listed["search"] == SEARCH


def test_tenants_may_stand_in_the_settings_or_a_variable(path, monkeypatch):
    assert TenantsSource(load_settings({}, path)).directory.listed["search"] == SEARCH
    with pytest.raises(CannotStart, match="not both"):
        load_settings({"tenants_file": path}, path)
    monkeypatch.setenv("KVROUTER_TENANTS", '[{"name": "a", "weight": 2}]')
    assert TenantsSource(load_settings({}, None)).directory.listed["a"] == Tenant(
        "a", 2, cache_salt=salt_of_name("a")
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "must hold a list"),
        ("tenants:\n", "valid list"),
        ("- {name: a, wieght: 2}", "wieght`: there is no such field"),
        ("- {name: a, weight: 0}", "weight`"),
        ("- {name: a, weight: nan}", "weight`"),
        ("- {name: a, cache_salt: }", "it is empty"),
        ("- {name: other}", "choose another name"),
        ("- {name: a}\n- {name: a}", "both called 'a'"),
        ("- {name: a, keys: [s3cret]}\n- {name: b, keys: [s3cret]}", "key in common"),
        ("- {name: a, keys: [api-s3cret]}", "also the api_key"),
        ("- {name: a, keys: [s3cret s3cret]}", "without spaces"),
        ("- {name: a, keys: 's3cret,s3cret'}", "as a list"),
        ("- {name: a, keys: [*s3cret]}", "put quotes"),
        ("- {name: a, keys: [!s3cret x]}", "put quotes"),
        ("- {name: a, cache_salt:s3cret}", "space after"),
        ("- {name: a, keys: [s3cret}", "Bad YAML"),
        ("#" * (2 << 20), "larger than 1 MiB"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_file_stops_the_start_with_its_cause_and_no_secret(path, content, cause):
    path.write_text(content)
    with pytest.raises(CannotStart, match=cause) as refusal:
        source_of(path)
    assert "s3cret" not in str(refusal.value).replace(str(path), "")


async def test_a_half_written_file_is_not_taken(path):
    source = source_of(path)
    path.write_text(GOOD.partition("    cache_salt")[0])
    await source.poll()
    assert source.directory.listed["search"] == SEARCH
    await source.poll()
    assert source.directory.listed["search"].cache_salt == salt_of_name("search")


async def problems_of(router):
    return {
        p["code"]: p["message"] for p in (await router.ok("GET", "/dashboard/data"))["problems"]
    }


async def status_with(router, key):
    return (await router.get("/v1/models", key=key)).status


async def test_a_bad_file_keeps_the_last_good_one_and_is_a_problem(start_router, path):
    router = await start_router(tenants_file=path, admin_key="admin")

    async def problem():
        return (await problems_of(router)).get("tenants_file_bad", "")

    for spoil, cause in (
        (lambda: path.write_text("- name: ["), "line 1"),
        (path.unlink, "No such"),
    ):
        spoil()

        async def names_cause(cause=cause):
            return cause in await problem()

        await eventually(names_cause)
        assert await status_with(router, "0123") == 200
    path.write_text("tenants: []")
    await router.until(problem, "")
    # With its last key gone, the router stays closed.
    assert await status_with(router, "0123") == await status_with(router, None) == 401


async def test_a_key_is_rotated_under_traffic(start_router, start_worker, tmp_path):
    def publish(*keys):
        """As the kubelet updates a Secret: by swapping a link to a folder."""
        folder = tmp_path / "-".join(keys)
        folder.mkdir()
        (folder / "tenants.yaml").write_text(f"- {{name: a, keys: [{', '.join(keys)}]}}")
        (tmp_path / "next").symlink_to(folder)
        os.replace(tmp_path / "next", tmp_path / "data")

    publish("old")
    worker = await start_worker()
    router = await start_router(worker, tenants_file=tmp_path / "data" / "tenants.yaml")
    router.key, statuses, is_over = "old", [], False

    async def client():
        while not is_over:
            statuses.append((await router.chat("Hello", stream=True, max_tokens=4)).status)

    async def after_more_replies():
        count = len(statuses)
        await eventually(lambda: len(statuses) > count + 8)

    clients = asyncio.gather(*(client() for _ in range(4)))
    try:
        publish("old", "new")
        await router.until(lambda: status_with(router, "new"), 200)
        router.key = "new"
        await after_more_replies()
        publish("new")
        await router.until(lambda: status_with(router, "old"), 401)
        await after_more_replies()
    finally:
        is_over = True
        await clients
    assert set(statuses) == {200}
