import contextlib

import pytest

from tests.support.cluster import Cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.start()


@pytest.fixture
def namespace(cluster):
    return cluster.namespace()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack
