"""A comparison as a table, as JSON, or in a file, and its progress meanwhile."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from api.commands.simulate.columns import columns_of, notes_of, summary_of
from api.commands.simulate.report import render_report
from router.simulation.comparison import BadOption, Comparison

_JSON_FIELDS = (
    "hit_rate",
    "ttft_mean_s",
    "ttft_p50_s",
    "ttft_p99_s",
    "tpot_mean_s",
    "rejected",
    "abandoned",
    "turns_a_second",
    "ttft_max_s",
    "slowdown",
)
_TABLE_WIDTH = 84


def print_json(runs: Sequence[Comparison]) -> None:
    figures = [_figures_of(comparison) for comparison in runs]
    print(json.dumps({"runs": figures} if len(runs) > 1 else figures[0], indent=2))


def _figures_of(comparison: Comparison) -> dict[str, object]:
    policies = {
        name: {field: getattr(result, field) for field in _JSON_FIELDS}
        for name, result in comparison.results.items()
    }
    users = {"users": comparison.users} if comparison.users else {}
    return {**users, "pooled_hit_rate": comparison.pooled_hit_rate, "policies": policies}


def print_tables(runs: Sequence[Comparison]) -> None:
    console = Console(markup=False, highlight=False)
    console.width = max(console.width, _TABLE_WIDTH)  # A wrapped row is better than a cut figure.
    for comparison in runs:
        console.print(summary_of(comparison), soft_wrap=True)
        console.print(_table_of(comparison))
    for note in notes_of(runs[-1]):
        console.print(note, soft_wrap=True)


def _table_of(comparison: Comparison) -> Table:
    table = Table("Policy", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns_of(comparison):
        table.add_column(column.title, justify="right")
    for name, result in comparison.results.items():
        cells = (column.format(column.of(result)) for column in columns_of(comparison))
        table.add_row(name, *cells, style="bold" if name == "balanced" else None)
    return table


def check_writable(report: Path, trace: Path) -> None:
    """Before the run, which may take minutes."""
    exists = os.path.exists(report)
    if os.path.isdir(report):
        problem = "it is a folder"
    elif not os.path.isdir(report.parent):
        problem = f"there is no folder {report.parent}"
    elif exists and os.path.exists(trace) and report.samefile(trace):
        problem = "it is the trace"
    elif not os.access(report if exists else report.parent, os.W_OK):
        problem = "permission denied"
    else:
        return
    raise BadOption(f"Cannot write the report to {report}: {problem}.")


def write_report(runs: Sequence[Comparison], warnings: Sequence[str], path: Path) -> None:
    try:
        path.write_text(render_report(runs, warnings), encoding="utf-8", errors="replace")
    except OSError as error:
        raise BadOption(f"Cannot write the report to {path}: {error.strerror}.") from None
    print(f"Wrote {path}", file=sys.stderr)


@contextmanager
def show_progress(step: str) -> Iterator[Callable[[float], None]]:
    console = Console(stderr=True, markup=False, highlight=False)
    if not console.is_terminal:
        console.print(step)
        yield lambda share: None
        return
    with Progress(console=console, transient=True) as progress:
        task = progress.add_task(step, total=1)
        yield lambda share: progress.update(task, completed=share)
