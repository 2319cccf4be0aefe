import random
from collections import Counter

import pytest

from tests.support.bench import BLOCK, Bench

FLEETS = [4, 64]  # the second is large enough to be shortlisted


def fleet_of(size):
    return Bench(map(str, range(size)))


@pytest.mark.parametrize("size", FLEETS)
@pytest.mark.parametrize("tail", [1, 40, 20_000])
def test_among_idle_workers_one_more_block_wins(size, tail):
    bench, rng = fleet_of(size), random.Random(size)
    for _ in range(20):
        prefix, winner = bench.fresh(rng.randint(2, 40) * BLOCK), str(rng.randrange(size))
        for id in bench.fleet.workers:
            bench.store(id, prefix if id == winner else prefix[:-BLOCK])
        assert bench.ask(prefix + bench.fresh(tail)) == winner
        bench.wait(5)


@pytest.mark.parametrize("size", FLEETS)
def test_a_run_of_short_questions_leaves_the_best_worker_idle(size):
    bench = fleet_of(size)
    prefix = bench.fresh(10 * BLOCK)
    for id in bench.fleet.workers:
        bench.store(id, prefix if id == "2" else prefix[:-BLOCK])
    assert {bench.ask(prefix + bench.fresh(40)) for _ in range(1200)} == {"2"}


def test_short_questions_spread_once_they_outrun_one_worker():
    bench = Bench()
    prefix = bench.fresh(2496)
    bench.store("a", prefix)
    chosen = Counter(bench.ask(prefix + bench.fresh(400)) for _ in range(400))
    assert set(chosen) == set("abcd")


def test_a_removal_from_a_nearly_empty_cache_does_not_make_it_full():
    bench = Bench("ab")
    prefix = bench.fresh(5 * BLOCK)
    bench.store("a", prefix)
    bench.store("b", prefix[:-BLOCK])
    bench.evict("a", bench.store("a", bench.fresh(BLOCK)))
    for _ in range(10):
        assert bench.ask(prefix + bench.fresh(4000)) == "a"
        bench.wait(10)


@pytest.mark.parametrize("size", FLEETS)
def test_a_cached_question_gets_the_same_answer_between_other_questions(size):
    bench = fleet_of(size)
    prompt = bench.fresh(8 * BLOCK + 5)
    for id in bench.fleet.workers:
        bench.store(id, prompt)
    answers = set()
    for _ in range(200):
        answers |= {bench.ask(prompt), bench.decide(prompt, explain=True).target.worker.id}
        bench.ask(bench.fresh(30))
    assert len(answers) == 1


@pytest.mark.parametrize("size", FLEETS)
def test_different_cached_questions_do_not_all_go_to_one_holder(size):
    bench = fleet_of(size)
    prefix = bench.fresh(8 * BLOCK)
    for id in bench.fleet.workers:
        bench.store(id, prefix)
    chosen = Counter(bench.ask(prefix + bench.fresh(5)) for _ in range(400))
    assert max(chosen.values()) < 140


@pytest.mark.parametrize("how", [Bench.ask, Bench.send])
@pytest.mark.parametrize("gap", [0, 0.1])
def test_a_system_prompt_on_one_worker_does_not_draw_all_requests(how, gap):
    bench, chosen = Bench(), Counter()
    system = bench.fresh(2500)
    bench.store("a", system)
    for _ in range(400):
        chosen[how(bench, system + bench.fresh(7000))] += 1
        bench.now += gap
    assert min(chosen[id] for id in "abcd") >= 70
    # No event tells of other copies, so as far as is known `a` is a third quicker at these.
    assert max(chosen.values()) <= 140


def test_a_long_session_stays_on_a_worker_that_is_a_little_busier():
    bench = Bench()
    session = bench.fresh(20_000)
    bench.store("a", session)
    for id, requests in {"a": 4, "b": 80, "c": 2, "d": 2}.items():
        for _ in range(requests):
            bench.reserve(bench.fresh(2000), on=id)
    assert bench.send(session + bench.fresh(300)) == "a"


def test_a_session_leaves_a_worker_that_is_far_behind():
    bench = Bench("ab")
    session = bench.fresh(2000)
    bench.store("a", session)
    for _ in range(10):
        bench.reserve(bench.fresh(20_000), on="a")
    decision = bench.decide(session + bench.fresh(300))
    assert (decision.target.worker.id, decision.reason) == ("b", "load")


def test_a_new_worker_takes_new_sessions_but_not_old_ones_and_is_not_flooded():
    bench = Bench("ab")
    sessions = [(id, bench.fresh(12_000)) for id in "ab" * 6]
    for id, tokens in sessions:
        bench.store(id, tokens)
        bench.ledger.end_prefill(bench.reserve([*tokens, 0], on=id), bench.now + 0.02)
    bench.add("c")
    bench.add("d")
    bench.wait(1)
    assert [bench.send(tokens + bench.fresh(200)) for _, tokens in sessions] == list("ab" * 6)
    fresh = [bench.send(bench.fresh(3000)) for _ in range(100)]
    assert set(fresh[:4]) == {"c", "d"}
    assert max(Counter(fresh).values()) <= 35


