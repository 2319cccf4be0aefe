import pytest

from tests.cluster.engine import Engine
from tests.cluster.node import Node
from tests.support.cluster import Cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.start()


@pytest.fixture
def namespace(cluster):
    return cluster.namespace()


@pytest.fixture
def node(namespace, tmp_path):
    with Node(namespace, tmp_path) as node:
        yield node


@pytest.fixture
def add_engine(namespace, node):
    """Starts an engine, and makes the Pod that stands for it."""

    def add(name, **status):
        engine = node.enter_context(Engine(name))
        namespace.add_pod(name, engine.annotations, **status)
        return engine

    return add
