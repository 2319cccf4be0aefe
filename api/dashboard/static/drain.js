// The Drain button: sends one change at a time for each worker, and says what became of it.

import { CallFailed, setDraining } from "./client.js";
import { html } from "./dom.js";
import { duration, plural } from "./format.js";
import { prose } from "./parts.js";

// The router answers between the two halves of a double click, and the second must not undo it.
const BUSY_MILLISECONDS = 1000;
// A call that got no answer may still take effect for about this long.
const DOUBT_MILLISECONDS = 30_000;

/** By worker id: `{wanted, isBusy, failure, unansweredAt}`, until the worker is as wanted. */
const changes = new Map();

export const isBusy = (id) => Boolean(changes.get(id)?.isBusy);
export const mayBeDraining = ({ id, draining }) => draining || Boolean(changes.get(id)?.wanted);

/** `redraw` is called at each step, with the worker once the router has answered with it. */
export async function changeDraining(id, wanted, redraw) {
  const change = { wanted, isBusy: true, failure: null, unansweredAt: null };
  changes.set(id, change);
  redraw();
  try {
    const worker = await setDraining(id, wanted);
    if (worker.draining !== wanted)
      change.failure = "It stays out: discovery says that it is not ready, or is leaving.";
    redraw(worker);
  } catch (error) {
    if (!(error instanceof CallFailed)) throw error;
    if (error.code === null) change.unansweredAt = Date.now();
    change.failure = error.message;
    redraw();
  }
  await new Promise((resolve) => setTimeout(resolve, BUSY_MILLISECONDS));
  change.isBusy = false;
  if (!change.failure) changes.delete(id);
  redraw();
}

/** Takes the router's latest word on the workers, which settles the changes that were in doubt. */
export function settleChanges(workers) {
  for (const [id, change] of changes) {
    if (change.isBusy) continue;
    const worker = workers.find((other) => other.id === id);
    if (!worker || worker.draining === change.wanted) changes.delete(id);
    else if (change.unansweredAt && Date.now() - change.unansweredAt > DOUBT_MILLISECONDS)
      Object.assign(change, { unansweredAt: null, failure: "The call was lost. Try again." });
  }
}

export function drainButton({ id, draining }) {
  const change = changes.get(id);
  const action = draining ? "put-back" : "drain";
  let label = draining ? "Put back" : "Drain";
  if (change?.isBusy) label = change.wanted ? "Draining…" : "Returning…";
  // Not `disabled`, which would drop the keyboard's focus.
  const attributes = { type: "button", "data-action": action, "aria-disabled": isBusy(id) };
  return html("button.small", attributes, label);
}

export function drainNote({ id, draining }) {
  const change = changes.get(id);
  if (!change?.failure || draining === change.wanted) return null;
  const [tone, title] = change.unansweredAt ? ["warn", "Not known yet"] : ["bad", "Not changed"];
  return html(
    "span.note",
    { role: "alert", "data-tone": tone },
    html("strong", `${title}. `),
    prose(change.failure),
    change.unansweredAt && " This row will show whether the router made the change.",
  );
}

/** What would be lost if a draining worker were stopped now. */
export function handoverNote({ handover, active_requests: requests, is_up: isUp }) {
  if (!handover || isUp === false) return null;
  const note = (title, text) => html("span.note", html("strong", `${title}. `), text);
  if (handover.can_stop) return note("Safe to stop", "Nothing is left to finish or hand over.");
  if (handover.seconds_left && !handover.sessions)
    return note(
      "Handing over",
      `It may hold sessions that this router did not see. They count as ended in ${duration(handover.seconds_left)}.`,
    );
  if (!handover.sessions)
    return note("Finishing", `${requests ? plural(requests, "request") : "A pull"} in flight.`);
  return note(
    "Handing over",
    `Only it holds ${plural(handover.tokens, "token")} of ${plural(handover.sessions, "session")}. ` +
      `They move at their next turn, or count as ended within ${duration(handover.seconds_left)}.`,
  );
}
