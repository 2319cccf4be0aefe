// The largest shared prefixes: a bar as long as each, with a layer for what each worker holds.

import { byId, html, refresh } from "./dom.js";
import { count, percent, plural } from "./format.js";
import { empty, name } from "./parts.js";

const SHOWN = 7;
const NAMED_HOLDERS = 4;
const LAYERS = 8;

export function showPrefixes(data) {
  const shared = data.shared_prefixes.slice(0, SHOWN).map((prefix) => ({
    ...prefix,
    note: plural(prefix.sampled_requests, "sampled use"),
    holders: Object.entries(prefix.holders).sort((a, b) => b[1] - a[1]),
  }));
  const named = data.named_prefixes.slice(0, SHOWN).map((prefix) => ({
    ...prefix,
    tokens: prefix.prompt_tokens,
    note: `named, ${count(prefix.workers.length)} of ${count(prefix.copies)} copies`,
    holders: prefix.workers.map((worker) => [worker, prefix.prompt_tokens]),
  }));
  const all = [...shared, ...named];
  const longest = Math.max(1, ...all.map((prefix) => prefix.tokens ?? 0));
  const unshown = data.named_prefixes.length - named.length;
  refresh(
    byId("prefixes"),
    all.length
      ? html(
          "ul",
          all.map((prefix) => prefixItem(prefix, longest, data.models.length > 1)),
        )
      : empty("A prefix appears here once a request finds it cached."),
    unshown > 0 && html("p.muted", `And ${count(unshown)} more named, at /v1/prefixes.`),
  );
}

function prefixItem({ id, model, tokens, note, holders }, longest, showsModel) {
  // Evenly spaced, so that a few layers show how far the bulk of many holders reach.
  const layers = holders.filter((_, n) => n % Math.ceil(holders.length / LAYERS) === 0);
  const others = holders.length - NAMED_HOLDERS;
  const holder = ([worker, held]) =>
    html(
      "span.chip",
      { "data-whole": held >= tokens ? "" : null },
      name(worker),
      held < tokens && html("span.muted", percent(held / tokens)),
    );
  return html(
    "li",
    html(
      "div.line",
      html("strong", tokens === null ? "Length unknown" : plural(tokens, "token")),
      html("span.muted.key", name(id)),
      showsModel && html("span.muted.key", name(model)),
      html("span.muted.end", note),
    ),
    tokens > 0 &&
      html(
        "div.layers",
        { "--share": tokens / longest, "aria-hidden": true },
        layers.map(([, held]) => html("span", { "--share": held / tokens })),
      ),
    html(
      "div.chips",
      holders.slice(0, NAMED_HOLDERS).map(holder),
      others > 0 && html("span.muted", `and ${count(others)} more`),
      !holders.length && html("span.muted", "No worker holds it now"),
    ),
  );
}
