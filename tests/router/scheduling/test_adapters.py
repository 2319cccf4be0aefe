"""Adapters' slots are priced, so each adapter keeps to few workers until it is hot."""

import heapq
import random
from collections import Counter
from statistics import mean

import pytest

from indexer import Prompt
from indexer.kernel import pack_tokens
from router.engines.apis import COMPLETIONS
from router.engines.gauges import read_gauges
from router.engines.profile import Facts
from router.engines.sglang.profile import SGLANG
from router.engines.vllm.profile import VLLM
from router.fleet.readings import note_reading
from router.requests.parsed import ParsedRequest
from router.requests.request import Request
from router.scheduling.decision import Question
from tests.support.bench import Bench
from tests.support.engines import answer
from tests.support.router import eventually

NAMES = [f"lora{n}" for n in range(16)]
SECONDS = 0.5


def fleet(slots=1, workers="abcd", engine=VLLM, **options):
    bench = Bench(workers, **options)
    for worker in bench.fleet.workers.values():
        worker.facts = Facts(engine, ["m"], NAMES, adapter_slots=slots)
    return bench


def question(bench, adapter, tokens=None, on=None):
    return Question("m", Prompt(pack_tokens(tokens or bench.fresh(80)), adapter), bound_to=on)


def send(bench, adapter, on=None, tokens=None, wait=None):
    parsed = ParsedRequest(COMPLETIONS, question(bench, adapter, tokens, on), True)
    request = Request(bench.parts, parsed, bench.now, max_wait_seconds=wait)
    request.submit(bench.now)
    bench.owners[request.reservation] = request
    return request.reservation


def choice(bench, adapter, tokens=None):
    return bench.chooser.decide(question(bench, adapter, tokens), bench.now).target.worker.id


def play(bench, clients, slots, seed=0, seconds=40, pause=0.0):
    """Closed-loop clients, on engines that skip a request whose adapter finds no slot.

    Returns each request's adapter, worker and latency over its own time, after the first quarter.
    """
    rng, served, began = random.Random(seed), [], bench.now
    waiting = {id: [] for id in bench.fleet.workers}
    running = {id: Counter() for id in bench.fleet.workers}
    events = [(began + rng.random(), n, None) for n in range(len(clients))]
    heapq.heapify(events)
    while events:
        at, client, ended = heapq.heappop(events)
        bench.wait(at - bench.now)
        reservation = ended or send(bench, clients[client])
        id = reservation.target.worker.id
        if ended:
            running[id][clients[client]] -= 1
            bench.release(ended, output_tokens=50)
            if ended.sent_at > began + seconds / 4:
                stretch = (at - ended.sent_at) / (at - ended.prefilled_at)
                served.append((clients[client], id, stretch))
            if at < began + seconds:
                heapq.heappush(events, (at + 1e-3 + pause * rng.random(), client, None))
        else:
            waiting[id].append((client, reservation))
        for number, reservation in list(waiting[id]):
            if running[id][clients[number]] or len(+running[id]) < slots:
                waiting[id].remove((number, reservation))
                running[id][clients[number]] += 1
                bench.first_token(reservation)
                heapq.heappush(events, (at + SECONDS * rng.uniform(0.7, 1.3), number, reservation))
    return served


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("adapters", "slots", "each", "pause"),
    [(4, 1, 3, 0), (4, 1, 1, 1), (4, 1, 6, 0.3), (8, 2, 3, 0), (3, 1, 4, 0)],
)
def test_adapters_that_fit_the_fleets_slots_seldom_wait(adapters, slots, each, pause, seed):
    served = play(fleet(slots), NAMES[:adapters] * each, slots, seed, 20, pause)
    assert mean(stretch for _, _, stretch in served) < 1.1


def test_more_adapters_than_slots_take_turns_and_none_starves():
    served = play(fleet(), NAMES[:8] * 3, 1, seconds=20)
    assert len(served) > 1.5 * len(play(fleet(policy="round-robin"), NAMES[:8] * 3, 1, seconds=20))
    assert max(stretch for _, _, stretch in served) < 6
    counts = Counter(adapter for adapter, _, _ in served)
    assert len(counts) == 8
    assert min(counts.values()) > 0.5 * max(counts.values())


@pytest.mark.parametrize("clients", [4, 16])
def test_a_hot_adapter_leaves_no_worker_idle(clients):
    bench = fleet()
    play(bench, NAMES[:4], 1, seconds=4)
    counts = Counter(worker for _, worker, _ in play(bench, ["lora0"] * clients, 1, seconds=12))
    assert len(counts) == 4
    assert min(counts.values()) > 0.5 * max(counts.values())


def test_a_hot_adapter_gives_a_worker_up_to_a_newcomer():
    served = play(fleet(), ["lora0"] * 12 + ["lora1"], 1, seconds=20, pause=0.1)
    assert mean(stretch for adapter, _, stretch in served if adapter == "lora1") < 1.1
    assert len({worker for adapter, worker, _ in served if adapter == "lora0"}) == 3


