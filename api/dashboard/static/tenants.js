// Each tenant's share of prefill time, its waits and its hit rate.

import { byId, html, refresh } from "./dom.js";
import { UNKNOWN, count, duration, percent, ratio, sum } from "./format.js";
import { cell, headings, meter, name } from "./parts.js";

const SHOWN = 20;
const COLUMNS = [
  "Priority",
  "Weight",
  "Prefill share",
  "Requests",
  "Errors",
  "Held now",
  "Mean wait",
  "Longest wait",
  "Hit rate",
];

export function showTenants({ tenants }) {
  byId("tenant-card").hidden = tenants.every((tenant) => tenant.name === "default");
  const prefill = sum(tenants.map((tenant) => tenant.prefill_seconds));
  // A starved tenant has no prefill time at all, and is the one that must not be left out.
  const busiest = tenants
    .toSorted((a, b) => b.held - a.held || b.prefill_seconds - a.prefill_seconds)
    .slice(0, SHOWN);
  refresh(
    byId("tenants"),
    headings("Tenant", ...COLUMNS),
    busiest
      .sort((a, b) => a.name.localeCompare(b.name))
      .map((tenant) => tenantRow(tenant, ratio(tenant.prefill_seconds, prefill))),
    tenants.length > SHOWN &&
      html("p.muted", `And ${count(tenants.length - SHOWN)} quieter ones, in the metrics.`),
  );
}

function hitRate(tenant) {
  const actual = ratio(tenant.cached_tokens, tenant.checked_prompt_tokens);
  const predicted = ratio(tenant.predicted_tokens, tenant.prompt_tokens);
  return actual === null && predicted !== null ? `${percent(predicted)} predicted` : percent(actual);
}

function tenantRow(tenant, share) {
  const { requests } = tenant;
  const waits = requests + tenant.open_requests;
  const values = [
    String(tenant.priority),
    String(tenant.weight ?? UNKNOWN),
    [percent(share), meter(share)],
    count(requests),
    count(tenant.errors),
    count(tenant.held),
    duration(waits ? tenant.held_seconds / waits : null),
    duration(waits ? tenant.longest_held_seconds : null),
    hitRate(tenant),
  ];
  return html(
    "div.row.tenant",
    { "data-key": tenant.name },
    name(tenant.name),
    COLUMNS.map((label, n) => cell(label, values[n])),
  );
}
