// Is cache routing working, and if not, why? The first rule that applies answers.

import { addWorkerCommand, clientAddress, firstRequestCommand } from "./commands.js";
import { count, percent, plural, sum } from "./format.js";
import { RECENT_SECONDS, recentRates } from "./rates.js";

const BLIND_POLICIES = ["round-robin", "least-loaded"];
const RESTING_STATES = ["paused", "sleeping"];
const FEW_HITS = 0.05;
const ENOUGH_REQUESTS = 5;

const verdict = (tone, title, detail, command) => ({ tone, title, detail, command });

/** Workers with the same kind of problem share one entry, or one fault would fill the page. */
export function problemsOf(data) {
  const byCode = new Map();
  const add = ({ code, message }, owner) => {
    const key = owner === null ? `${code} ${message}` : code;
    if (!byCode.has(key))
      byCode.set(key, { key, code, message, owners: new Set(), differs: false });
    const group = byCode.get(key);
    if (owner !== null) group.owners.add(owner);
    group.differs ||= message !== group.message;
  };
  for (const problem of data.problems) if (problem.code !== "no_workers") add(problem, null);
  for (const owner of [...data.workers, ...data.named_prefixes]) {
    for (const problem of owner.problems) add(problem, owner.id);
  }
  return [...byCode.values()].map((group) => ({ ...group, owners: [...group.owners] }));
}

export function verdictOf(data) {
  const recent = recentRates(data);
  const { failures, causes } = data.outcomes;
  const found =
    ofFleet(data) ??
    ofFailures(failures) ??
    ofPolicy(data) ??
    ofPressure(data, recent) ??
    ofProblems(data, recent) ??
    ofQuiet(data, recent) ??
    ofHits(data, recent);
  // A client that leaves is no error, so it is listed only under a failure.
  const shown = causes.filter((cause) => failures.length || cause.ending !== "abandoned");
  return { ...found, causes: shown };
}

/** The router judges these itself, so that `kvrouter status` says the same. */
function ofFailures([worst, ...others]) {
  if (!worst) return null;
  const more = others.map(({ title, detail }) => ` ${title}: ${detail}`).join("");
  return verdict(worst.tone, worst.title, worst.detail + more);
}

function ofFleet({ ready, workers, problems, holds_requests: holds }) {
  if (!ready)
    return verdict(
      "neutral",
      "Starting",
      "The router is restoring its state and catching up with the workers.",
    );
  if (!workers.length && problems.some(({ code }) => code !== "no_workers")) {
    return verdict("bad", "No workers", "Requests fail until one joins. The cause may be below.");
  }
  if (!workers.length) {
    return verdict(
      "neutral",
      "No workers yet",
      "Start the router with `--worker URL` or `--discover-pods SELECTOR`, or add an engine to this one:",
      addWorkerCommand(),
    );
  }
  if (workers.some((worker) => worker.state === "ready")) return null;
  const states = [...new Set(workers.map((worker) => worker.state))];
  const listed = states.map(
    (state) => `${count(workers.filter((w) => w.state === state).length)} ${state}`,
  );
  const isComing = states.every((state) => state === "starting" || state === "warming");
  const areHeld = holds && states.some((state) => RESTING_STATES.includes(state));
  const tone = areHeld ? "warn" : "bad";
  return verdict(
    isComing ? "neutral" : tone,
    "No worker can take traffic",
    `Requests ${areHeld ? "wait" : "fail"} until one is ready: ${listed.join(", ")}.`,
  );
}

function ofPolicy({ policy }) {
  if (!BLIND_POLICIES.includes(policy)) return null;
  return verdict(
    "warn",
    "Cache routing is off",
    `The ${policy} policy ignores what the workers hold. Start the router with \`--policy balanced\`.`,
  );
}

/** The list of problems below the verdict has each model's figures. */
function ofPressure({ pressure }, recent) {
  if (!pressure.some((model) => model.is_oversubscribed)) return null;
  return verdict("warn", "The caches are oversubscribed", evidence(recent));
}

