// Figures as text. Null means unknown, and never reads as zero.

export const UNKNOWN = "–";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const clock = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });

export const ratio = (part, total) => (total > 0 ? Math.min(1, part / total) : null);
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
export const count = (number) => whole.format(number);
export const compact = (number) => short.format(number);
export const timeOfDay = (unixSeconds) => clock.format(unixSeconds * 1000);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function percent(share) {
  if (share === null) return UNKNOWN;
  if (share > 0 && share < 0.005) return "<1%";
  if (share < 1 && share >= 0.995) return ">99%";
  return `${Math.round(share * 100)}%`;
}

export function duration(seconds) {
  if (seconds === null) return UNKNOWN;
  const size = Math.abs(seconds);
  if (size >= 1) return `${seconds.toFixed(1)} s`;
  if (size > 0 && size < 0.00005) return "≈0 ms";
  return `${(seconds * 1000).toFixed(size > 0 && size < 0.01 ? 1 : 0)} ms`;
}

export function ago(seconds) {
  if (seconds < 90) return `${count(seconds)} s ago`;
  return seconds < 5400 ? `${count(seconds / 60)} min ago` : `${count(seconds / 3600)} h ago`;
}

/** `no_events` reads "No events". */
export const words = (code) => code.charAt(0).toUpperCase() + code.slice(1).replaceAll("_", " ");
