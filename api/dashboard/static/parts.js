// Small pieces that several panels share.

import { html } from "./dom.js";

/** A worker's or model's name: cut short where it does not fit, and whole in its tooltip. */
export const name = (text) => html("span.name", { title: text }, html("bdi", text));

const ENDING_TONES = { served: "good", failed: "bad", refused: "warn", abandoned: "neutral" };

export const badge = (tone, text) => html("span.badge", { "data-tone": tone }, text);

export const statusBadge = (status, ending) => badge(ENDING_TONES[ending], String(status));

export const problem = (title, text) => html("p.problem", html("strong", `${title}. `), prose(text));

/** Pairs of a label and a value. Those without a value are left out. */
export const facts = (pairs) =>
  html(
    "dl.facts",
    pairs
      .filter(([, value]) => value)
      .map(([label, value]) =>
        html("div", { "data-key": label }, html("dt", label), html("dd", value)),
      ),
  );

/** A link to the recent requests, searched for `find`. `requests.js` answers its clicks. */
export const requestsLink = (text, { find = "", errors = false }) =>
  html("button.link", { type: "button", "data-find": find, "data-errors": errors }, text);

export const empty = (text) => html("p.empty", text);

export const meter = (share) => html("span.meter", { "--share": share ?? 0, "aria-hidden": true });

/** A row's cell. Its label shows on a phone, and is always there for a screen reader. */
export const cell = (label, ...content) =>
  html("span.cell", html("span.label", `${label} `), html("span.value", content));

export const headings = (...labels) =>
  html(
    "div.row.headings",
    { "aria-hidden": true },
    labels.map((label) => html("span", label)),
  );

/** Sets the router's `quoted commands` and --flags in code type. */
export function prose(message) {
  return message
    .split(/(`[^`]+`|(?<=^|\s)--[a-z][a-z-]*)/)
    .map((piece, n) => (n % 2 ? html("code", piece.replaceAll("`", "")) : piece));
}
