"""A few rounds of `make fuzz`, so that it keeps up with the indexer."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It preloads GCC's sanitizer.")
def test_the_kernel_passes_a_few_rounds_under_the_sanitizers():
    command = [sys.executable, "-m", "tests.fuzz", "--rounds", "50"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert "50 rounds passed" in printed
