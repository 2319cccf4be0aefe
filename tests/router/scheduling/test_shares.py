"""Tenants' weights, priorities and limits, on workers that prefill one request at a time."""

import itertools
import math
import random
from collections import Counter, defaultdict

import pytest

from router.engines.profile import Facts
from router.engines.sglang.profile import SGLANG
from router.errors import NotFound, Overloaded
from router.fleet.load.returns import Returns
from router.requests.states import State
from router.scheduling.tenant import DEFAULT_TENANT, Tenant
from tests.support.bench import Bench

HEAVY, LIGHT, QUIET = Tenant("heavy", weight=3), Tenant("light"), Tenant("quiet")
TOKENS = 6000
either_rule = pytest.mark.parametrize("admission", [False, True], ids=["holding", "admission"])


class CommonReturns(Returns):
    """Stands in for other traffic, whose prompts come back as agents' do."""

    def note(self, keys, block_size, length, now):
        self.are_common = True
        return 0


class Shared(Bench):
    def __init__(self, workers="a", admission=False, **options):
        super().__init__(workers, **options)
        if admission:
            traffic = self.fleet.model("m").traffic
            traffic.returns = CommonReturns()
            traffic.crowded_at = traffic.session_lost_at = math.inf
        self.sent, self.refused = [], {}
        self.waits, self.seconds = defaultdict(list), Counter()
        self.again = {}
        """By tenant, the size of the request that follows each one that ends."""
        self._running, self._busy_until = [], defaultdict(float)

    def arrive(self, tenant, prompt=TOKENS, name=None, **options):
        tokens = self.fresh(prompt) if isinstance(prompt, int) else prompt
        request = self.request(tokens, wait=10_000, tenant=tenant, **options)

        def on_released(refusal):
            if refusal:
                self.refused[name or tenant.name] = refusal.code
                return
            reservation = request.reservation
            work = reservation.guessed_seconds
            self.owners[reservation] = request
            self.sent.append(name or tenant.name)
            self.waits[tenant].append(request.record.earlier_held_seconds / work)
            self.seconds[tenant] += work
            start = max(self.now, self._busy_until[reservation.target])
            self._busy_until[reservation.target] = start + work
            self._running.append((start + work, reservation, tenant))

        request.on_released = on_released
        request.submit(self.now)
        if request.state is State.SENT:
            on_released(None)

    def flood(self, tenant, users=8, size=lambda: TOKENS):
        self.again[tenant] = size
        for _ in range(users):
            self.arrive(tenant, size())

    def serve(self, count):
        """Let so many prefills end."""
        for _ in range(count):
            self.wait(0)
            self._running.sort(key=lambda pair: pair[0])
            self.now, reservation, tenant = self._running.pop(0)
            self.first_token(reservation)
            self.release(reservation)
            if size := self.again.get(tenant):
                self.arrive(tenant, size())
            self.wait(0)


@either_rule
@pytest.mark.parametrize(("workers", "sizes"), [("a", (12_000, 6000)), ("abcd", (6000, 12_000))])
def test_prefill_time_splits_by_weight(admission, workers, sizes):
    fleet, chance = Shared(workers, admission), random.Random(1)
    fleet.flood(LIGHT, 24, lambda: chance.randint(sizes[1], 2 * sizes[1]))
    fleet.flood(HEAVY, 12, lambda: chance.randint(sizes[0], 2 * sizes[0]))
    fleet.serve(8)
    fleet.seconds.clear()
    fleet.serve(150)
    assert fleet.seconds[HEAVY] / fleet.seconds[LIGHT] == pytest.approx(3, rel=0.1)


@either_rule
def test_a_quiet_tenant_waits_for_a_few_prefills(admission):
    fleet = Shared(admission=admission)
    fleet.flood(HEAVY, 20)
    fleet.flood(LIGHT, 20)
    for pause in range(9, 15):
        fleet.arrive(QUIET)
        fleet.serve(pause)
    assert len(fleet.waits[QUIET]) == 6
    assert max(fleet.waits[QUIET]) <= 3 < 20 < max(fleet.waits[LIGHT])


@either_rule
def test_an_idle_tenant_banks_no_credit(admission):
    fleet = Shared(admission=admission)
    fleet.flood(LIGHT)
    fleet.arrive(QUIET)
    fleet.serve(60)
    fleet.flood(QUIET)
    fleet.sent.clear()
    fleet.serve(10)
    assert 4 <= fleet.sent.count("quiet") <= 6


def test_one_large_request_at_a_time_gets_no_more_than_its_share():
    fleet = Shared()
    fleet.flood(LIGHT)
    fleet.flood(QUIET, 1, lambda: 5 * TOKENS)
    fleet.serve(100)
    assert fleet.seconds[QUIET] / fleet.seconds[LIGHT] == pytest.approx(1, rel=0.15)


def test_a_stream_of_new_tenants_does_not_starve_an_old_one():
    fleet, names = Shared(), itertools.count()
    fleet.flood(HEAVY)
    for _ in range(3):
        fleet.arrive(Tenant(str(next(names)), is_listed=False))
    for _ in range(60):
        fleet.arrive(Tenant(str(next(names)), is_listed=False))
        fleet.serve(1)
    assert "heavy" in fleet.sent[-20:]


