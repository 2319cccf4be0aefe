import json

import pytest

from router.prompts.batch import batch_of
from router.prompts.fields import DecodedBody
from router.scheduling.policy.context import ExtraPrompts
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
    request = bench.request(bench.fresh(2000), batch=ExtraPrompts(63, 126_000))
    request.submit(bench.now)
    load = request.decision.target.load
    single = bench.reserve(bench.fresh(2000))
    request.on_reply()
    request.on_first_token(bench.now)
    assert load.tokens == 128_000
    assert load.backlog.seconds(bench.now) == pytest.approx(64 * single.seconds)
    assert {bench.ask(bench.fresh(100)) for _ in range(10)} == {single.target.worker.id}
    request.finish(bench.now)
    bench.release(single)
    assert load.tokens == 0


def test_a_question_about_a_batch_adds_load_even_if_its_first_prompt_is_cached():
    bench = Bench("a")
    bench.store("a", first := bench.fresh(2000))
    bench.ask(first, batch=ExtraPrompts(63, 126_000))
    assert bench.target("a").load.backlog.seconds(bench.now) > 1
