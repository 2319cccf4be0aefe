import json

import pytest

from router.policy.context import ExtraPrompts
from router.prompts.apis import COMPLETIONS
from router.prompts.batch import batch_of
from router.prompts.body import ParsedRequest
from router.prompts.fields import DecodedBody
from router.responses.homes import ResponseHomes
from router.scheduling.tracker import RequestTracker, TrackerDependencies
from tests.support.bench import Bench
from tests.support.engines import words

TEXT = words(2000)
TOKENS = list(range(10_000, 12_000))


@pytest.mark.parametrize(
    ("api", "fields", "batch"),
    [
        ("completions", {"prompt": [TEXT] * 64}, ExtraPrompts(63, 126_000)),
        ("completions", {"prompt": [TOKENS] * 64}, ExtraPrompts(63, 126_000)),
        ("completions", {"prompt": ["", "x" * 4000, None]}, ExtraPrompts(2, 1000)),
        ("embeddings", {"input": [TEXT] * 3}, ExtraPrompts(2, 4000)),
        ("completions", {"prompt": TOKENS}, ExtraPrompts()),
        ("completions", {"prompt": [TEXT]}, ExtraPrompts()),
        ("responses", {"input": [{}, {}]}, ExtraPrompts()),
    ],
)
def test_the_prompts_after_the_first_are_measured(api, fields, batch):
    assert batch_of(api, DecodedBody(fields, 0), first_tokens=2000) == batch


def test_a_batch_with_too_many_values_to_read_is_measured_by_its_size():
    size = len(json.dumps([TOKENS] * 256, separators=(",", ":")))
    body = DecodedBody({}, size, is_skimmed=True)
    assert batch_of("completions", body, 2000).tokens == pytest.approx(255 * 2000, rel=0.01)


def test_a_batch_counts_whole_even_after_its_first_token():
    bench = Bench("ab")
    parts = TrackerDependencies(bench.scheduler, bench.fleet, bench.history, ResponseHomes())
    question = bench.question(bench.fresh(2000), batch=ExtraPrompts(63, 126_000))
    tracker = RequestTracker(parts, ParsedRequest(COMPLETIONS, question, streams=True), bench.now)
    load = tracker.submit(None, bench.now).decision.target.load
    single = bench.reserve(bench.fresh(2000))
    tracker.on_status(200)
    tracker.on_first_token(bench.now)
    assert load.tokens == 128_000
    assert load.backlog(bench.now) == pytest.approx(64 * single.seconds)
    assert {bench.ask(bench.fresh(100)) for _ in range(10)} == {single.target.worker.id}
    tracker.finish(bench.now)
    bench.scheduler.release(single, bench.now)
    assert load.tokens == 0


def test_a_question_about_a_batch_adds_load_even_if_its_first_prompt_is_cached():
    bench = Bench("a")
    bench.store("a", first := bench.fresh(2000))
    bench.ask(first, batch=ExtraPrompts(63, 126_000))
    assert bench.target("a").load.backlog(bench.now) > 1
