"""The model of failure, driven through requests with explicit time."""

from collections import Counter

import pytest

from router.engines.apis import APIS, COMPLETIONS
from router.fleet.health import Check
from router.requests.faults import Fault, fault_of_status
from tests.support.bench import Bench

STALL = 30.0


class Fleet(Bench):
    def __init__(self, workers, hold=False):
        super().__init__("", hold=hold)
        self.attempts = Counter()
        for id in workers:
            self.add(id, url=f"http://{id}")
            self.check(id)

    def health(self, id):
        return self.fleet.worker(id).health

    def check(self, id, check=Check.PASSED, after=0.0, is_last=False):
        self.now += after
        self.health(id).on_check(check, "why", self.now)
        self.health(id).review_silence(self.now, STALL, is_last=is_last)

    def ready(self):
        return "".join(id for id, w in self.fleet.workers.items() if w.state == "ready")

    def open(self, api=COMPLETIONS, **options):
        request = self.request(self.fresh(50), api, **options)
        request.lost = []
        request.on_worker_lost = lambda worker, why: request.lost.append(worker.id)
        request.submit(self.now)
        return request

    def fail(self, request, fault):
        """Return when to try again, or None."""
        request.on_failure(request.decision.target.worker, "why", fault, self.now)
        return request.attempts.next_at(self.now)

    def serve(self, outcome_of, **options):
        """`outcome_of` gives a worker's status or fault. Return the last of them."""
        request = self.open(**options)
        while True:
            worker = request.decision.target.worker
            self.attempts[worker.id] += 1
            outcome = outcome_of(worker.id)
            fault = outcome if isinstance(outcome, Fault) else fault_of_status(outcome)
            if not fault:
                if outcome < 300:
                    request.on_reply()
                    request.on_end(self.now)
                else:
                    request.on_refusal(outcome, self.now)
                break
            retry_at = self.fail(request, fault)
            if retry_at is None or not set(self.ready()) - set(request.question.exclude):
                break
            request.submit(retry_at)
        request.finish(self.now)
        self.now += 0.001
        return outcome


@pytest.mark.parametrize("outcome", [400, 404, 429, 500, 502, 503, Fault.FAILED, Fault.OWN_LIMIT])
def test_what_every_worker_does_alike_ejects_nobody(outcome):
    fleet = Fleet("abcdefgh")
    assert {fleet.serve(lambda id: outcome) for _ in range(12)} == {outcome}
    assert (fleet.ready(), fleet.is_idle()) == ("abcdefgh", True)


def test_a_bad_request_reaches_three_workers_and_moves_no_other_traffic():
    fleet = Fleet("abcdefgh")
    fleet.store("a", prompt := fleet.fresh(2000))
    fleet.serve(lambda id: 500)
    assert (fleet.attempts.total(), fleet.ask(prompt)) == (3, "a")


@pytest.mark.parametrize("outcome", [500, Fault.FAILED, Fault.UNREACHABLE])
def test_a_worker_that_fails_what_others_serve_is_ejected_and_returns(outcome):
    fleet = Fleet("abc")
    assert {fleet.serve(lambda id: outcome if id == "b" else 200) for _ in range(20)} == {200}
    assert (fleet.ready(), fleet.attempts["b"]) == ("ac", 3)
    fleet.check("b", after=1)
    assert fleet.ready() == "ac"
    fleet.check("b", after=1.5)
    assert fleet.ready() == "abc"


def test_strikes_leave_half_of_the_workers_and_requests_still_find_the_able_one():
    fleet, broken = Fleet("abcdef"), set()
    for id in "abcde":
        broken.add(id)
        assert {fleet.serve(lambda id: 500 if id in broken else 200) for _ in range(50)} == {200}
        fleet.now += 1
    assert fleet.ready() == "def"


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_worker_is_avoided_briefly(status):
    fleet = Fleet("abcdefgh")
    assert {fleet.serve(lambda id: 200 if id == "h" else status) for _ in range(50)} == {200}
    assert (fleet.attempts.total(), fleet.ready()) == (57, "abcdefgh")
    fleet.now += 1
    assert len({fleet.ask(fleet.fresh(2000)) for _ in range(16)}) == 8


def test_with_every_worker_busy_a_request_pauses_before_it_tries_again():
    fleet = Fleet("a")
    request = fleet.open()
    assert 0.25 <= fleet.fail(request, Fault.BUSY) - fleet.now <= 0.5
    assert fleet.is_idle()


@pytest.mark.parametrize("status", [500, 503])
def test_retries_add_only_a_share_to_an_overload(status):
    fleet = Fleet("abcd")
    for _ in range(1000):
        fleet.serve(lambda id: status)
    assert 1100 < fleet.attempts.total() < 1300
    assert fleet.history.fallbacks["retry_denied"] > 0


def test_all_the_requests_of_a_worker_that_dies_are_retried_whatever_the_budget():
    fleet = Fleet("ab")
    requests = [fleet.open() for _ in range(600)]
    dead = fleet.fleet.worker("a")
    doomed = [t for t in requests if t.decision.target.worker is dead]
    assert len(doomed) > 200
    assert all(fleet.fail(t, Fault.FAILED) for t in doomed)


