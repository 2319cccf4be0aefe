// The latest decisions. The list stands still while it is being read.

import { candidateList } from "./candidates.js";
import { byId, hold, html, isInUse, refresh } from "./dom.js";
import { count, ratio, timeOfDay } from "./format.js";
import { cell, empty, headings, meter, name } from "./parts.js";
import { meaningOf, reasonBadge } from "./reasons.js";

const SHOWN = 12;

export function showDecisions({ decisions }) {
  const list = byId("decisions");
  if (hold(list, isInUse(list))) return;
  if (!decisions.length) refresh(list, empty("Decisions appear here as requests arrive."));
  else
    refresh(
      list,
      headings("Time", "Worker", "Tokens cached", "Reason"),
      decisions.slice(0, SHOWN).map(decisionRow),
    );
}

function decisionRow(decision) {
  const { at, reason, prefill, overlap_tokens: cached, prompt_tokens: tokens } = decision;
  return html(
    "details",
    { "data-key": at },
    html(
      "summary.row",
      html("time.muted", timeOfDay(at)),
      name(decision.worker),
      cell("Cached", `${count(cached)} / ${count(tokens)}`, meter(ratio(cached, tokens))),
      html("span", reasonBadge(reason)),
    ),
    html(
      "div.opened",
      html(
        "p.muted",
        ["Model ", html("bdi", decision.model), " on ", html("bdi", decision.worker)],
        `. ${meaningOf(reason)}`,
        prefill !== null && " These are the candidates for its prefill.",
      ),
      candidateList(decision.candidates),
    ),
  );
}
