"""Bar and line charts as SVG. Each stands alone, in a page or a file, in light and in dark."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from html import escape

Point = tuple[float, float]

_WIDTH, _MARGIN, _TITLE_HEIGHT, _ROW = 520, 14, 42, 24
_CHARACTER = 7.0  # about the width of one, at the labels' size
_PLOT_HEIGHT = 200
_OUTLIER = 4.0  # times the median
# Told apart by dashes too, for readers who do not see the colours.
_COLOURS = ("#2f7de1", "#e07b00", "#1a9e77", "#c860a8", "#8a8f98", "#d9483b")
_DASHES = ("none", "7 3", "2 3", "10 3 2 3", "4 4", "12 4")
# A chart paints its own background, since an image cannot know the theme of the page around it.
_STYLE = (
    ".chart{font:12px system-ui,sans-serif;--paper:#fff;--ink:#1f2328;--rule:#d8dce1;--bar:#9aa3ae}"
    "@media(prefers-color-scheme:dark){"
    ".chart{--paper:#161b22;--ink:#e6edf3;--rule:#363d47;--bar:#6b7583}}"
    ".chart text{fill:var(--ink,#1f2328)}"
    ".chart .paper{fill:var(--paper,#fff);stroke:var(--rule,#d8dce1)}"
    ".chart .rule{stroke:var(--rule,#d8dce1)}"
    ".chart .bar{fill:var(--bar,#9aa3ae)}"
    ".chart .gap{stroke:var(--paper,#fff);stroke-width:3}"
)


def bar_chart(
    title: str,
    values: Mapping[str, float],
    format: Callable[[float], str] = "{:,.4g}".format,
    *,
    highlight: str | None = None,
    clip_outliers: bool = False,
) -> str:
    """Bars from zero, in the order given. A clipped bar is drawn broken, with its true figure."""
    left = _MARGIN + 8 + _CHARACTER * max(map(len, values), default=0)
    figures = _CHARACTER * max((len(format(value)) for value in values.values()), default=0)
    room = max(40.0, _WIDTH - _MARGIN - left - figures - 6)
    longest = max(values.values(), default=0.0)
    if clip_outliers and values and (limit := _OUTLIER * statistics.median(values.values())):
        usual = max(value for value in values.values() if value <= limit)
        longest = min(longest, 1.2 * usual)
    parts = []
    for row, (name, value) in enumerate(values.items()):
        top = _TITLE_HEIGHT + row * _ROW
        length = room * min(1.0, max(0.0, value) / longest) if longest > 0 else 0.0
        is_ours = name == highlight
        paint = f'fill="{_COLOURS[0]}"' if is_ours else 'class="bar"'
        parts += [
            _text(left - 8, top + 13, name, "end", bold=is_ours),
            f'<rect x="{left:.1f}" y="{top}" width="{length:.1f}" height="17" rx="2" {paint}/>',
            _text(left + length + 6, top + 13, format(value), bold=is_ours),
        ]
        if value > longest:
            at = left + length - 22
            parts.append(f'<path class="gap" d="M{at:.1f} {top + 19}l6 -21m1 21l6 -21"/>')
    return _frame(title, _TITLE_HEIGHT + len(values) * _ROW + 8, parts)


def line_chart(
    title: str, series: Mapping[str, Sequence[Point]], x_label: str, *, log_y: bool = False
) -> str:
    """The first series is drawn boldest. On a log scale, values must be above zero."""
    points = [point for line in series.values() for point in line] or [(0.0, 1.0)]
    xs, ys = [x for x, _ in points], [y for _, y in points]
    x_ticks = _ticks(min(xs), max(xs), whole=all(x == int(x) for x in xs))
    y_ticks = _log_ticks(min(ys), max(ys)) if log_y else _ticks(min(0.0, *ys), max(ys))
    left = _MARGIN + 8 + _CHARACTER * max(len(_number(tick)) for tick in y_ticks)
    right, bottom = _WIDTH - 2 * _MARGIN, _TITLE_HEIGHT + _PLOT_HEIGHT
    x_at = _scale(x_ticks, left, right, float)
    y_at = _scale(y_ticks, bottom, _TITLE_HEIGHT, math.log if log_y else float)
    parts = [_text(x_at(tick), bottom + 17, _number(tick), "middle") for tick in x_ticks]
    parts.append(_text((left + right) / 2, bottom + 35, x_label, "middle"))
    for tick in y_ticks:
        parts.append(f'<path class="rule" d="M{left:.1f} {y_at(tick):.1f}H{right}"/>')
        parts.append(_text(left - 8, y_at(tick) + 4, _number(tick), "end"))
    for number, line in reversed(list(enumerate(series.values()))):
        path = " ".join(f"{x_at(x):.1f},{y_at(y):.1f}" for x, y in line)
        if len(line) == 1:
            path = f'{path} {path}" stroke-linecap="round'  # a lone point shows as a dot
        parts.append(f'<polyline points="{path}" {_stroke(number)}/>')
    legend, end = _legend(list(series), bottom + 58)
    return _frame(title, end + _MARGIN, parts + legend)


def _legend(names: Sequence[str], y: float) -> tuple[list[str], float]:
    parts, x = [], float(_MARGIN)
    for number, name in enumerate(names):
        width = 52 + _CHARACTER * len(name)
        if x + width > _WIDTH and x > _MARGIN:
            x, y = _MARGIN, y + 20
        parts += [f'<path d="M{x:.1f} {y - 4}h24" {_stroke(number)}/>', _text(x + 30, y, name)]
        x += width
    return parts, y


def _stroke(number: int) -> str:
    colour, dashes = _COLOURS[number % len(_COLOURS)], _DASHES[number % len(_DASHES)]
    width = 1.8 if number else 2.8
    return f'fill="none" stroke="{colour}" stroke-width="{width}" stroke-dasharray="{dashes}"'


def _ticks(low: float, high: float, *, whole: bool = False) -> list[float]:
    """Round numbers that enclose the range."""
    high = high if high > low else low + 1
    rough = max((high - low) / 7, 1.0 if whole else 0.0)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * times for times in (1, 2, 5, 10) if power * times >= rough)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    first = math.floor(math.log10(low))
    last = max(first + 1, math.ceil(math.log10(high)))
    steps = (1, 2, 5) if last - first <= 2 else (1, 3) if last - first <= 5 else (1,)
    ticks = [times * 10.0**power for power in range(first - 1, last + 2) for times in steps]
    start = max(at for at, tick in enumerate(ticks) if tick <= low)
    end = min(at for at, tick in enumerate(ticks) if tick >= high and at > start)
    return ticks[start : end + 1]


def _scale(
    ticks: Sequence[float], start: float, end: float, warp: Callable[[float], float]
) -> Callable[[float], float]:
    low, high = warp(ticks[0]), warp(ticks[-1])
    return lambda value: start + (end - start) * (warp(value) - low) / (high - low)


def _number(value: float) -> str:
    return f"{value:,.10g}"


def _text(x: float, y: float, text: str, anchor: str = "start", *, bold: bool = False) -> str:
    weight = ' font-weight="700"' if bold else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{weight}>{escape(text)}</text>'


def _frame(title: str, height: float, parts: Sequence[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="chart" width="{_WIDTH}" '
        f'height="{height:.0f}" viewBox="0 0 {_WIDTH} {height:.0f}" role="img">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>"
        f'<rect class="paper" x=".5" y=".5" width="{_WIDTH - 1}" height="{height - 1:.0f}" rx="6"/>'
        f"{_text(_MARGIN, 25, title, bold=True)}{''.join(parts)}</svg>\n"
    )