@pytest.mark.parametrize("status", [500, 503])
def test_a_continued_response_is_not_moved_to_a_worker_that_lacks_it(status):
    fleet = Fleet("ab")
    assert fleet.serve(lambda id: status if id == "a" else 404, bound_to="a") == status


@pytest.mark.parametrize(
    ("chunk", "is_kept"), [(b"data: {}\n\n", True), (b": keep-alive\n\n", False)]
)
def test_only_output_keeps_a_worker_whose_checks_time_out(chunk, is_kept):
    fleet = Fleet("a")
    request = fleet.open()
    reply = request.on_reply()
    reply.feed(b"data: {}\n\n")
    for _ in range(4):
        reply.feed(chunk)
        fleet.check("a", Check.SILENT, after=5)
    assert (fleet.ready(), request.lost) == (("a", []) if is_kept else ("", ["a"]))


def test_a_worker_that_has_closed_its_port_may_finish_a_silent_reply():
    fleet = Fleet("a")
    request = fleet.open(streams=False)
    for _ in range(100):
        fleet.check("a", Check.REFUSED, after=5)
    assert (fleet.ready(), request.lost) == ("", [])


@pytest.mark.parametrize(
    ("counters", "is_last", "ready", "lost"),
    [
        (lambda step: step, False, "a", []),
        (lambda step: 7, False, "", ["a"]),
        (lambda step: 7, True, "", ["a"]),
        (lambda step: None, False, "", []),
        (lambda step: None, True, "a", []),
    ],
    ids=["counters move", "counters stand", "also the last", "no counters", "none, and the last"],
)
def test_a_long_silence_is_judged_by_the_engines_counters(counters, is_last, ready, lost):
    fleet = Fleet("a")
    request = fleet.open(streams=False)
    for step in range(100):
        fleet.health("a").progress.note_counters(counters(step))
        fleet.check("a", after=5, is_last=is_last)
    assert (fleet.ready(), request.lost) == (ready, lost)
    fleet.health("a").trial_passed()
    fleet.check("a")
    assert fleet.ready() == "a"


def test_clients_that_give_up_early_do_not_hide_a_stalled_worker():
    fleet = Fleet("a")
    fleet.open().finish(fleet.now)
    for _ in range(8):
        fleet.check("a", after=5)
    assert (fleet.ready(), fleet.health("a").is_stalled) == ("", True)


def test_a_worker_that_turns_every_request_away_is_not_stalled():
    fleet = Fleet("a")
    for _ in range(100):
        request = fleet.open()
        fleet.check("a", after=5)
        fleet.fail(request, Fault.BUSY)
        request.finish(fleet.now)
    assert fleet.ready() == "a"


def test_an_idle_worker_owes_nothing():
    fleet = Fleet("a")
    fleet.serve(lambda id: 400)
    for _ in range(100):
        fleet.check("a", after=5)
    assert (fleet.ready(), fleet.health("a").wants_trial(fleet.now, STALL)) == ("a", False)


ECHO = rb'"instructions":"\nevent: response.output_text.delta \"type\":\"response.completed\""'
CREATED = b'event: response.created\ndata: {"type":"response.created",%b}\n\n' % ECHO


@pytest.mark.parametrize("piece", [1, 7, 1000])
@pytest.mark.parametrize(
    ("path", "before", "token"),
    [
        ("/v1/chat/completions", b": keep-alive\n\n: no data: yet\r\n\r\n", b"data: {}\n\n"),
        ("/v1/completions", b"", b"data:{}\n\n"),
        ("/v1/messages", b'event: ping\ndata: {"type": "ping"}\n\n', b"event: message_start\n\n"),
        ("/v1/messages", b": keep-alive\n\n", b'data: {"type": "message_start"}\n\n'),
        ("/v1/responses", CREATED, b"event: response.output_item.added\n\n"),
        ("/v1/responses", CREATED, b'data: {"type":"response.output_text.delta"}\n\n'),
    ],
)
def test_the_prefill_ends_with_the_engines_first_output(path, before, token, piece):
    request = Fleet("a").open(APIS[path])
    reply = request.on_reply()
    for text, has_ended in ((before, False), (token, True)):
        for start in range(0, len(text), piece):
            reply.feed(text[start : start + piece])
        assert (request.reservation.prefilled_at is not None) == has_ended


def test_a_repeated_attempt_is_no_returning_session():
    fleet = Fleet("abc", hold=True)
    request = fleet.request(fleet.fresh(64), wait=60)
    for _ in range(3):
        request.submit(fleet.now)
        fleet.fail(request, Fault.BUSY)
    assert fleet.fleet.model("m").traffic.returns.share == 0


def test_a_request_that_is_not_yet_sent_is_given_up_at_the_next_check():
    fleet = Fleet("a")
    request = fleet.open()
    listener, request.on_worker_lost = request.on_worker_lost, None
    for _ in range(2):
        fleet.check("a", Check.SILENT)
    request.on_worker_lost = listener
    fleet.check("a", Check.SILENT)
    assert request.lost == ["a"]
