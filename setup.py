"""Builds the Cython kernel. Everything else about the package is in pyproject.toml."""

from Cython.Build import cythonize
from setuptools import Extension, setup

kernel = Extension(
    "indexer.kernel._kernel",
    ["indexer/kernel/_kernel.pyx"],
    include_dirs=["indexer/kernel"],
    depends=["indexer/kernel/machine.h", "indexer/kernel/json_digits.h"],
    extra_compile_args=["-O3", "-g0"],
)
setup(ext_modules=cythonize([kernel], build_dir="build/cython"))
