// The list of workers: which are shown, and in what order.

import { byId, hold, isInUse, patch, refresh } from "./dom.js";
import { changeDraining, isBusy, mayBeDraining, settleChanges } from "./drain.js";
import { count } from "./format.js";
import { empty, headings } from "./parts.js";
import { findRequests } from "./requests.js";
import { hitRatesOf, workerRow } from "./worker-row.js";

const PAGE_SIZE = 12;
const NEEDS_NO_TOOLS = 6;

/** Lowest first. Unknown figures go last. */
const ORDERS = {
  attention: (worker) => (worker.problems.length ? 0 : worker.state === "ready" ? 2 : 1),
  load: (worker) => -worker.active_requests - worker.backlog_seconds,
  fill: (worker) => -(worker.cache_fill ?? -1),
  hits: (worker) => hitRatesOf(worker).actual ?? hitRatesOf(worker).predicted ?? 2,
};
const byName = new Intl.Collator("en", { numeric: true }).compare;

const list = byId("workers");
const filter = byId("worker-filter");
const order = byId("worker-order");
let workers = [];
let shownIds = [];
let page = 0;

export function showWorkers(data) {
  workers = data.workers;
  settleChanges(workers);
  byId("worker-tools").hidden = workers.length <= NEEDS_NO_TOOLS && !filter.value;
  const wanted = currentPage();
  const shown = isInUse(list) ? keepPlaces(wanted) : wanted;
  const isOrderHeld = shown.some((worker, place) => worker !== wanted[place]);
  list.toggleAttribute("data-order-held", isOrderHeld);
  refresh(list, rows(shown));
}

/**
 * The shown rows stay where they are, with new figures. Newcomers take any room that is left, and
 * those with problems are added even to a full page.
 */
function keepPlaces(wanted) {
  const known = new Map(workers.map((worker) => [worker.id, worker]));
  const kept = shownIds.map((id) => known.get(id)).filter(Boolean);
  const troubled = wanted.filter((worker) => worker.problems.length);
  const first = [...new Set([...kept, ...troubled])].slice(0, 2 * PAGE_SIZE);
  return [...new Set([...first, ...wanted])].slice(0, Math.max(PAGE_SIZE, first.length));
}

function matches(worker) {
  const { id, url, model, state, role, engine, aliases, adapters, problems } = worker;
  const badge = problems.length ? "problems" : null;
  const codes = problems.map(({ code }) => code);
  const text = [id, url, model, state, role, engine, badge, ...aliases, ...adapters, ...codes]
    .join(" ")
    .toLowerCase();
  const sought = filter.value.toLowerCase().split(/\s+/);
  return sought.every((word) => text.includes(word));
}

function currentPage() {
  const rank = ORDERS[order.value];
  const found = workers.filter(matches).sort((a, b) => rank(a) - rank(b) || byName(a.id, b.id));
  const lastPage = Math.max(0, Math.ceil(found.length / PAGE_SIZE) - 1);
  page = Math.max(0, Math.min(page, lastPage));
  const start = page * PAGE_SIZE;
  const shown = found.slice(start, start + PAGE_SIZE);
  byId("worker-pages").hidden = !lastPage;
  // Not `disabled`, which would drop the keyboard's focus on the last page.
  byId("worker-previous").setAttribute("aria-disabled", page === 0);
  byId("worker-next").setAttribute("aria-disabled", page === lastPage);
  patch(
    byId("worker-range"),
    `${count(start + 1)}–${count(start + shown.length)} of ${count(found.length)}`,
  );
  return shown;
}

function rows(shown) {
  shownIds = shown.map((worker) => worker.id);
  if (!shown.length)
    return empty(
      workers.length ? "No worker matches the filter." : "Workers appear here as they join.",
    );
  const busiest = Math.max(8, ...workers.map((worker) => worker.active_requests));
  return [
    headings("Worker", "State", "In flight", "Backlog", "Cache fill", "Predicted", "Actual", ""),
    shown.map((worker) => workerRow(worker, busiest)),
  ];
}

function turnTo(wanted) {
  page = wanted;
  hold(list, false);
  list.removeAttribute("data-order-held");
  patch(list, rows(currentPage()));
}

function isLastReady(worker) {
  const serves = (other) =>
    other.model === worker.model && other.state === "ready" && other.role !== "prefill";
  const remains = (other) => other !== worker && serves(other) && !mayBeDraining(other);
  return serves(worker) && !workers.some(remains);
}

function redrawInPlace(changed) {
  if (changed) {
    workers = workers.map((worker) => (worker.id === changed.id ? changed : worker));
    list.dispatchEvent(new Event("fleet-changed", { bubbles: true }));
  }
  patch(list, rows(keepPlaces(currentPage())));
}

list.addEventListener("click", ({ target, detail: clicks }) => {
  const { action } = target.dataset;
  const worker = workers.find(({ id }) => id === target.closest("details")?.dataset.key);
  if (!action || !worker) return;
  if (action === "requests") return findRequests({ exactly: worker.id });
  if (clicks > 1 || isBusy(worker.id)) return;
  target.focus({ preventScroll: true }); // Safari gives a button no focus, which holds its row.
  // The button's own action counts, since the worker may have changed since it was drawn.
  const wanted = action === "drain";
  const warning = `${worker.id} is the last ready worker of ${worker.model}. Drain it?`;
  if (wanted && isLastReady(worker) && !confirm(warning)) return;
  changeDraining(worker.id, wanted, redrawInPlace);
});
filter.addEventListener("input", () => turnTo(0));
order.addEventListener("change", () => turnTo(0));
byId("worker-previous").addEventListener("click", () => turnTo(page - 1));
byId("worker-next").addEventListener("click", () => turnTo(page + 1));
