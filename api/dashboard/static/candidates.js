// A decision's candidates, each with what it would have cost.

import { html } from "./dom.js";
import { count, duration, plural, sum, words } from "./format.js";
import { empty, name } from "./parts.js";

const SHOWN = 8;
const TERMS = {
  backlog: "Waiting for the prompts ahead of it",
  prefill: "Computing the tokens that are not cached",
  interference: "Slowing, and being slowed by, the requests in flight",
  slow_decode: "Decoding more slowly than the rest of the fleet",
  eviction: "Pushing useful blocks out of the cache",
  recomputation: "Computing a prefix that another worker holds",
  no_room: "The cache has no room for it",
  requests: "Requests in flight",
};

const termsOf = (costs) => Object.entries(costs).filter(([term]) => term !== "total");

/** The chosen one comes first. Only a policy that gives a total has costs that add up to a bar. */
export function candidateList(candidates) {
  if (!candidates.length) return empty("No costs were recorded for this decision.");
  const shown = candidates.slice(0, SHOWN);
  const longest = Math.max(
    ...shown.map(({ costs }) => sum(termsOf(costs).map(([, cost]) => Math.max(0, cost)))),
  );
  const hasRanks = candidates.some((candidate) => candidate.dp_rank);
  return [
    html(
      "ol.candidates",
      shown.map((candidate, n) => candidateItem(candidate, n === 0, longest, hasRanks)),
    ),
    candidates.length > SHOWN && html("p.muted", `And ${count(candidates.length - SHOWN)} more.`),
  ];
}

function candidateItem(
  { worker, dp_rank: rank, overlap_tokens: cached, costs },
  isChosen,
  longest,
  hasRanks,
) {
  const hasTotal = "total" in costs;
  const terms = termsOf(costs).filter(([, cost]) => cost || !hasTotal);
  const piece = ([term, cost]) =>
    cost > 0 && html("span", { "data-term": term, "--share": cost / longest });
  const label = ([term, cost]) =>
    html(
      "span",
      { "data-term": term, title: TERMS[term] },
      `${words(term)} ${term === "requests" ? count(cost) : duration(cost)}`,
    );
  return html(
    "li",
    html(
      "div.line",
      name(worker),
      hasRanks && html("span.muted", `rank ${rank}`),
      isChosen && html("span.badge", { "data-tone": "good" }, "Chosen"),
      hasTotal && html("strong.end", duration(costs.total)),
    ),
    hasTotal && html("div.stack", { "aria-hidden": true }, terms.map(piece)),
    html("div.terms", html("b", `${plural(cached, "token")} cached`), terms.map(label)),
  );
}
