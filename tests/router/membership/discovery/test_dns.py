import socket

from router.membership.discovery import discoveries
from router.membership.discovery.dns import DnsDiscovery
from router.options import RouterOptions
from tests.support.cluster import following, until

A, B = "127.0.0.2", "127.0.0.3"
NO_NAME = socket.gaierror(socket.EAI_NONAME, "Name or service not known")
AWAY = socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")


async def published(*answers, linger_seconds=600, **options):
    """What a run of answers publishes, as {id: draining}, and the error that it leaves."""
    asked = []

    async def lookup(host):
        asked.append(host)
        answer = answers[min(len(asked), len(answers)) - 1]
        if isinstance(answer, OSError):
            raise answer
        return answer

    options = RouterOptions(discover_dns="engines:80", **options)
    discovery = DnsDiscovery(options, lookup, poll_seconds=0.001, linger_seconds=linger_seconds)
    async with following(discovery) as lists:
        await until(lambda: len(asked) > len(answers))
    drains = [{id: one.spec.draining for id, one in found.items()} for found in lists]
    return drains, discovery.error


async def test_the_systems_resolver_finds_a_worker():
    options = RouterOptions(discover_dns="localhost:8000", discover_events_port=5557)
    async with following(*discoveries(options)) as lists:
        await until(lambda: lists)
    spec = lists[0]["127.0.0.1:8000"].spec
    assert (spec.url, spec.events) == ("http://127.0.0.1:8000", "tcp://127.0.0.1:5557")


async def test_the_order_of_an_answer_changes_nothing():
    assert await published([A, B], [B, A]) == ([{f"{A}:80": False, f"{B}:80": False}], None)


async def test_an_address_that_drops_out_drains_and_may_return():
    lists, _ = await published([A, B], [A], [A, B])
    assert [found[f"{B}:80"] for found in lists] == [False, True, False]


async def test_an_address_that_stays_out_leaves():
    lists, _ = await published([A, B], [A], linger_seconds=0)
    assert lists[-1] == {f"{A}:80": False}


async def test_a_dual_stack_worker_counts_once():
    assert await published(["::1", A]) == ([{f"{A}:80": False}], None)
    assert await published(["::1"]) == ([{"[::1]:80": False}], None)


async def test_the_fleet_is_kept_while_the_resolver_is_away():
    lists, error = await published([A], AWAY, linger_seconds=0)
    assert lists == [{f"{A}:80": False}]
    assert "Temporary failure" in error
    assert (await published(AWAY))[0] == []


async def test_a_name_that_vanishes_briefly_drains_nobody():
    assert await published([A], NO_NAME, [A]) == ([{f"{A}:80": False}], None)


async def test_a_name_that_stays_away_empties_the_fleet():
    lists, error = await published([A], NO_NAME, linger_seconds=0)
    assert lists[-1] == {}
    assert "engines has no address" in error
