// A decision's candidates: how long each would take, and the penalties that were added to that.

import { html } from "./dom.js";
import { count, duration, plural, sum, words } from "./format.js";
import { badge, empty, name } from "./parts.js";

const SHOWN = 8;
const TIMES = ["wait", "prefill"];
const MEANINGS = {
  wait: "the prompts that are ahead of it there.",
  prefill: "computing the tokens that are not cached.",
  backlog: "the wait, counted again so that queues stay short.",
  interference: "it would slow the requests in flight, and they it.",
  slow_decode: "this worker decodes more slowly than the fleet; below zero, faster.",
  eviction: "its new blocks would push useful ones out of the cache.",
  recomputation: "another worker already holds this prefix; below zero, a copy is wanted.",
  no_room: "the cache has no room beside the requests in flight.",
  adapter: "its adapter must be loaded or wait for a slot, or would keep another waiting.",
  encoder: "encoding the images that this worker has not seen lately.",
};
const TIE_BREAKS = {
  longest_idle: "this one has gone longest without a request.",
  prompt_hash: "the prompt is wholly cached, so its hash picks one, and the same one each time.",
  shortlist: "in a large fleet the first on a shortlist of warm and idle workers is taken.",
};

/** Splits the policy's terms into real time and penalties. Its `backlog` holds some of both. */
function termsOf({ costs: { total, prefill, backlog, ...others }, expected_seconds: expected }) {
  const wait = Math.max(0, expected - prefill);
  const all = Object.entries({ wait, prefill, backlog: backlog - wait, ...others });
  return all.filter(([, seconds]) => Math.abs(seconds) > 1e-9);
}

/** The chosen one comes first. Only a policy that gives a total has costs that add up to a bar. */
export function candidateList(candidates) {
  if (!candidates.length) return empty("No costs were recorded for this decision.");
  const shown = candidates.slice(0, SHOWN);
  const isPriced = "total" in shown[0].costs;
  const terms = isPriced ? shown.map(termsOf) : [];
  const longest = Math.max(...terms.map((own) => sum(own.map(([, cost]) => Math.max(0, cost)))));
  const hasRanks = candidates.some((candidate) => candidate.dp_rank);
  const item = (candidate, n) =>
    html(
      "li",
      headline(candidate, n === 0, hasRanks),
      isPriced ? priced(candidate, terms[n], longest) : unpriced(candidate),
    );
  return [
    html("ol.candidates", shown.map(item)),
    candidates.length > SHOWN && html("p.muted", `And ${count(candidates.length - SHOWN)} more.`),
    isPriced && html("div.glossary.muted", whyChosen(candidates), glossary(terms)),
  ];
}

function headline({ worker, dp_rank: rank, costs }, isChosen, hasRanks) {
  return html(
    "div.line",
    name(worker),
    hasRanks && html("span.muted", `rank ${rank}`),
    isChosen && badge("good", "Chosen"),
    "total" in costs && html("span.muted.end", `score ${duration(costs.total)}`),
  );
}

const cachedLabel = (candidate) => `${plural(candidate.overlap_tokens, "token")} cached`;

function priced(candidate, terms, longest) {
  const label = ([term, cost]) =>
    html("span", { "data-term": term }, `${words(term)} ${duration(cost)}`);
  const piece = ([term, cost]) =>
    cost > 0 && html("span", { "data-term": term, "--share": cost / longest });
  const times = terms.filter(([term]) => TIMES.includes(term));
  const penalties = terms.filter(([term]) => !TIMES.includes(term));
  const { expected_seconds: expected, costs } = candidate;
  return [
    html("div.stack", { "aria-hidden": true }, terms.map(piece)),
    html(
      "div.terms.expected",
      html("strong", `First token in ${duration(expected)}`),
      times.map(label),
      html("b", cachedLabel(candidate)),
    ),
    penalties.length > 0 &&
      html(
        "div.terms.penalties",
        html("b", `Penalties ${duration(costs.total - expected)}`),
        penalties.map(label),
      ),
  ];
}

function unpriced(candidate) {
  const label = ([term, cost]) =>
    html("span", { "data-term": term }, `${words(term)} ${(term === "requests" ? count : duration)(cost)}`);
  return html(
    "div.terms",
    html("b", cachedLabel(candidate)),
    Object.entries(candidate.costs).map(label),
  );
}

function whyChosen([chosen, next]) {
  const rule = "The lowest score wins: the expected time, plus penalties that nobody waits for.";
  const margin = next ? next.costs.total - chosen.costs.total : 0;
  let note = null;
  if (chosen.tie_break) note = `It is a tie, and ${TIE_BREAKS[chosen.tie_break]}`;
  else if (margin < 0)
    note = "A lower score was passed over: that worker had no room, or was not on the shortlist.";
  else if (next && duration(next.costs.total) === duration(chosen.costs.total))
    note = `It is no tie: the next score is higher by ${margin < 5e-5 ? "under 0.1 ms" : duration(margin)}.`;
  return html("p", note && html("strong", `${note} `), rule);
}

function glossary(terms) {
  const used = new Set(terms.flat().map(([term]) => term));
  return Object.entries(MEANINGS)
    .filter(([term]) => used.has(term))
    .map(([term, meaning]) =>
      html("p.terms", html("span", { "data-term": term }, html("b", words(term)), `: ${meaning}`)),
    );
}
