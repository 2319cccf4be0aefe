"""The benchmarks that use the router's own classes still run. Their figures are not judged."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run(*arguments):
    command = [sys.executable, "-m", *arguments]
    return subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)


def test_the_index_is_measured_in_every_case():
    results = json.loads(run("benchmarks.scale", "--quick", "--json"))
    assert list(results) == ["churn", "blocks", "workers", "restore"]


def test_walks_are_measured_with_admission_and_without():
    assert run("benchmarks.holding").count("workers freed") == 6
