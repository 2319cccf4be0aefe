// Calls the router, with this tab's admin key. Paths are relative, so a path prefix works.

const TIMEOUT_SECONDS = 8;
const STORED_AS = `kvrouter-admin-key:${location.pathname}`;

/** `code` is the router's own, or null if the router did not answer. */
export class CallFailed extends Error {
  constructor(message, code = null) {
    super(message);
    this.code = code;
  }

  get wantsKey() {
    return this.code === "invalid_api_key" || this.code === "wrong_key";
  }

  get isClosed() {
    return this.code === "key_not_set" || this.code === "other_origin";
  }
}

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // storage is blocked, so the key lasts until the page is reloaded
  }
}

let key = withStorage((storage) => storage.getItem(STORED_AS));

export const hasKey = () => Boolean(key);

export function setKey(given) {
  key = given;
  withStorage((storage) => (key ? storage.setItem(STORED_AS, key) : storage.removeItem(STORED_AS)));
}

/** A header takes one character for each byte. */
const asBytes = (text) =>
  Array.from(new TextEncoder().encode(text), (b) => String.fromCharCode(b)).join("");

async function send(method, path, body) {
  const headers = {};
  if (key) headers.Authorization = `Bearer ${asBytes(key)}`;
  if (body) headers["Content-Type"] = "application/json";
  const signal = AbortSignal.timeout(TIMEOUT_SECONDS * 1000);
  try {
    return await fetch(path, { method, headers, body, signal, cache: "no-store" });
  } catch {
    throw new CallFailed(
      signal.aborted ? `No answer came in ${TIMEOUT_SECONDS} seconds.` : "The connection failed.",
    );
  }
}

async function call(method, path, body) {
  const response = await send(method, path, body);
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  if (answer?.error?.message) throw new CallFailed(answer.error.message, answer.error.code);
  throw new CallFailed(
    `The answer (HTTP ${response.status}) was cut short or was not the router's.`,
  );
}

export const fetchData = () => call("GET", "dashboard/data");
export const fetchRoute = (json, tenant) =>
  call("POST", `dashboard/v1/route${tenant && `?${new URLSearchParams({ tenant })}`}`, json);
export const fetchRequests = (query) =>
  call("GET", `dashboard/requests?${new URLSearchParams(query)}`);
export const setDraining = (id, draining) =>
  call("PUT", `v1/workers/${encodeURIComponent(id)}`, JSON.stringify({ draining }));
