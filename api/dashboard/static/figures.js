// The row of headline figures.

import { byId, html, refresh } from "./dom.js";
import { UNKNOWN, compact, count, percent, plural, ratio, sum } from "./format.js";
import { requestsLink } from "./parts.js";
import { recentRates } from "./rates.js";

const figure = (label, value, note) =>
  html("div", html("dt", label), html("dd.figure", value), html("dd.muted", note));

function actualNote({ actual, engine, requests }) {
  if (actual !== null) return "last minute, by replies";
  if (engine !== null) return "last minute, by engine counters";
  return requests ? "unknown: none was reported" : "no recent traffic";
}

function errorFigure({ requests, errors, failures }) {
  const share = `${count(errors)} of ${count(requests)}`;
  const note = [errors ? requestsLink(share, { errors: true }) : share, ", last minute"];
  const shown = figure("Errors", percent(ratio(errors, requests)), note);
  if (errors && failures.length) shown.dataset.tone = failures[0].tone;
  return shown;
}

const rate = (perSecond) => (perSecond > 0 && perSecond < 0.05 ? "<0.1" : compact(perSecond));

function routedFigure({ workers, held_requests: held }, { perSecond, retriesPerSecond }) {
  const active = sum(workers.map((worker) => worker.active_requests));
  return figure("Routed a second", perSecond === null ? UNKNOWN : rate(perSecond), [
    `${count(active)} in flight, `,
    held ? requestsLink(`${count(held)} held`, { find: "held" }) : "0 held",
    retriesPerSecond > 0 && [
      ", ",
      requestsLink(`${rate(retriesPerSecond)} retried a second`, { find: "retried" }),
    ],
  ]);
}

function saturationNote(pressure) {
  const highest = Math.max(0, ...pressure.map((model) => model.saturation));
  return highest < 0.01 ? "" : `, ${Math.round(100 * highest)}% saturated`;
}

export function showFigures(data) {
  const recent = recentRates(data);
  const ready = data.workers.filter((worker) => worker.state === "ready").length;
  refresh(
    byId("figures"),
    figure("Actual hit rate", percent(recent.actual ?? recent.engine), actualNote(recent)),
    figure("Predicted hit rate", percent(recent.predicted), "last minute, all requests"),
    routedFigure(data, recent),
    errorFigure(data.outcomes),
    figure(
      "Workers ready",
      `${count(ready)} of ${count(data.workers.length)}`,
      plural(data.models.length, "model") + saturationNote(data.pressure),
    ),
    figure(
      "Blocks indexed",
      compact(data.blocks),
      `${percent(ratio(data.blocks, data.max_blocks))} of the limit`,
    ),
  );
}
