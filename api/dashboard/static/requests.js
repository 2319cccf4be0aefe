// Recent requests, and the search for one. The list stands still while it is being read.

import { candidateList } from "./candidates.js";
import { CallFailed, fetchRequests } from "./client.js";
import { byId, hold, html, isInUse, patch, refresh } from "./dom.js";
import { UNKNOWN, count, duration, timeOfDay, words } from "./format.js";
import { cell, empty, facts, headings, name, prose, statusBadge } from "./parts.js";
import { meaningOf } from "./reasons.js";

const TYPING_MILLISECONDS = 200;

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

export function findRequests(sought) {
  search.value = sought;
  search.focus();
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
  const { prompt_tokens: tokens, cached_tokens: actual, predicted_tokens: predicted } = request;
  if (predicted === null) return UNKNOWN;
  return `${actual === null ? `~${count(predicted)}` : count(actual)} / ${count(tokens)}`;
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
        ? html("span.badge", { "data-tone": "neutral" }, request.is_held ? "Held" : "Open")
        : statusBadge(status, request.ending),
    ),
  );
  return html("details", { "data-key": request.key }, summary, opened(request));
}

function opened(request) {
  const note = (title, text) => html("p.problem", html("strong", `${title}. `), prose(text));
  const repeatsAttempts = request.error === "worker_failed" && request.failed_attempts.length > 0;
  const tokens = (number) => number !== null && count(number);
  return html(
    "div.opened",
    request.error && !repeatsAttempts && note(words(request.error), request.detail),
    request.failed_attempts.map(({ worker, failure }) =>
      note("Failed attempt", `${worker}: ${failure}.`),
    ),
    facts([
      ["Request id", request.request_id],
      ["Route", request.route],
      ["Tenant", request.tenant],
      ["Model", request.model],
      ["Worker", request.worker],
      ["Prefilled by", request.prefill_worker],
      ["Reason", request.reason && `${words(request.reason)}. ${meaningOf(request.reason)}`],
      ["Prompt tokens", tokens(request.prompt_tokens)],
      ["Predicted cached", tokens(request.predicted_tokens)],
      ["Reported cached", tokens(request.cached_tokens)],
      ["Output tokens", tokens(request.output_tokens)],
      ["Trace id", request.trace_id],
    ]),
    request.candidates && candidateList(request.candidates),
  );
}

search.addEventListener("input", () => {
  clearTimeout(timer);
  timer = setTimeout(searchNow, TYPING_MILLISECONDS);
});
onlyErrors.addEventListener("change", searchNow);
