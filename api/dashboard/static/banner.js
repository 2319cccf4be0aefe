// Shows the verdict, and each problem with its fix.

import { byId, html, patch, refresh } from "./dom.js";
import { ago, count, plural, words } from "./format.js";
import { name, prose, requestsLink, statusBadge } from "./parts.js";

const NAMED_OWNERS = 3;
const COPIED_MILLISECONDS = 2000;

const [commandText, copyButton] = byId("command").children;

export function showVerdict({ tone, title, detail, command, causes = [] }, problems = []) {
  // A new verdict never stands above the old one's words, even if they are selected.
  const update = byId("verdict-title").textContent === title ? refresh : patch;
  byId("verdict").dataset.tone = tone;
  document.title = `${title} · kvrouter`;
  patch(byId("verdict-title"), title);
  for (const id of ["verdict-detail", "causes", "problems"]) byId(id).removeAttribute("data-held");
  update(byId("verdict-detail"), prose(detail));
  update(byId("causes"), causes.map(causeItem));
  update(byId("problems"), problems.map(problemItem));
  byId("command").hidden = !command;
  patch(commandText, command);
}

function causeItem({ status, code, ending, requests, detail, seconds_ago: seconds }) {
  return html(
    "li",
    { "data-key": `${status} ${code}` },
    html(
      "div.chips",
      statusBadge(status, ending),
      html("strong", words(code)),
      html(
        "span.muted",
        requestsLink(plural(requests, "request"), { find: `${status} ${code}`, errors: true }),
        `, the last ${ago(seconds)}`,
      ),
    ),
    html("p", prose(detail)),
  );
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

copyButton.addEventListener("click", async () => {
  try {
    await navigator.clipboard.writeText(commandText.textContent);
    patch(copyButton, "Copied");
  } catch {
    // Browsers keep the clipboard from a page on plain HTTP, except on localhost.
    getSelection().selectAllChildren(commandText);
    patch(copyButton, "Selected");
  }
  setTimeout(() => patch(copyButton, "Copy"), COPIED_MILLISECONDS);
});
