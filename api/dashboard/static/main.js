// Polls the router, and hands the data or the failure to the page's parts.

import { showVerdict } from "./banner.js";
import { showChart } from "./chart.js";
import { CallFailed, fetchData, hasKey, setKey } from "./client.js";
import { showDecisions } from "./decisions.js";
import { byId, keepingPlace, patch, refresh } from "./dom.js";
import { showFigures } from "./figures.js";
import { timeOfDay } from "./format.js";
import { showPrefixes } from "./prefixes.js";
import { showPromptChoices } from "./prompt.js";
import { showReasons } from "./reasons.js";
import { showRequests } from "./requests.js";
import { showTenants } from "./tenants.js";
import { problemsOf, verdictOf } from "./verdict.js";
import { showWorkers } from "./workers.js";

const POLL_MILLISECONDS = 2000;
const PANELS = [
  showFigures,
  showChart,
  showReasons,
  showWorkers,
  showTenants,
  showRequests,
  showDecisions,
  showPrefixes,
  showPromptChoices,
];

let timer;
let latestPoll = 0;
let isPaused = false;
let answeredAt = null;

function showConnection(tone, label) {
  byId("connection").dataset.tone = tone;
  patch(byId("connection"), label);
}

/** `mode` is live, silent, locked or closed. */
function enter(mode) {
  if (mode === "locked" || mode === "closed") answeredAt = null;
  byId("fleet").hidden = byId("pause").hidden = byId("about").hidden = answeredAt === null;
  byId("fleet").classList.toggle("stale", mode === "silent");
  byId("key-form").hidden = mode !== "locked";
  byId("forget-key").hidden = !hasKey();
}

function showData(data) {
  answeredAt = Date.now() / 1000;
  enter("live");
  showConnection("good", "Live");
  const replicas = data.replicas > 1 ? ` · traffic of this replica, one of ${data.replicas}` : "";
  refresh(byId("about"), `${data.version} · ${data.policy} policy${replicas}`);
  showVerdict(verdictOf(data), problemsOf(data));
  for (const show of PANELS) show(data);
}

function askForKey(error) {
  const refusal = error.code === "wrong_key" ? error.message : "The router refused that key.";
  patch(byId("key-error"), hasKey() && refusal);
  setKey(null);
  enter("locked");
  showConnection("neutral", "Locked");
  showVerdict({
    tone: "neutral",
    title: "Enter the admin key",
    detail: "It is the router's `--admin-key`, and is kept only in this tab.",
  });
  byId("key").focus();
}

function showFailure(error) {
  enter(error.isClosed ? "closed" : "silent");
  if (error.isClosed) {
    showConnection("warn", "Closed");
    showVerdict({ tone: "warn", title: "The dashboard is closed", detail: error.message });
    return;
  }
  const age = answeredAt === null ? "" : ` The figures below are from ${timeOfDay(answeredAt)}.`;
  showConnection("bad", "Offline");
  showVerdict({
    tone: "bad",
    title: "The router is not answering",
    detail: `${error.message} This page keeps trying.${age}`,
  });
}

function stopPolling() {
  clearTimeout(timer);
  return ++latestPoll;
}

async function poll() {
  const mine = stopPolling();
  const outcome = await fetchData().catch((error) => error);
  if (mine !== latestPoll) return;
  if (outcome instanceof CallFailed && outcome.wantsKey) return askForKey(outcome);
  // A tab that nobody sees costs the router nothing.
  timer = setTimeout(() => document.hidden || poll(), POLL_MILLISECONDS);
  keepingPlace(() => (outcome instanceof Error ? showFailure(outcome) : showData(outcome)));
}

function setPaused(wanted) {
  isPaused = wanted;
  patch(byId("pause"), isPaused ? "Resume" : "Pause");
  if (!isPaused) return poll();
  stopPolling();
  showConnection("neutral", "Paused");
}

byId("pause").addEventListener("click", () => setPaused(!isPaused));
byId("forget-key").addEventListener("click", () => {
  setKey(null);
  location.reload();
});
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  patch(byId("key-error"));
  poll();
});
// An answer that was on its way would show the fleet as it was before the change.
document.addEventListener("fleet-changed", () => isPaused || poll());
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && !isPaused && byId("key-form").hidden) poll();
});
poll();
