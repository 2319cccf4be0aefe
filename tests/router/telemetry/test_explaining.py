"""What an operator is told of requests: a search's results, candidates, errors and retries."""

import asyncio

import pytest

from api.routes.reporting.requests import request_view
from router.scheduling.history import DecisionHistory
from router.telemetry.requests.journal import RequestJournal
from router.telemetry.requests.recent import KEPT_EXPLANATIONS
from router.telemetry.requests.record import Attempt, RequestRecord
from tests.support.bench import Bench
from tests.support.engines import CHAT, answer, words
from tests.support.router import eventually


def add(journal, id, *workers, status=200, **fields):
    attempts = tuple(Attempt(worker, 0, None, "load", 0, 0.0, 0.0, 1.0) for worker in workers)
    record = RequestRecord(attempts=attempts, **fields)
    journal.begin(record, id, 0.0)
    if status:
        journal.end(record, status, 0.5)
    return record


@pytest.mark.parametrize(
    ("sought", "found"),
    [
        ("held", {"waits", "waited"}),
        ("held open", {"waits"}),
        ("slow", {"waits", "waited"}),
        ("retried", {"second try"}),
        ("SEARCH", {"waits", "waited"}),
        ("team  pod-1", {"waited", "failed"}),
        ("pod-1 500", {"failed"}),
        ("worker failed", {"failed"}),
        ('"pod-1"', {"waited", "second try"}),
        ("second try", {"second try"}),
        ("429", set()),
        ("pod-1 absent", set()),
    ],
)
def test_a_search_takes_words_parts_of_names_and_conditions(sought, found):
    journal = RequestJournal()
    add(journal, "waits", status=None, tenant="Search-team", held_since=0.0)
    add(journal, "waited", "pod-1", tenant="Search-team", earlier_held_seconds=3.0)
    add(journal, "failed", "pod-10", status=500, tenant="ads-team")
    add(journal, "second try", "pod-1", "10.0.0.7:4290")
    assert {record.id for record in journal.recent.find(sought, 10, 5.0)} == found


def test_a_slow_request_keeps_its_candidates_and_the_rest_say_why_not():
    journal, explanation = RequestJournal(), {"candidates": ["a"]}
    records = [
        add(journal, "slow", "a", explanation=explanation, first_token_at=3.0),
        add(journal, "quick", "a", explanation=explanation),
        add(journal, "unsampled", "a"),
        add(journal, "refused", status=404),
        add(journal, "waits", status=None, held_since=0.0),
    ]
    for _ in range(KEPT_EXPLANATIONS):
        add(journal, "later", "a", explanation=explanation)
    views = [request_view(record, 1.0) for record in records]
    told = [view["candidates"] or view["why_no_candidates"] for view in views]
    assert told == [["a"], "dropped", "unsampled", "unrouted", "held"]


def test_retries_are_counted_apart_from_requests():
    bench = Bench("a")
    history = DecisionHistory(bench.fleet)
    bench.fleet.worker("a").accuracy.routed_requests = 5
    history.fallbacks["retried"] = 2
    for _ in range(2):
        history.advance()
    assert [(point["requests"], point["retries"]) for point in history.points] == [(3, 2), (0, 0)]


@pytest.mark.parametrize(
    ("status", "error", "cause"),
    [
        (
            400,
            {"type": "BadRequestError", "param": "max_tokens", "message": "secret: context length"},
            "400 (BadRequestError, too long for the context, in `max_tokens`)",
        ),
        (400, {"type": "my secret", "param": "body.messages.0.secret"}, "400 (in `messages`)"),
        (500, {"type": "InternalServerError", "message": "secret"}, "500 (InternalServerError)"),
        (500, "secret", "500"),
    ],
)
async def test_a_workers_error_is_told_by_its_kind_and_not_its_words(
    status, error, cause, start_router, start_worker
):
    worker = await start_worker(routes={CHAT: answer({"error": error}, status)})
    router = await start_router(worker)
    assert (await router.chat("Hello")).json == {"error": error}
    data = await router.get("/dashboard/data")
    assert data.json["workers"][0]["last_error"]["cause"] == f"it answered {cause}"
    assert data.json["outcomes"]["causes"][0]["detail"].endswith(f"it answered {cause}.")
    assert b"secret" not in data.body


async def test_a_worker_that_answers_with_errors_is_not_called_unreachable(
    start_router, start_worker
):
    worker = await start_worker()
    router = await start_router(worker)
    worker.routes["/health"] = answer(status=500)
    assert "/health answered 500" in await router.until_problem(worker.id, "failing")
    assert "unreachable" not in await router.problems(worker.id)


@pytest.mark.parametrize(
    ("settings", "flag"), [({"admission": False}, "--no-admission"), ({"hold": False}, "--no-hold")]
)
async def test_sessions_that_evict_each_other_call_for_admission(
    settings, flag, start_router, start_worker
):
    router = await start_router(await start_worker(capacity_blocks=40), **settings)

    async def problems():
        data = await router.ok("GET", "/dashboard/data")
        return {problem["code"]: problem["message"] for problem in data["problems"]}

    async def take_turns(sessions):
        for session in sessions:
            await router.chat(words(400, session), max_tokens=1)
            await asyncio.sleep(0.005)
        return await problems()

    assert not await take_turns("aaaa")
    found = await eventually(lambda: take_turns("bcd"))
    assert f"Switch admission on: start the router without {flag}" in found["caches_oversubscribed"]
