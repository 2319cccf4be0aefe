// Commands for a newcomer to copy, with this router's own address in them.

import { hasKey } from "./client.js";

const address = (path) => new URL(path, document.baseURI).href;
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function curl(path, keyVariable, body) {
  const key = keyVariable ? ` -H "Authorization: Bearer $${keyVariable}"` : "";
  const json = shellQuoted(JSON.stringify(body));
  return `curl ${shellQuoted(address(path))}${key} -H 'Content-Type: application/json' -d ${json}`;
}

export const clientAddress = () => address("v1");

export const addWorkerCommand = () =>
  curl("v1/workers", hasKey() && "KVROUTER_ADMIN_KEY", { url: "http://127.0.0.1:8000" });

/** A worker without a URL cannot be forwarded to, so then the command is a question. */
export function firstRequestCommand({ workers, needs_api_key: needsKey }) {
  const ready = workers.filter((worker) => worker.state === "ready");
  const { model, url } = ready.find((worker) => worker.url) ?? ready[0];
  const key = needsKey && "KVROUTER_API_KEY";
  if (!url) return curl("v1/route", key, { model, token_ids: [1, 2, 3] });
  const messages = [{ role: "user", content: "Hello" }];
  return curl("v1/chat/completions", key, { model, messages });
}
