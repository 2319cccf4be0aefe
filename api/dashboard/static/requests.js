// Recent requests, and the search for one. The list stands still while it is being read.

import { candidateList } from "./candidates.js";
import { CallFailed, fetchRequests } from "./client.js";
import { byId, hold, html, isInUse, patch, refresh } from "./dom.js";
import { UNKNOWN, count, duration, timeOfDay, words } from "./format.js";
import { badge, cell, empty, facts, headings, name, problem, prose, statusBadge } from "./parts.js";
import { meaningOf } from "./reasons.js";

const TYPING_MILLISECONDS = 200;
const WHY_NO_CANDIDATES = {
  held: "It waits in the router's queue. Its candidates appear once it is given a worker.",
  unrouted: "It has no candidates, as no worker was chosen for it by cost.",
  unsampled: "Its candidates were not recorded: under load, only a sample's and held requests' are.",
  dropped: "Its candidates are no longer kept. Slow requests keep theirs longer than the rest.",
};

const list = byId("requests");
const search = byId("request-search");
const onlyErrors = byId("request-errors");
let replicas = 1;
let latestSearch = 0;
let isSearching = false;
let timer;

export async function showRequests(data) {
  replicas = data.replicas;
  if (isSearching || hold(list, isInUse(list))) return;
  const mine = latestSearch;
  const view = search.value.trim() || onlyErrors.checked ? await ask() : rows(data.requests);
  if (mine === latestSearch && !isInUse(list)) refresh(list, view);
}

/** `find` is words to search for, and `exactly` a whole name. */
export function findRequests({ find, exactly, errors = false }) {
  search.value = exactly ? `"${exactly}"` : find;
  onlyErrors.checked = errors;
  search.focus({ preventScroll: true });
  list.closest(".card").scrollIntoView();
  searchNow();
}

async function searchNow() {
  const mine = ++latestSearch;
  isSearching = true;
  const view = await ask();
  if (mine !== latestSearch) return;
  isSearching = false;
  hold(list, false);
  patch(list, view);
}

async function ask() {
  try {
    const query = { find: search.value.trim(), errors: onlyErrors.checked };
    return rows((await fetchRequests(query)).requests);
  } catch (error) {
    if (error instanceof CallFailed) return html("p.error", prose(error.message));
    throw error;
  }
}

function rows(requests) {
  if (requests.length) {
    return [
      headings("Time", "Request", "Worker", "Tokens cached", "Held", "First token", "Took", "Status"),
      requests.map(requestRow),
    ];
  }
  if (!search.value.trim())
    return empty(onlyErrors.checked ? "No recent errors." : "Requests appear here as they end.");
  const elsewhere = replicas > 1 ? ", or have gone to another replica" : "";
  return empty(prose(`No recent request matches. It may be older${elsewhere}. --access-log keeps all.`));
}

function tokensCached(request) {
  if (request.predicted_tokens === null) return UNKNOWN;
  const tokens = (counted, estimate) => (counted === null ? `~${count(estimate)}` : count(counted));
  const cached = tokens(request.cached_tokens, request.predicted_tokens);
  return `${cached} / ${tokens(request.prompt_tokens, request.estimated_prompt_tokens)}`;
}

function requestRow(request) {
  const { status, tenant } = request;
  const summary = html(
    "summary.row",
    html("time.muted", timeOfDay(request.at)),
    html(
      "span.identity",
      html("span.request-id", request.request_id),
      tenant && tenant !== "default" && html("span.muted", name(tenant)),
    ),
    request.worker === null ? html("span.muted", words(request.error ?? "")) : name(request.worker),
    cell("Cached", tokensCached(request)),
    cell("Held", duration(request.held_seconds)),
    cell("First token", duration(request.first_token_seconds)),
    cell("Took", duration(request.duration_seconds)),
    html(
      "span.outcome",
      status === null
        ? badge("neutral", request.is_held ? "Held" : "Open")
        : statusBadge(status, request.ending),
    ),
  );
  return html("details", { "data-key": request.key }, summary, opened(request));
}

function opened(request) {
  const repeatsAttempts = request.error === "worker_failed" && request.failed_attempts.length > 0;
  const tokens = (number) => number !== null && count(number);
  const counted = (number, estimate) =>
    tokens(number) || (estimate !== null && `about ${count(estimate)} (an estimate)`);
  return html(
    "div.opened",
    request.error && !repeatsAttempts && problem(words(request.error), request.detail),
    request.failed_attempts.map(({ worker, failure }) =>
      problem("Failed attempt", `${worker}: ${failure}.`),
    ),
    facts([
      ["Request id", request.request_id],
      ["Route", request.route],
      ["Tenant", request.tenant],
      ["Model", request.model],
      ["Worker", request.worker],
      ["Prefilled by", request.prefill_worker],
      ["Reason", request.reason && `${words(request.reason)}. ${meaningOf(request.reason)}`],
      ["Prompt tokens", counted(request.prompt_tokens, request.estimated_prompt_tokens)],
      ["Predicted cached", tokens(request.predicted_tokens)],
      ["Reported cached", tokens(request.cached_tokens)],
      ["Output tokens", counted(request.output_tokens, request.estimated_output_tokens)],
      ["Trace id", request.trace_id],
    ]),
    request.candidates
      ? candidateList(request.candidates)
      : html("p.muted", WHY_NO_CANDIDATES[request.why_no_candidates]),
  );
}

search.addEventListener("input", () => {
  clearTimeout(timer);
  timer = setTimeout(searchNow, TYPING_MILLISECONDS);
});
onlyErrors.addEventListener("change", searchNow);
document.addEventListener("click", ({ target: { dataset } }) => {
  if ("find" in dataset) findRequests({ find: dataset.find, errors: dataset.errors === "true" });
});
