import pytest

from router.errors import BadInput, Unavailable
from tests.support.bench import Bench


def chosen(decision):
    return decision.prefill and decision.prefill.target.worker.id, decision.target.worker.id


@pytest.fixture
def split():
    bench = Bench("")
    for id, role in {"p1": "prefill", "p2": "prefill", "d1": "decode", "d2": "decode"}.items():
        bench.add(id, role=role)
    return bench


def test_each_decision_has_its_reason():
    bench = Bench()
    held, sent = bench.fresh(200), bench.fresh(200)
    bench.store("c", held)
    bench.reserve(sent, on="b")
    assert bench.decide(bench.fresh(10)).reason == "short_prompt"
    assert bench.decide(bench.fresh(200)).reason == "no_overlap"
    assert bench.decide(held).reason == "cache_hit"
    assert bench.decide(held).overlap_tokens == 192
    assert bench.decide(sent).reason == "predicted"
    assert bench.decide(held, policy="round-robin").reason == "round_robin"
    assert bench.decide(held, policy="least-loaded").reason == "least_loaded"
    assert bench.decide(held, bound_to="a").reason == "previous_response"


def test_round_robin_goes_round_even_for_a_cached_prompt():
    bench = Bench()
    prompt = bench.fresh(100)
    bench.store("c", prompt)
    assert [bench.ask(prompt, policy="round-robin") for _ in range(8)] == list("abcdabcd")


def test_least_loaded_ignores_the_cache_and_overlap_ignores_the_load():
    bench = Bench("ab")
    prompt = bench.fresh(100)
    bench.store("a", prompt)
    for _ in range(20):
        bench.reserve(bench.fresh(10_000), on="a")
    assert bench.ask(prompt, policy="least-loaded") == "b"
    assert bench.ask(prompt, policy="overlap") == "a"


def test_overlap_gives_a_tie_to_the_least_loaded():
    bench = Bench("abc")
    prompt = bench.fresh(100)
    for id in "ab":
        bench.store(id, prompt)
    bench.reserve(bench.fresh(100), on="a")
    assert {bench.ask(prompt + bench.fresh(n), policy="overlap") for n in range(30)} == {"b"}


def test_explain_lists_every_term_for_every_candidate():
    bench = Bench()
    prompt = bench.fresh(1000)
    bench.store("a", prompt[:512])
    bench.reserve(bench.fresh(1000), on="b")
    costs = bench.costs(prompt)
    assert set(costs) == set("abcd")
    for terms in costs.values():
        assert terms.pop("total") == pytest.approx(sum(terms.values()))
    assert {term for term, seconds in costs["b"].items() if seconds} == {
        "backlog",
        "prefill",
        "interference",
        "recomputation",
    }


@pytest.mark.parametrize("size", [4, 64])
def test_explaining_changes_no_later_answer(size):
    def answers(explains):
        bench = Bench(map(str, range(size)))
        system = bench.fresh(1024)
        bench.store("1", system)
        for _ in range(100):
            prompt = system + bench.fresh(2000)
            for _ in range(explains):
                bench.costs(prompt)
            yield bench.ask(prompt)

    assert list(answers(explains=2)) == list(answers(explains=0))


def test_an_excluded_worker_is_never_chosen_and_the_refusal_says_why():
    bench = Bench("ab")
    prompt = bench.fresh(100)
    bench.store("a", prompt)
    assert bench.ask(prompt, exclude={"a"}) == "b"
    with pytest.raises(Unavailable, match="a is excluded; b is excluded"):
        bench.decide(prompt, exclude={"a", "b"})


@pytest.mark.parametrize("size", [4, 64])
def test_a_draining_holder_does_not_hide_the_next_best(size):
    bench = Bench(map(str, range(size)))
    prompt = bench.fresh(1000)
    for number in range(10):
        bench.add(f"draining {number}", draining=True)
        bench.store(f"draining {number}", prompt)
    bench.store("3", prompt[:500])
    assert bench.ask(prompt) == "3"


def test_an_unknown_policy_is_refused_with_the_known_ones():
    with pytest.raises(BadInput, match="balanced, overlap, round-robin, least-loaded"):
        Bench().decide([1], policy="fastest")


def test_prefill_goes_by_cache_and_decode_by_load(split):
    prompt = split.fresh(4000)
    split.store("p2", prompt[:3000])
    split.store("d1", prompt[:1000])
    split.reserve(split.fresh(100), on="d1")
    decision = split.decide(prompt)
    assert (chosen(decision), decision.reason) == (("p2", "d2"), "split")


def test_a_decoder_that_holds_most_of_the_prompt_serves_it_alone(split):
    prompt = split.fresh(4000)
    split.store("p1", prompt)
    split.store("d2", prompt[:3000])
    assert chosen(split.decide(prompt)) == (None, "d2")


def test_one_decoder_with_the_system_prompt_does_not_get_everything(split):
    system = split.fresh(3000)
    split.store("d1", system)
    decoders = [split.send(system + split.fresh(500)) for _ in range(100)]
    assert decoders.count("d2") >= 40


def test_a_question_cached_on_a_prefill_worker_gets_the_same_pair_again(split):
    prompt = split.fresh(1000)
    split.store("p1", prompt)
    assert len({split.ask(prompt) for _ in range(10)}) == 1


def test_a_decoder_serves_alone_when_no_prefill_worker_can(split):
    prompt = split.fresh(4000)
    assert split.decide(prompt, exclude={"p1", "p2"}).prefill is None
    assert split.decide(prompt, may_split=False).prefill is None
    with pytest.raises(Unavailable, match="p1 is only for prefill"):
        split.decide(prompt, exclude={"d1", "d2"})
