"""An operator's drain beside what the API server says of a Pod."""

import pytest

from tests.cluster.engine import Engine
from tests.cluster.test_traffic import TAKING_TURNS, answerers, expect
from tests.support.cluster import wait_for

pytestmark = pytest.mark.slow


def set_draining(router, draining):
    router.open("/v1/workers/a", {"draining": draining}, method="PUT").close()


def test_a_drain_outlasts_a_pods_being_unready(namespace, node, add_engine):
    add_engine("a")
    add_engine("b")
    router = node.start_router(TAKING_TURNS)
    namespace.set_status("a", ready=False)
    expect(router, a="draining", b="ready")
    set_draining(router, False)
    assert router.workers()["a"] == "draining"

    set_draining(router, True)
    namespace.set_status("a", ready=True)
    add_engine("c")  # The watch is in order, so this shows that the line above has arrived.
    expect(router, a="draining", b="ready", c="ready")
    assert answerers(router) == {"b", "c"}
    set_draining(router, False)
    assert answerers(router) == {"a", "b", "c"}


def test_a_crashed_pod_is_a_problem_until_it_is_drained(namespace, node):
    def codes():
        return [problem["code"] for problem in router.workers("problems")["a"]]

    with Engine("a") as engine:
        namespace.add_pod("a", engine.annotations)
        router = node.start_router(TAKING_TURNS)
        namespace.set_status("a", ready=False)
        expect(router, a="draining")
    wait_for(lambda: "unreachable" in codes(), lambda: str(codes()))
    set_draining(router, True)
    assert codes() == []
