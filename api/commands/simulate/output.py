"""A comparison as a table, as JSON, or in a file."""

import json
import os
import sys
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from api.commands.simulate.comparison import COLUMNS, BadOption, Comparison
from api.commands.simulate.report import render_report

_JSON_FIELDS = ("hit_rate", "ttft_mean_s", "ttft_p50_s", "ttft_p99_s", "tpot_mean_s", "rejected")
_TABLE_WIDTH = 80


def print_json(comparison: Comparison) -> None:
    policies = {
        name: {field: getattr(result, field) for field in _JSON_FIELDS}
        for name, result in comparison.results.items()
    }
    figures = {"pooled_hit_rate": comparison.pooled_hit_rate, "policies": policies}
    print(json.dumps(figures, indent=2))


def print_table(comparison: Comparison) -> None:
    table = Table("Policy", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in COLUMNS:
        table.add_column(column.title, justify="right")
    for name, result in comparison.results.items():
        cells = (column.format(column.of(result)) for column in COLUMNS)
        table.add_row(name, *cells, style="bold" if name == "balanced" else None)
    console = Console(markup=False, highlight=False)
    console.width = max(console.width, _TABLE_WIDTH)  # a wrapped row is better than a cut figure
    console.print(comparison.summary, soft_wrap=True)
    console.print(table)
    for note in comparison.notes:
        console.print(note, soft_wrap=True)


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


def write_report(comparison: Comparison, path: Path) -> None:
    try:
        path.write_text(render_report(comparison), encoding="utf-8", errors="replace")
    except OSError as error:
        raise BadOption(f"Cannot write the report to {path}: {error.strerror}.") from None
    print(f"Wrote {path}", file=sys.stderr)
