"""Fuzzes the kernel and the snapshot reader under AddressSanitizer: python -m tests.fuzz

The instrumented kernel is built in build/fuzz, beside a copy of the indexer, so the normal one is
left alone. Each round has its own seed; a failure prints the options that repeat it.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMPILER = os.environ.get("CC", "gcc")
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-omit-frame-pointer"]


def build(source, folder, portable):
    shutil.rmtree(folder, ignore_errors=True)
    unwanted = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(source, folder / "indexer", ignore=unwanted)
    kernel = folder / "indexer" / "kernel"
    subprocess.run([sys.executable, "-m", "cython", "_kernel.pyx"], cwd=kernel, check=True)
    command = [COMPILER, "-shared", "-fPIC", "-O1", "-g1", "-fwrapv", *SANITIZE]
    command += ["-DKVROUTER_NO_SIMD"] if portable else []
    command += ["-I", sysconfig.get_path("include"), "_kernel.c", "-o", "_kernel.so"]
    subprocess.run(command, cwd=kernel, check=True)


def sanitizer_runtime():
    asked = [COMPILER, "-print-file-name=libasan.so"]
    path = subprocess.run(asked, capture_output=True, text=True, check=True).stdout.strip()
    return path if os.path.isabs(path) else sys.exit(f"{COMPILER} has no libasan; install it.")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first round's seed")
    parser.add_argument("--rounds", type=int, default=4_000)
    parser.add_argument("--portable", action="store_true", help="the code for CPUs without SSE2")
    parser.add_argument("--source", type=Path, default=ROOT / "indexer", help="the package to test")
    args = parser.parse_args()
    folder = ROOT / "build" / "fuzz"
    environment = os.environ | {
        "LD_PRELOAD": sanitizer_runtime(),
        "ASAN_OPTIONS": "detect_leaks=0:abort_on_error=1",  # Python frees little at exit
        "UBSAN_OPTIONS": "abort_on_error=1",
        "PYTHONMALLOC": "malloc",  # or small inputs would sit in pools that have no red zones
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]),
    }
    build(args.source, folder, args.portable)
    command = [sys.executable, "-m", "tests.fuzz.rounds", str(args.seed), str(args.rounds)]
    if subprocess.run(command, cwd=folder, env=environment, check=False).returncode:
        progress = folder / "round"
        seed = progress.read_text().strip() if progress.exists() else args.seed
        sys.exit(f"Fuzzing failed. Repeat it with --seed {seed} --rounds 1")


main()
