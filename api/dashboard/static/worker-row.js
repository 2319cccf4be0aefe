// One worker: a line of figures that opens to its problems and facts.

import { html } from "./dom.js";
import { drainButton, drainNote, handoverNote } from "./drain.js";
import { ago, count, duration, percent, plural, ratio, words } from "./format.js";
import { badge, cell, facts, meter, name, problem, prose } from "./parts.js";

const STATE_TONES = { ready: "good", paused: "warn", unhealthy: "bad" };
const STATE_MEANINGS = {
  starting: "It has not answered a probe yet.",
  warming: "It is being sent the named prefixes.",
  draining: "It takes no new requests. Those in flight finish, and its index is kept.",
  paused: "Its engine is paused, as for a weight update. It takes requests again once resumed.",
  sleeping: "Its engine is asleep. It takes requests again once woken.",
};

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
    stateChips(worker),
    cell("In flight", count(worker.active_requests), meter(worker.active_requests / busiest)),
    cell("Backlog", duration(worker.backlog_seconds)),
    cell(
      "Cache fill",
      percent(worker.cache_fill),
      worker.cache_fill !== null && meter(worker.cache_fill),
    ),
    cell("Predicted", percent(rates.predicted)),
    cell("Actual", percent(rates.actual)),
    drainButton(worker),
    drainNote(worker) ?? handoverNote(worker),
  );
  const opened = html(
    "div.opened",
    html(
      "div",
      state in STATE_MEANINGS && html("p.meaning", STATE_MEANINGS[state]),
      problems.map(({ code, message }) => problem(words(code), message)),
    ),
    facts(factsOf(worker, rates)),
    html("button.small", { type: "button", "data-action": "requests" }, "Show its requests"),
  );
  return html("details", { "data-key": worker.id }, summary, opened);
}

function stateChips({ state, problems, is_up: isUp }) {
  return html(
    "span.chips",
    html("span.state", { "data-tone": STATE_TONES[state] ?? "neutral" }, words(state)),
    problems.length > 0
      ? badge("warn", plural(problems.length, "problem"))
      : state === "draining" && isUp === false && badge("neutral", "Engine down"),
  );
}

function factsOf(worker, rates) {
  const { replies, checked_replies: checked, exact_replies: exact } = worker.accuracy;
  const { last_error: error } = worker;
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
    ["Peer group", worker.peer?.group],
    ["Ranks", count(Object.keys(worker.ranks).length)],
    ["Blocks", tiers.join(", ")],
    ["Block size", worker.block_size ? plural(worker.block_size, "token") : "Unknown"],
    ["Replies checked", `${count(checked)} of ${count(replies)}`],
    ["Predicted exactly", checked > 0 && `${count(exact)} of ${count(checked)}`],
    ["Hit rate by its counters", rates.engine === null ? "Unknown" : percent(rates.engine)],
    ["Last error", error && prose(`${ago(error.seconds_ago)}: ${error.cause}`)],
  ];
}
