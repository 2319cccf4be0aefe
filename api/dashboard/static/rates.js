// Rates from the history's per-step totals.

import { ratio, sum } from "./format.js";

export const RECENT_SECONDS = 60;

export function ratesOf(points) {
  const total = (field) => sum(points.map((point) => point[field]));
  return {
    requests: total("requests"),
    retries: total("retries"),
    checkedRequests: total("checked_requests"),
    predicted: ratio(total("predicted_tokens"), total("prompt_tokens")),
    actual: ratio(total("actual_tokens"), total("checked_prompt_tokens")),
    predictedOfChecked: ratio(total("checked_predicted_tokens"), total("checked_prompt_tokens")),
    engine: ratio(total("engine_hit_tokens"), total("engine_queried_tokens")),
  };
}

export function recentRates(data) {
  const points = data.history.filter((point) => point.at > data.now - RECENT_SECONDS);
  const rates = ratesOf(points);
  const seconds = points.length * data.history_step_seconds;
  const each = (total) => (seconds ? total / seconds : null);
  return { ...rates, perSecond: each(rates.requests), retriesPerSecond: each(rates.retries) };
}
