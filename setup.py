"""Builds the Cython kernel, and reads the version. All else is in pyproject.toml."""

import re
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

kernel = Extension(
    "indexer.kernel._kernel",
    ["indexer/kernel/_kernel.pyx"],
    include_dirs=["indexer/kernel"],
    depends=["indexer/kernel/machine.h", "indexer/kernel/json_digits.h"],
    extra_compile_args=["-O3", "-g0"],
)
chart = Path("charts/kvrouter/Chart.yaml").read_text(encoding="utf-8")
(version,) = re.findall(r'^version: &version "(.+)"', chart, re.MULTILINE)
setup(version=version, ext_modules=cythonize([kernel], build_dir="build/cython"))
