"""Metrics by model and tenant, the last minute's outcomes, and the search for a request."""

import asyncio

import pytest

from router.scheduling.history import HISTORY_STEP_SECONDS
from router.telemetry.requests.journal import RequestJournal
from router.telemetry.requests.recent import KEPT_SERVED
from router.telemetry.requests.record import RequestRecord
from router.telemetry.requests.totals import MAX_SERIES
from router.telemetry.requests.window import WINDOW_SECONDS
from tests.support.engines import CHAT, answer, hang, words
from tests.support.router import eventually, run_command

TENANTS = [{"name": "a", "keys": ["key-a"]}, {"name": "b", "keys": ["key-b"]}]


def finish(journal, status=200, id="", now=0.0, **fields):
    record = RequestRecord(is_forwarded=True, **fields)
    journal.begin(record, id, now)
    journal.end(record, status, now)


async def test_requests_tokens_and_latencies_are_counted_by_model_and_tenant(
    start_router, start_worker
):
    router = await start_router(
        await start_worker(), await start_worker(model="big"), tenants=TENANTS, admin_key="admin"
    )
    router.key = "key-a"
    usages = [(await router.chat(words(100), max_tokens=2)).json["usage"] for _ in range(2)]
    router.key = "key-b"
    await router.chat("Hello", model="big", stream=True)
    await router.chat("Hello", model="invented")
    router.key = "admin"

    async def of_a(name, **labels):
        return await router.metric(name, model="demo", tenant="a", **labels)

    prompt_tokens = sum(usage["prompt_tokens"] for usage in usages)
    assert await of_a("request_outcomes_total", status="200") == 2
    assert await of_a("request_prompt_tokens_total") == prompt_tokens
    assert await of_a("request_checked_prompt_tokens_total") == prompt_tokens
    assert await of_a("request_predicted_tokens_total") == 96
    assert await of_a("request_cached_tokens_total") == 96
    assert await of_a("request_output_tokens_total") == 4
    assert await of_a("prefill_saved_seconds_total") == pytest.approx(96 * 35e-6, rel=0.5)
    assert await of_a("request_duration_seconds_count") == 2
    assert await of_a("request_held_seconds_bucket", le="0.0") == 2
    assert await of_a("request_first_token_seconds_count") == 0
    assert await router.metric("request_first_token_seconds_count", model="big", tenant="b") == 1
    assert await router.metric("prefill_saved_seconds_total", tenant="b") == 0
    assert await router.metric("request_errors_total", tenant="b", code="model_not_found") == 1
    assert await router.metric("tenant_weight", tenant="b") == 1
    assert await router.metric("tenant_prefill_seconds_total", tenant="b") > 0
    await router.add("resting", "big", draining=True)
    assert await router.metric("ready_workers", model="big") == 1
    assert b"invented" not in (await router.get("/metrics")).body


async def test_the_page_stays_whole_and_bounded_with_many_models(router):
    models = [f"m{n}" for n in range(MAX_SERIES + 3)]
    for model in models:
        await router.add(model, model)
        await router.post("/v1/completions", {"model": model, "prompt": [1]})
    page = (await router.get("/metrics")).body.decode()
    assert page.count("# TYPE kvrouter_request_held_seconds ") == 1
    assert page.count("kvrouter_request_held_seconds_count{") == MAX_SERIES + 1
    assert 'request_outcomes_total{model="other",status="503",tenant="other"} 3.0' in page
    assert 'fallbacks_total{kind="metric_labels_full"} 3.0' in page
    assert 'fallbacks_total{kind="retried"} 0.0' in page


def test_a_full_table_of_labels_frees_those_long_idle():
    journal = RequestJournal()
    for n in range(MAX_SERIES):
        finish(journal, model=f"m{n}")
    finish(journal, model="m0", now=3000)
    journal.advance({}, 4000)
    finish(journal, model="new", now=4000)
    assert [model for model, _ in journal.totals.series] == ["m0", "new"]


def test_outcomes_and_prefill_leave_the_window_after_a_minute():
    journal = RequestJournal()
    finish(journal, 502, tenant_label="a")
    for _ in range(round(WINDOW_SECONDS / HISTORY_STEP_SECONDS) - 1):
        journal.advance({"a": 5.0}, 0.0)
    window = journal.window
    assert (window.requests, len(window.causes()), window.tenant("a").errors) == (1, 1, 1)
    assert window.prefill_seconds("a", 7.0) == 7.0
    journal.advance({"a": 5.0}, 0.0)
    assert (window.requests, window.causes(), window.tenant("a").errors) == (0, [], 0)
    assert window.prefill_seconds("a", 7.0) == 2.0


def test_an_error_outlasts_served_requests_and_an_exact_id_comes_first():
    journal = RequestJournal()
    finish(journal, 502, "failed")
    finish(journal, 200, "forgotten")
    for n in range(KEPT_SERVED):
        finish(journal, 200, f"request-{n}", now=n)
    find = journal.recent.find
    assert [record.id for record in find("failed", 5, 0) + find("502", 5, 0)] == ["failed"] * 2
    assert find("forgotten", 5, 0) == []
    assert find("request-1", 5, 0)[0].id == "request-1"


async def test_a_request_is_found_while_it_is_still_open(start_router, start_worker):
    worker = await start_worker(routes={CHAT: hang})
    router = await start_router(worker)
    body = {"model": "demo", "messages": [{"role": "user", "content": "Hello"}]}
    stuck = asyncio.create_task(router.post(CHAT, body, {"x-request-id": "stuck"}))
    await eventually(lambda: worker.in_flight)
    (found,) = (await router.ok("GET", "/dashboard/requests?find=stuck"))["requests"]
    stuck.cancel()
    assert (found["status"], found["worker"]) == (None, worker.id)


async def test_a_few_refusals_among_many_answers_are_no_failure(router):
    await router.add("a")
    for _ in range(40):
        await router.route([1, 2, 3])
    for _ in range(3):
        await router.post("/v1/route", {"model": "absent", "token_ids": [1]})
    outcomes = (await router.ok("GET", "/dashboard/data"))["outcomes"]
    assert (outcomes["requests"], outcomes["errors"], outcomes["failures"]) == (43, 3, [])


async def test_a_tenant_whose_every_request_is_refused_is_listed(start_router):
    router = await start_router(tenants=TENANTS, admin_key="admin")
    await router.post(CHAT, {"model": "absent"}, key="key-b")
    tenants = (await router.ok("GET", "/dashboard/data"))["tenants"]
    counts = {tenant["name"]: (tenant["requests"], tenant["errors"]) for tenant in tenants}
    assert counts == {"a": (0, 0), "b": (1, 1), "default": (0, 0)}


@pytest.mark.parametrize(("key", "status"), [("secret", 200), ("key-a", 403)])
async def test_the_dashboards_questions_need_only_what_its_data_needs(key, status, start_router):
    router = await start_router(tenants=TENANTS, admin_key="secret")
    await router.add("a")
    question = {"model": "m", "token_ids": [1]}
    assert (await router.post("/dashboard/v1/route", question, key=key)).status == status


async def test_status_puts_failures_first(start_router, start_worker):
    worker = await start_worker(routes={CHAT: answer(status=429)})
    router = await start_router(worker)
    await router.add("resting", "big", draining=True)
    await router.chat("Hello")
    _, output = await run_command("status", "--url", router.url)
    assert output.splitlines()[1:4] == [
        "The model big has no ready worker. Its requests fail until one is ready: 1 draining.",
        "All requests fail. 1 of 1 in the last minute.",
        "Errors in the last minute: 1 of 1 requests (100%)",
    ]
    assert "1 got 429" in output
