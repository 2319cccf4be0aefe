// The box that shows where a prompt would go.

import { candidateList } from "./candidates.js";
import { CallFailed, fetchRoute } from "./client.js";
import { byId, html, patch } from "./dom.js";
import { count, plural } from "./format.js";
import { empty, prose } from "./parts.js";
import { looksLikeRequest, questionOf } from "./question.js";
import { meaningOf, reasonBadge } from "./reasons.js";

const form = byId("prompt-form");
const box = byId("prompt");
const model = byId("prompt-model");
const tenant = byId("prompt-tenant");
let wasRequest = false;
let textKind = "chat";
let latestQuestion = 0;

const options = (names) =>
  names.map((name) => html("option", { "data-key": name, value: name }, name));

export function showPromptChoices({ models, tenant_names: tenants, has_tenants: hasTenants }) {
  const chosen = model.value;
  patch(model, options(models));
  if (model.value !== chosen && models.includes(chosen)) model.value = chosen;
  model.hidden = !models.length;
  patch(byId("prompt-tenants"), options(tenants));
  tenant.hidden = !hasTenants;
}

function answerView(answer, tenantName) {
  const { prefill, reason } = answer;
  return [
    html("h3", "It would go to ", html("bdi", answer.worker), " ", reasonBadge(reason)),
    html(
      "p.muted",
      `${count(answer.overlap_tokens)} of ${plural(answer.prompt_tokens, "token")} cached. ${meaningOf(reason)}`,
      !tenant.hidden && [
        " Asked as the tenant ",
        html("bdi", tenantName || "default"),
        "; an isolated tenant finds only its own prompts.",
      ],
    ),
    candidateList(answer.candidates ?? []),
    prefill !== undefined && [
      html("h3", "Prefilled by ", html("bdi", prefill)),
      candidateList(answer.prefill_candidates ?? []),
    ],
  ];
}

async function ask() {
  if (!model.value)
    return html("p.error", "No worker serves a model yet, so there is nowhere to go.");
  try {
    const question = questionOf(box.value, form.elements.kind.value, model.value);
    const tenantName = tenant.value.trim();
    return answerView(await fetchRoute(question, tenantName), tenantName);
  } catch (error) {
    if (error instanceof SyntaxError)
      return html("p.error", `That JSON cannot be used. ${error.message}`);
    if (error instanceof CallFailed) return html("p.error", prose(error.message));
    throw error;
  }
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const question = ++latestQuestion;
  patch(byId("answer"), empty("Asking…"));
  const view = await ask();
  if (question === latestQuestion) patch(byId("answer"), view);
});

// The choice follows the text only when its nature changes, so the reader can overrule it.
box.addEventListener("input", () => {
  const { kind } = form.elements;
  const isRequest = looksLikeRequest(box.value);
  if (isRequest && !wasRequest && kind.value !== "json")
    [textKind, kind.value] = [kind.value, "json"];
  else if (wasRequest && kind.value === "json" && !/^\s*[[{]/.test(box.value))
    kind.value = textKind;
  wasRequest = isRequest;
});

box.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
