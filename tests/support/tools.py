"""Finds the outside programs that some tests need."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CAPTURES = ROOT / "tests" / "captures"


def missing(reason):
    """Under CI nothing may be skipped."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def need(program):
    path = os.pathsep.join([os.environ["PATH"], str(ROOT / ".tools" / "bin")])
    return shutil.which(program, path=path) or missing(
        f"{program} is not on PATH; docs/contributing.md says how to install it"
    )