@either_rule
def test_a_lower_priority_is_served_first_whatever_the_weights(admission):
    fleet = Shared(admission=admission)
    fleet.flood(Tenant("batch", weight=1000, priority=1))
    for _ in range(4):
        fleet.arrive(LIGHT)
    fleet.serve(5)
    assert fleet.sent == ["batch", *["light"] * 4, "batch"]


@either_rule
@pytest.mark.parametrize(
    ("facts", "urgent"),
    [(None, -1), (Facts(SGLANG), 1), (Facts(SGLANG, low_priority_first=True), -1)],
)
def test_an_urgent_request_passes_the_held_ones(admission, facts, urgent):
    fleet = Shared(admission=admission)
    fleet.fleet.worker("a").facts = facts
    fleet.arrive(DEFAULT_TENANT)
    fleet.arrive(DEFAULT_TENANT, name="idle", priority=-urgent)
    for _ in range(15):
        fleet.arrive(DEFAULT_TENANT)
    fleet.arrive(DEFAULT_TENANT, 3 * TOKENS, name="urgent", priority=urgent)
    fleet.serve(17)
    assert (fleet.sent[1], fleet.sent[-1]) == ("urgent", "idle")


def test_a_bodys_priority_takes_nothing_from_another_tenant():
    fleet = Shared()
    for _ in range(8):
        fleet.arrive(LIGHT, priority=-100)
    fleet.arrive(QUIET, priority=100)
    fleet.serve(2)
    assert "quiet" in fleet.sent


def test_a_warm_request_passes_even_if_its_tenant_is_served_last():
    fleet, batch = Shared(admission=True), Tenant("batch", priority=1)
    prompt = fleet.fresh(TOKENS)
    fleet.store("a", prompt)
    fleet.flood(HEAVY)
    fleet.arrive(batch, name="cold")
    fleet.arrive(batch, prompt + fleet.fresh(500), name="warm")
    assert fleet.sent == ["heavy", "warm"]


def test_warm_requests_count_against_their_tenants_share():
    fleet = Shared(admission=True)
    prompt = fleet.fresh(4 * TOKENS)
    fleet.store("a", prompt)
    fleet.flood(LIGHT)
    fleet.flood(QUIET)
    for _ in range(4):
        fleet.arrive(LIGHT, prompt + fleet.fresh(TOKENS - 100), name="warm")
    fleet.sent.clear()
    fleet.serve(8)
    assert fleet.sent[:4] == ["quiet"] * 4


def test_a_limit_counts_requests_in_flight_and_held():
    fleet, limited = Shared(), Tenant("limited", max_requests=3)
    for _ in range(3):
        fleet.arrive(limited)
    usage = fleet.scheduler.accounts.by_label["limited"]
    assert (usage.in_flight, usage.held) == (1, 2)
    with pytest.raises(Overloaded, match="'limited' may have 3 requests"):
        fleet.arrive(limited)
    fleet.serve(1)
    fleet.arrive(limited)
    fleet.serve(3)
    assert (usage.in_flight, usage.held) == (0, 0)
    assert usage.prefill_seconds == pytest.approx(fleet.seconds[limited], rel=0.1)


def held_by(fleet):
    return {name: use.held for name, use in fleet.scheduler.accounts.by_label.items()}


def fill(fleet, tenant):
    with pytest.raises(Overloaded, match="requests wait"):
        for _ in range(20):
            fleet.arrive(tenant)


def test_a_full_queue_is_shared_by_weight():
    fleet = Shared(max_held=8)
    fill(fleet, LIGHT)
    fill(fleet, HEAVY)
    fill(fleet, LIGHT)
    assert held_by(fleet) == {"light": 2, "heavy": 6}
    assert fleet.refused == {"light": "queue_full"}


def test_no_weight_or_priority_shuts_a_tenant_out_of_the_queue():
    fleet, giant = Shared(max_held=8), Tenant("giant", weight=1000, priority=-1)
    for tenant in (giant, LIGHT, giant):
        fill(fleet, tenant)
    assert held_by(fleet) == {"giant": 7, "light": 1}


def test_an_urgent_request_finds_room_in_a_full_queue():
    fleet = Shared(max_held=4)
    fill(fleet, DEFAULT_TENANT)
    fleet.arrive(DEFAULT_TENANT, name="urgent", priority=-1)
    fleet.serve(1)
    assert (fleet.sent, fleet.refused) == (["default", "urgent"], {"default": "queue_full"})


@pytest.mark.parametrize(
    ("owner", "other"), list(itertools.permutations([HEAVY, LIGHT, DEFAULT_TENANT], 2))
)
def test_only_its_own_tenant_reports_on_a_reservation(owner, other):
    fleet = Bench("a")
    id = fleet.reserve(fleet.fresh(100), expires=True, tenant=owner).id
    for given in (id, id.partition(".")[0], f"{id.partition('.')[0]}.{other.tag}"):
        with pytest.raises(NotFound):
            fleet.ledger.report(given, other, fleet.now, finished=True)
    fleet.ledger.report(id, owner, fleet.now, finished=True)
    assert fleet.is_idle()
