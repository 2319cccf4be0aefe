// Shows the verdict, and each problem with its fix.

import { byId, html, patch, refresh } from "./dom.js";
import { count, words } from "./format.js";
import { name, prose } from "./parts.js";

const NAMED_OWNERS = 3;

export function showVerdict({ tone, title, detail }, problems = []) {
  // A new verdict never stands above the old one's words, even if they are selected.
  const update = byId("verdict-title").textContent === title ? refresh : patch;
  byId("verdict").dataset.tone = tone;
  document.title = `${title} · kvrouter`;
  patch(byId("verdict-title"), title);
  for (const id of ["verdict-detail", "problems"]) byId(id).removeAttribute("data-held");
  update(byId("verdict-detail"), prose(detail));
  update(byId("problems"), problems.map(problemItem));
}

function problemItem({ key, code, message, owners, differs }) {
  const others = owners.length - NAMED_OWNERS;
  return html(
    "li",
    { "data-key": key },
    html(
      "div.chips",
      html("strong", words(code)),
      owners.slice(0, NAMED_OWNERS).map((owner) => html("span.chip", name(owner))),
      others > 0 && html("span.muted", `and ${count(others)} more`),
    ),
    html("p", differs && owners.length > 1 && html("span.muted", "The first: "), prose(message)),
  );
}
