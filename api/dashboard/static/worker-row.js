// One worker: a line of figures that opens to its problems and facts.

import { html } from "./dom.js";
import { count, duration, percent, plural, ratio, words } from "./format.js";
import { cell, facts, meter, name, prose } from "./parts.js";

const STATE_TONES = { ready: "good", unhealthy: "bad" };

export function hitRatesOf({ accuracy }) {
  const engine = ratio(accuracy.engine_hit_tokens, accuracy.engine_queried_tokens);
  return {
    predicted:
      ratio(accuracy.predicted_tokens, accuracy.prompt_tokens) ??
      ratio(accuracy.routed_overlap_tokens, accuracy.routed_prompt_tokens),
    actual: ratio(accuracy.actual_tokens, accuracy.checked_prompt_tokens) ?? engine,
    engine,
  };
}

export function workerRow(worker, busiest) {
  const { problems, state } = worker;
  const rates = hitRatesOf(worker);
  const kind = [worker.model, worker.role !== "both" && worker.role].filter(Boolean).join(" · ");
  const summary = html(
    "summary.row",
    html("span.identity", name(worker.id), html("span.muted", name(kind))),
    html(
      "span.chips",
      html("span.state", { "data-tone": STATE_TONES[state] ?? "neutral" }, words(state)),
      problems.length > 0 &&
        html("span.badge", { "data-tone": "warn" }, plural(problems.length, "problem")),
    ),
    cell("In flight", count(worker.active_requests), meter(worker.active_requests / busiest)),
    cell("Backlog", duration(worker.backlog_seconds)),
    cell(
      "Cache fill",
      percent(worker.cache_fill),
      worker.cache_fill !== null && meter(worker.cache_fill),
    ),
    cell("Predicted", percent(rates.predicted)),
    cell("Actual", percent(rates.actual)),
    html(
      "button.small",
      { type: "button", "data-action": "drain" },
      worker.draining ? "Put back" : "Drain",
    ),
  );
  const opened = html(
    "div.opened",
    html(
      "div",
      problems.map(({ code, message }) =>
        html("p.problem", html("strong", `${words(code)}. `), prose(message)),
      ),
    ),
    facts(factsOf(worker, rates)),
    html("button.small", { type: "button", "data-action": "requests" }, "Show its requests"),
  );
  return html("details", { "data-key": worker.id }, summary, opened);
}

function factsOf(worker, rates) {
  const { replies, checked_replies: checked, exact_replies: exact } = worker.accuracy;
  const tiers = Object.entries(worker.tiers).map(
    ([tier, blocks]) => `${count(blocks)} ${tier.toUpperCase()}`,
  );
  return [
    ["Name", worker.id],
    ["URL", worker.url ?? "None"],
    ["Engine", worker.engine],
    ["Models", [worker.model ?? "Unknown", ...worker.aliases].join(", ")],
    ["Adapters", worker.adapters.join(", ")],
    ["Event sockets", worker.events.join(", ") || "None"],
    ["Ranks", count(Object.keys(worker.ranks).length)],
    ["Blocks", tiers.join(", ")],
    ["Block size", worker.block_size ? plural(worker.block_size, "token") : "Unknown"],
    ["Replies checked", `${count(checked)} of ${count(replies)}`],
    ["Predicted exactly", checked > 0 && `${count(exact)} of ${count(checked)}`],
    ["Hit rate by its counters", rates.engine === null ? "Unknown" : percent(rates.engine)],
  ];
}
