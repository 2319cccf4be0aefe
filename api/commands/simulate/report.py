"""A comparison as one HTML page that loads nothing else."""

import statistics
from collections.abc import Sequence
from html import escape

from api.commands.charts import bar_chart, line_chart
from api.commands.simulate.columns import (
    HIT_RATE,
    REJECTED,
    TPOT,
    TTFT_MAX,
    TTFT_MEAN,
    TTFT_P99,
    TURNS,
    Column,
    columns_of,
    notes_of,
    summary_of,
)
from router.simulation.comparison import Comparison

_OURS = "balanced"
_CURVES = 6
_PERCENTILES = [*range(1, 100), 99.5]
_STYLE = """
:root { color-scheme: light dark; --rule: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1080px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin-bottom: .25rem; overflow-wrap: anywhere }
p { margin: .25rem 0 }
.scroll { overflow-x: auto; margin: 1.25rem 0 .75rem }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .35rem .6rem; border-bottom: 1px solid var(--rule); text-align: right;
  white-space: nowrap }
th:first-child { text-align: left }
tbody th { font-weight: 400 }
.ours { background: #2f7de122 }
.best { font-weight: 700 }
.note { opacity: .75; font-size: .9rem }
.charts { display: grid; gap: 1.25rem; margin: 1.5rem 0;
  grid-template-columns: repeat(auto-fit, minmax(min(100%, 420px), 1fr)) }
svg { width: 100%; height: auto }
"""


def render_report(runs: Sequence[Comparison], warnings: Sequence[str]) -> str:
    comparison = runs[-1]
    title = escape(f"Routing policies on {comparison.setup.trace.name}")
    prompt = statistics.fmean(arrival.length for arrival in comparison.arrivals)
    output = statistics.fmean(arrival.output for arrival in comparison.arrivals)
    notes = "".join(f'<p class="note">{escape(note)}</p>' for note in notes_of(comparison))
    cautions = "".join(f"<p><strong>Warning:</strong> {escape(text)}</p>" for text in warnings)
    tables = "".join(
        f'<p>{escape(summary_of(run))}</p><div class="scroll">{_table(run)}</div>' for run in runs
    )
    charts = _charts_by_users(runs) if len(runs) > 1 else _charts(comparison)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{_STYLE}</style></head>
<body><h1>{title}</h1>
{cautions}
<p>A request has on average {prompt:,.0f} prompt tokens and {output:,.0f} output tokens.</p>
{tables}
<p class="note">The best figure of each column is bold.</p>{notes}
<div class="charts">{"".join(charts)}</div>
<p class="note">The line charts show at most {_CURVES} policies: {_OURS}, then those with the lowest
mean time to first token.</p>
<p class="note">Written by <code>kvrouter simulate</code>. The engines are a model with estimated
constants, and other routers' rules are reimplemented: compare the policies with each other, and
do not read the seconds as a forecast.</p>
</body></html>
"""


def _table(comparison: Comparison) -> str:
    results, rows = comparison.results, []
    best = {
        column: (max if column.is_more_better else min)(map(column.of, results.values()))
        for column in columns_of(comparison)
        if column is not REJECTED
    }
    for name, result in results.items():
        cells = "".join(
            ('<td class="best">' if column.of(result) == best.get(column) else "<td>")
            + f"{column.format(column.of(result))}</td>"
            for column in columns_of(comparison)
        )
        start = '<tr class="ours">' if name == _OURS else "<tr>"
        rows.append(f'{start}<th scope="row">{escape(name)}</th>{cells}</tr>')
    head = "".join(f"<th>{column.title}</th>" for column in columns_of(comparison))
    body = "".join(rows)
    return f"<table><thead><tr><th>Policy</th>{head}</tr></thead><tbody>{body}</tbody></table>"


def _fastest(comparison: Comparison) -> list[str]:
    results = comparison.results
    return sorted(results, key=lambda name: (name != _OURS, results[name].ttft_mean_s))[:_CURVES]


def _charts_by_users(runs: Sequence[Comparison]) -> list[str]:
    runs = sorted(runs, key=lambda run: run.users or 0)

    def lines(title: str, column: Column, scale: float = 1, *, log_y: bool = False) -> str:
        series = {
            name: [(run.users or 0, scale * column.of(run.results[name])) for run in runs]
            for name in _fastest(runs[-1])
        }
        return line_chart(title, series, "Users", log_y=log_y)

    return [
        lines("Turns a second (higher is better)", TURNS),
        lines("Prompt tokens found in cache, % (higher is better)", HIT_RATE, 100),
        lines("Mean time to first token, in seconds", TTFT_MEAN, log_y=True),
        lines("Longest time to first token, in seconds", TTFT_MAX, log_y=True),
    ]


def _charts(comparison: Comparison) -> list[str]:
    results = comparison.results

    def bars(title: str, column: Column, extra: dict[str, float] | None = None) -> str:
        values = {name: column.of(result) for name, result in results.items()} | (extra or {})
        ranked = sorted(values.items(), key=lambda bar: bar[1], reverse=column.is_more_better)
        return bar_chart(title, dict(ranked), column.format, highlight=_OURS, clip_outliers=True)

    fastest = _fastest(comparison)
    waits = {
        name: [(percent, results[name].ttft_at(percent / 100)) for percent in _PERCENTILES]
        for name in fastest
    }
    shares = {
        name: list(enumerate(sorted(results[name].served, reverse=True), 1)) for name in fastest
    }
    turns = [bars("Turns a second (higher is better)", TURNS)] if comparison.users else []
    return [
        *turns,
        bars("Mean time to first token (lower is better)", TTFT_MEAN),
        bars("99th percentile of time to first token (lower is better)", TTFT_P99),
        bars(
            "Prompt tokens found in cache (higher is better)",
            HIT_RATE,
            {"one pooled cache": comparison.pooled_hit_rate},
        ),
        bars("Mean time per output token (lower is better)", TPOT),
        line_chart("Time to first token, in seconds", waits, "Percentile of requests", log_y=True),
        line_chart("Requests served by each worker", shares, "Workers, busiest first"),
    ]