def test_a_crowded_adapter_does_not_leave_a_worker_to_an_idle_one():
    bench = fleet(workers="ab")
    bench.release(send(bench, "lora1", on="b"))
    homes = []
    for _ in range(10):
        bench.first_token(reservation := send(bench, "lora0"))
        homes.append(reservation.target.worker.id)
    assert homes[:4] == ["a"] * 4
    assert homes[-1] == "b"


def test_a_quiet_adapter_stays_where_it_is_loaded():
    served = play(fleet(4), NAMES[:2] * 2, 4, seconds=10, pause=0.5)
    assert len({(adapter, worker) for adapter, worker, _ in served}) == 2


def test_a_long_cached_prefix_is_worth_a_wait_for_a_slot():
    bench = fleet(workers="ab")
    tokens = bench.fresh(60_000)
    bench.release(send(bench, "lora0", "a", tokens))
    send(bench, "lora1", on="a")
    assert (choice(bench, "lora0", tokens), choice(bench, "lora0")) == ("a", "b")


def test_a_wait_for_a_slot_is_not_taken_for_a_slow_prefill():
    bench = fleet(workers="a")
    send(bench, "lora0")
    blocked = send(bench, "lora1")
    bench.wait(5)
    bench.first_token(blocked)
    assert bench.fleet.model("m").traffic.pace.prefill == pytest.approx(1)


def test_no_request_is_held_for_a_slot():
    bench = fleet(workers="a")
    bench.first_token(send(bench, "lora0"))
    send(bench, "lora1", wait=60)
    assert bench.target("a").load.requests == 2


@pytest.mark.parametrize(("engine", "avoids"), [(SGLANG, True), (VLLM, False)])
def test_the_base_model_needs_a_slot_only_on_sglang(engine, avoids):
    bench = fleet(2, "ab", engine)
    for adapter, on in [("lora0", "a"), ("lora1", "a"), *[("lora2", "b")] * 5]:
        bench.first_token(send(bench, adapter, on))
    assert choice(bench, None) == ("b" if avoids else "a")


def vllm_page(running, *series):
    lines = [f"vllm:num_requests_running {running}", "vllm:num_requests_waiting 0"]
    for names, at in series:
        labels = f'max_lora="2",running_lora_adapters="{names}",waiting_lora_adapters="{names}"'
        lines.append(f"vllm:lora_requests_info{{{labels}}} {at}")
    return "\n".join(lines)


def test_other_callers_adapters_are_read_from_vllms_newest_series():
    bench = fleet(None, "ab")
    pages = {
        "a": vllm_page(2, ("lora5", 1.7e9), ("lora0,lora1", 1.7e9 + 9), ("", 1.7e9 + 3)),
        "b": vllm_page(6, ("lora0,lora1", 1.7e9), ("lora2", 1.7e9 + 9)),
    }
    for id, page in pages.items():
        worker = bench.fleet.worker(id)
        before, worker.gauges = worker.gauges, read_gauges(page)
        bench.fleet.model("m")
        note_reading(bench.fleet, worker, before, bench.now)
    assert [choice(bench, name) for name in ("lora0", "lora2", "lora5")] == ["a", "b", "b"]


def test_plain_questions_keep_adapters_apart():
    bench, homes = fleet(), set()
    for adapter in NAMES[:4] * 5:
        decision = bench.chooser.decide(asked := question(bench, adapter), bench.now)
        bench.scheduler.note_question(asked.tenant, decision, bench.now)
        homes.add((adapter, decision.target))
        bench.wait(0.2)
    assert len(homes) == len({target for _, target in homes}) == 4


def test_a_large_fleet_finds_the_adapters_worker():
    bench = fleet(workers=[f"w{n}" for n in range(60)])
    bench.first_token(send(bench, "lora0", on="w41"))
    assert choice(bench, "lora0") == "w41"


@pytest.mark.parametrize(
    ("owner", "routes", "slots"),
    [
        ("vllm", {}, 1),
        ("sglang", {"/server_info": answer({"model_path": "demo"})}, 8),
        ("sglang", {"/server_info": answer({"model_path": "demo", "max_device_loras": 3})}, 3),
        ("sglang", {"/server_info": answer({"model_path": "demo", "max_loras_per_batch": 2})}, 2),
    ],
)
async def test_a_workers_view_shows_its_slots(start_router, start_worker, owner, routes, slots):
    cards = [{"id": "demo", "owned_by": owner}, {"id": "sql", "parent": "demo"}]
    worker = await start_worker(routes={"/v1/models": answer({"data": cards})} | routes)
    router = await start_router(worker)
    assert (await router.worker(worker.id))["adapter_slots"] == slots


async def test_a_replica_sees_the_adapters_that_another_has_sent(
    start_router, start_worker, redis_server
):
    cards = [{"id": "demo", "owned_by": "vllm"}]
    cards += [{"id": name, "parent": "demo"} for name in ("law", "sql")]
    routes = {"/v1/models": answer({"data": cards}), "/metrics": answer(status=404)}
    workers = [await start_worker(routes=routes) for _ in "ab"]
    first, second = [await start_router(*workers, redis_url=redis_server.url) for _ in "12"]
    home = (await first.route([1], "law", reserve=True))["worker"]
    await eventually(second.active)
    chosen = [(await second.route([1], name, explain=True))["worker"] for name in ("law", "sql")]
    assert chosen[0] == home != chosen[1]