def test_siblings_on_a_new_prefix_stay_together_before_any_event():
    bench = Bench()
    prefix = bench.fresh(8000)
    assert len({bench.send(prefix + bench.fresh(50)) for _ in range(8)}) == 1


def test_very_many_siblings_spread():
    bench = Bench()
    prefix = bench.fresh(8000)
    chosen = Counter(bench.send(prefix + bench.fresh(200)) for _ in range(400))
    assert max(chosen.values()) <= 150


@pytest.mark.parametrize("how", [Bench.ask, Bench.send])
@pytest.mark.parametrize("length", [10, 100, 5000])
@pytest.mark.parametrize("size", FLEETS)
def test_a_burst_of_unrelated_requests_is_shared_evenly(how, length, size):
    bench, chosen = fleet_of(size), Counter()
    for _ in range(5 * size):
        chosen[how(bench, bench.fresh(length))] += 1
        bench.now = 100.0
    assert list(chosen.values()) == [5] * size


def test_a_hit_in_a_slower_tier_costs_its_load_time():
    bench = Bench()
    prompt = bench.fresh(4001)
    for id, medium in {"a": "DISK", "b": "CPU", "c": "GPU"}.items():
        bench.store(id, prompt, medium)
    prefill = {id: terms["prefill"] for id, terms in bench.costs(prompt).items()}
    assert prefill["c"] < prefill["b"] < prefill["a"] < prefill["d"]


def test_a_long_prefill_avoids_a_worker_with_many_decoders():
    bench = Bench("ab")
    for _ in range(20):
        bench.first_token(bench.reserve(bench.fresh(10), on="a"))
    bench.reserve(bench.fresh(4000), on="b")
    prompt = bench.fresh(30_000)
    assert bench.costs(prompt)["a"]["backlog"] < bench.costs(prompt)["b"]["backlog"]
    assert bench.send(prompt) == "b"


def test_a_prompt_avoids_a_worker_where_it_would_not_fit():
    bench = Bench("")
    bench.add("small", capacity_tokens=10_000)
    bench.add("large", capacity_tokens=100_000)
    bench.reserve(bench.fresh(6000), on="small")
    bench.reserve(bench.fresh(20_000), on="large")
    assert bench.decide(bench.fresh(3000)).target.worker.id == "small"
    assert bench.decide(bench.fresh(5000)).target.worker.id == "large"


def fill_at_different_times(bench):
    """Both caches are full, and what `a` would evict is far younger."""
    old = [bench.store("b", bench.fresh(size)) for size in (BLOCK, 40_000)]
    bench.wait(100)
    young = [bench.store("a", bench.fresh(size)) for size in (BLOCK, 40_000)]
    bench.wait(5)
    bench.evict("a", young[0])
    bench.evict("b", old[0])


def test_new_prompts_go_where_the_oldest_blocks_would_be_evicted():
    bench = Bench("ab")
    fill_at_different_times(bench)
    for _ in range(5):
        session = bench.fresh(100)
        bench.store("a", session)
        bench.ask(session + bench.fresh(50))
    bench.wait(1)
    assert [bench.ask(bench.fresh(200)) for _ in range(5)] == ["b"] * 5


def test_eviction_is_free_where_no_request_returns_to_an_old_prefix():
    bench = Bench("ab")
    fill_at_different_times(bench)
    bench.wait(1)
    assert {bench.ask(bench.fresh(200)) for _ in range(4)} == {"a", "b"}


def test_load_from_elsewhere_is_seen_until_the_gauges_go_stale():
    bench = Bench("ab")
    prefix = bench.fresh(1024)
    bench.store("a", prefix)
    bench.target("a").load.note_gauges(60, 30, bench.now)
    assert bench.ask(prefix + bench.fresh(100)) == "b"
    bench.wait(20)
    assert bench.ask(prefix + bench.fresh(100)) == "a"


def test_gauges_do_not_count_our_own_requests_twice():
    bench = Bench("a")
    reservations = [bench.reserve(bench.fresh(1000)) for _ in range(5)]
    bench.release(reservations[0])  # after the engine wrote its page
    prompt = bench.fresh(100)
    before = bench.costs(prompt)
    bench.target("a").load.note_gauges(2, 3, bench.now)
    assert bench.costs(prompt) == before


@pytest.mark.parametrize("size", FLEETS)
def test_the_choice_costs_no_more_than_any_that_explain_lists(size):
    bench, rng = fleet_of(size), random.Random(1)
    system = bench.fresh(512)
    sessions = [system + bench.fresh(2048) for _ in range(size)]
    for id, session in zip(bench.fleet.workers, sessions, strict=True):
        bench.store(id, session)
    for _ in range(150):
        prompt = rng.choice([system, rng.choice(sessions)]) + bench.fresh(1000)
        totals = {id: terms["total"] for id, terms in bench.costs(prompt).items()}
        assert totals[bench.send(prompt)] <= min(totals.values()) + 0.05
        bench.now += 0.06