function ofProblems(data, recent) {
  const problems = problemsOf(data).length;
  if (!problems) return null;
  const troubled = data.workers.filter((worker) => worker.problems.length).length;
  const scope = troubled
    ? `${count(troubled)} of ${plural(data.workers.length, "worker")} affected.`
    : "No worker reports a problem.";
  const tone = troubled === data.workers.length ? "bad" : "warn";
  const title = `${plural(problems, "problem")} ${problems === 1 ? "needs" : "need"} attention`;
  return verdict(tone, title, recent.requests ? `${scope} ${evidence(recent)}` : scope);
}

function ofQuiet(data, recent) {
  if (recent.requests) return null;
  if (!sum(Object.values(data.reasons)) && !data.has_had_errors) {
    return verdict(
      "neutral",
      "No traffic yet",
      `Give an OpenAI client the base URL \`${clientAddress()}\`, or try this:`,
      firstRequestCommand(data),
    );
  }
  // The history's open step is not in the data yet.
  if (data.decisions[0]?.at > data.now - 2 * data.history_step_seconds) return measuring();
  return verdict(
    "neutral",
    "No traffic in the last minute",
    "The fleet is ready, and reports no problem.",
  );
}

const measuring = () =>
  verdict(
    "neutral",
    "Too few requests to tell",
    "Traffic is arriving. A hit needs a prompt that begins like an earlier one.",
  );

function ofHits(data, recent) {
  const { actual, predictedOfChecked, checkedRequests, engine, predicted } = recent;
  const isOverPredicted =
    actual === null
      ? engine !== null && recent.requests >= ENOUGH_REQUESTS && fallsShort(engine, predicted)
      : checkedRequests >= ENOUGH_REQUESTS && fallsShort(actual, predictedOfChecked);
  if (isOverPredicted) {
    return verdict(
      "warn",
      "Engines find fewer hits than predicted",
      `${evidence(recent)} Run \`kvrouter doctor --worker URL\` to find the cause.`,
    );
  }
  if ((actual ?? engine ?? predicted ?? 0) < FEW_HITS) return ofFewHits(data, recent);
  if (actual === null && engine === null)
    return verdict("good", "Cache routing is finding hits", evidence(recent));
  if (checkedRequests >= ENOUGH_REQUESTS && fallsShort(predictedOfChecked, actual)) {
    return verdict(
      "warn",
      "The router misses hits that engines find",
      `${evidence(recent)} Run \`kvrouter doctor --worker URL\` if this lasts.`,
    );
  }
  return verdict("good", "Cache routing is working", evidence(recent));
}

const fallsShort = (found, expected) => expected >= 2 * FEW_HITS && found < expected / 2;

function ofFewHits(data, recent) {
  const sample = data.decisions.filter((decision) => decision.at > data.now - RECENT_SECONDS);
  const isMostly = (reason) => 2 * sample.filter((d) => d.reason === reason).length > sample.length;
  if (isMostly("short_prompt")) {
    const sizes = [...new Set(data.workers.map((worker) => worker.block_size).filter(Boolean))];
    const size = sizes.length === 1 ? ` of ${plural(sizes[0], "token")}` : "";
    return verdict(
      "neutral",
      "Prompts are shorter than a block",
      `Engines cache only whole blocks${size}, so these requests are spread by load. Longer prompts can hit.`,
    );
  }
  if (recent.requests < ENOUGH_REQUESTS) return measuring();
  if (isMostly("load")) {
    return verdict(
      "warn",
      "Load outweighs the cache",
      `The workers that hold these prompts are too busy to wait for. Add workers. ${evidence(recent)}`,
    );
  }
  return verdict(
    "warn",
    "Prompts share almost no cached prefix",
    `${evidence(recent)} Look for a timestamp or id near the prompts' start, a salt that changes, or caches too small to keep them.`,
  );
}

function evidence({ actual, predictedOfChecked, checkedRequests, engine, predicted }) {
  if (actual !== null) {
    const replies = `${count(checkedRequests)} ${checkedRequests === 1 ? "reply" : "replies"}`;
    return `In the last minute ${percent(actual)} of prompt tokens came from cache, according to ${replies}. The router predicted ${percent(predictedOfChecked)}.`;
  }
  if (engine !== null) {
    return `In the last minute ${percent(engine)} of prompt tokens came from cache, according to the engines' own counters. The router predicted ${percent(predicted)}.`;
  }
  return `In the last minute the router predicted that ${percent(predicted ?? 0)} of prompt tokens were cached. No reply or engine counter confirms it.`;
}
