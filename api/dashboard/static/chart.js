// Hit rate over time. A line breaks where its figure is unknown.

import { byId, html, patch, refresh, svg } from "./dom.js";
import { percent, timeOfDay } from "./format.js";
import { empty } from "./parts.js";
import { ratesOf } from "./rates.js";

const SERIES = { actual: "Actual", predicted: "Predicted", engine: "Engine counters" };
const SMOOTHED_STEPS = 5;
const SHORTEST_SPAN_SECONDS = 60;
const BACK_TO_FRONT = ["engine", "actual", "predicted"]; // dashes on top, so agreement shows both
const TICKS_SECONDS = [15, 30, 60, 120, 300];
const MINUTES_FROM_SECONDS = 150;
const TICK_PIXELS = 80;
const MARGIN = { left: 38, right: 8, top: 8, bottom: 22 };

const chart = byId("chart");
let points = [];
let cursorAt = null;

export function showChart({ history }) {
  points = history.map(({ at }, n) => ({
    at,
    ...ratesOf(history.slice(Math.max(0, n + 1 - SMOOTHED_STEPS), n + 1)),
  }));
  draw();
}

function scales() {
  const end = points.at(-1).at;
  const seconds = Math.max(SHORTEST_SPAN_SECONDS, end - points[0].at);
  const width = chart.clientWidth - MARGIN.left - MARGIN.right;
  const height = chart.clientHeight - MARGIN.top - MARGIN.bottom;
  return {
    end,
    seconds,
    width,
    x: (at) => MARGIN.left + width * (1 - (end - at) / seconds),
    y: (share) => MARGIN.top + height * (1 - share),
  };
}

function draw() {
  const known = Object.keys(SERIES).filter((series) =>
    points.some((point) => point[series] !== null),
  );
  const cursor = points.find((point) => point.at === cursorAt);
  refresh(
    byId("legend"),
    cursor && html("span", timeOfDay(cursor.at)),
    known.map((series) =>
      html(`span.${series}`, SERIES[series], cursor && html("b", ` ${percent(cursor[series])}`)),
    ),
  );
  chart.classList.toggle("blank", !known.length);
  if (!known.length) return patch(chart, empty("The hit rate appears with the first requests."));
  const scale = scales();
  const picture = svg(
    "svg",
    { "aria-hidden": true },
    svg("g", axes(scale)),
    BACK_TO_FRONT.map((series) => svg(`g.${series}`, lines(series, scale))),
    cursor &&
      svg("line.cursor", {
        x1: scale.x(cursor.at),
        x2: scale.x(cursor.at),
        y1: scale.y(0),
        y2: scale.y(1),
      }),
  );
  patch(chart, picture);
}

function axes({ x, y, end, seconds, width }) {
  const marks = [0, 0.25, 0.5, 0.75, 1].map((share) => [
    svg("line.grid", { x1: MARGIN.left, x2: x(end), y1: y(share), y2: y(share) }),
    svg("text", { x: MARGIN.left - 7, y: y(share) + 4, "text-anchor": "end" }, percent(share)),
  ]);
  const inMinutes = seconds >= MINUTES_FROM_SECONDS;
  const ticks = TICKS_SECONDS.filter((tick) => !inMinutes || tick >= 60);
  const step = ticks.find((tick) => (width * tick) / seconds >= TICK_PIXELS) ?? ticks.at(-1);
  for (let ago = 0; ago <= seconds; ago += step) {
    const label = inMinutes ? `−${ago / 60} min` : `−${ago} s`;
    marks.push(
      svg(
        "text",
        { x: x(end - ago), y: y(0) + 18, "text-anchor": ago ? "middle" : "end" },
        ago ? label : "now",
      ),
    );
  }
  return marks;
}

function lines(series, { x, y }) {
  const runs = [[]];
  for (const point of points) {
    if (point[series] === null) runs.push([]);
    else runs.at(-1).push([x(point.at).toFixed(1), y(point[series]).toFixed(1)]);
  }
  return runs
    .filter((run) => run.length)
    .map((run) => [
      series === "actual" &&
        svg("path.area", { d: `M${run[0][0]},${y(0)}L${run.join("L")}V${y(0)}Z` }),
      svg("path.line", { d: `M${run.join("L")}h0` }), // the empty step makes a lone point a dot
    ]);
}

function moveCursor(point) {
  cursorAt = point?.at ?? null;
  draw();
}

chart.addEventListener("pointermove", (event) => {
  if (!points.length) return;
  const { x } = scales();
  const distance = (point) =>
    Math.abs(x(point.at) - event.clientX + chart.getBoundingClientRect().left);
  moveCursor(points.reduce((best, point) => (distance(point) < distance(best) ? point : best)));
});
chart.addEventListener("keydown", (event) => {
  const last = points.length - 1;
  const found = points.findIndex((point) => point.at === cursorAt);
  const place = found < 0 ? last + 1 : found;
  const wanted = { ArrowLeft: place - 1, ArrowRight: place + 1, Home: 0, End: last }[event.key];
  if (wanted === undefined) return;
  event.preventDefault();
  moveCursor(points[Math.max(0, Math.min(last, wanted))]);
});
for (const leaving of ["pointerleave", "blur"])
  chart.addEventListener(leaving, () => moveCursor(null));
new ResizeObserver(draw).observe(chart);
