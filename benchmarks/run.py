"""Runs the benchmarks, prints their figures, and draws the charts in docs/images.

Needs Linux, wrk, unshare and ip. The other routers are installed into .tools. Dynamo listens on
every interface, so the servers run in a network namespace that has only loopback.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from api.commands.charts import bar_chart
from benchmarks import backend, decisions, proxy
from router.machine import allow_many_files
from router.prompts.local import LocalTokenizer

ROOT = Path(__file__).parents[1]
PARTS = ("decisions", "proxy", "picker", "holding", "scale")
# Each list is one `pip install`. One of ai-dynamo's dependencies is neither needed nor installable.
_PEERS = {
    "decisions": [["--no-deps", "ai-dynamo==1.6.1"], ["ai-dynamo-runtime==1.6.1"]],
    "proxy": [["vllm-router==0.1.17", "sglang-router==0.3.2"]],
}
_CHARTS = {
    "decision_8192_us": ("decision", "CPU for an 8,192-token decision, µs"),
    "ingest_ns": ("ingest", "CPU for a stored or removed block, ns"),
    "bytes_per_block": ("memory", "Memory for a block, bytes"),
    "agent_turn_us": ("proxy", "CPU for a proxied 400 KB agent turn, µs"),
}


def _peer_python(part):
    folder = ROOT / ".tools" / f"peers-{part}"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for arguments in _PEERS[part]:
            install = [folder / "bin/pip", "install", "--quiet", "--no-warn-conflicts"]
            subprocess.run([*install, *arguments], check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


def _report(results):
    print(f"\n{'':26}" + "".join(f"{name:>18}" for name in results))
    for figure in results["kvrouter"]:
        values = {name: own[figure] for name, own in results.items() if figure in own}
        print(f"{figure:26}" + "".join(f"{value:18,.1f}" for value in values.values()), flush=True)
        if figure in _CHARTS and len(values) > 1:
            name, title = _CHARTS[figure]
            chart = bar_chart(title, values, "{:,.0f}".format, highlight="kvrouter")
            (ROOT / "docs" / "images" / f"bench-{name}.svg").write_text(chart + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="default: all")
    parser.add_argument("--alone", action="store_true", help="without the other routers or charts")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    parts = options.only or PARTS
    if absent := [program for program in ("wrk", "unshare", "ip") if not shutil.which(program)]:
        sys.exit(f"Install {', '.join(absent)} first (Debian: wrk, util-linux, iproute2).")
    peers = {
        part: None if options.alone else _peer_python(part) for part in parts if part in _PEERS
    }
    if not options.isolated:
        if {"proxy", "picker"} & set(parts):
            LocalTokenizer(backend.MODEL)  # into the hub's cache, while there is a network
        again = [sys.executable, "-m", "benchmarks.run", *sys.argv[1:], "--isolated"]
        os.execvpe("unshare", ["unshare", "-rn", *again], os.environ | {"HF_HUB_OFFLINE": "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    allow_many_files()
    (output := ROOT / "build" / "bench").mkdir(parents=True, exist_ok=True)
    for part, python in peers.items():
        results = {"decisions": decisions, "proxy": proxy}[part].measure(python)
        (output / f"{part}.json").write_text(json.dumps(results, indent=1))
        _report(results)
    for part in [part for part in parts if part not in _PEERS]:
        subprocess.run([sys.executable, "-m", f"benchmarks.{part}"], check=True)


if __name__ == "__main__":
    main()
