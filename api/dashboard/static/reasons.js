// What each decision's reason means, and how often each was given.

import { byId, html, refresh } from "./dom.js";
import { percent, plural, sum, words } from "./format.js";
import { meter } from "./parts.js";

const REASONS = {
  peer_hit: ["good", "The worker pulled the prefix from a peer."],
  cache_hit: ["good", "The worker holds the longest cached prefix."],
  pool_hit: ["good", "The prefix is in the worker's shared pool."],
  predicted: ["good", "Its prefix went there; no event confirms it."],
  text_prefix: ["good", "Matched by its text, as it could not be tokenized."],
  previous_response: ["good", "The worker holds the previous response."],
  split: ["good", "One worker prefills, and another decodes."],
  load: ["warn", "Another worker holds more, but would cost more."],
  no_overlap: ["neutral", "No worker holds its beginning."],
  short_prompt: ["neutral", "It is shorter than a block."],
  round_robin: ["neutral", "It was this worker's turn."],
  least_loaded: ["neutral", "This worker was the least busy."],
};

const toneOf = (reason) => REASONS[reason]?.[0] ?? "neutral";
export const meaningOf = (reason) => REASONS[reason]?.[1] ?? "";
export const reasonBadge = (reason) =>
  html("span.badge", { "data-tone": toneOf(reason), title: meaningOf(reason) }, words(reason));

export function showReasons({ reasons }) {
  const total = sum(Object.values(reasons));
  const items = Object.entries(reasons)
    .sort((a, b) => b[1] - a[1])
    .map(([reason, requests]) =>
      html(
        "li",
        { "data-key": reason, "data-tone": toneOf(reason) },
        html("strong", words(reason)),
        html("span", { title: plural(requests, "request") }, percent(requests / total)),
        meter(requests / total),
        html("span.muted", meaningOf(reason)),
      ),
    );
  refresh(byId("reasons"), total ? items : html("li.empty", "No request has been routed."));
}
