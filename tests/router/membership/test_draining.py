"""Draining a worker that the settings list, and putting it back."""

import pytest

LISTED = {"id": "a", "model": "m", "capacity_tokens": 100}


@pytest.mark.parametrize(
    ("field", "amended", "original", "later"),
    [("draining", True, False, True), ("role", "decode", "both", "prefill")],
)
async def test_an_undone_change_lets_the_settings_decide_again(
    field, amended, original, later, start_router, tmp_path
):
    first = await start_router(LISTED, state_dir=tmp_path)
    for value in (amended, original):
        assert (await first.ok("PUT", "/v1/workers/a", {field: value}))[field] == value
    await first.stop()
    second = await start_router(LISTED | {field: later}, state_dir=tmp_path)
    assert (await second.worker("a"))[field] == later


async def test_a_worker_that_the_settings_drain_can_be_put_back(start_router):
    router = await start_router(LISTED | {"draining": True})
    assert (await router.ok("PUT", "/v1/workers/a", {"draining": False}))["state"] == "ready"


async def test_putting_back_keeps_the_workers_other_changes(start_router):
    router = await start_router(LISTED)
    await router.ok("PUT", "/v1/workers/a", {"draining": True, "role": "decode"})
    assert (await router.ok("PUT", "/v1/workers/a", {"draining": False}))["role"] == "decode"
