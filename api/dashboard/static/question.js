// Turns what was typed or pasted into the body of a route question that changes nothing.

const PROMPT_FIELDS = ["messages", "prompt", "input", "token_ids", "block_hashes"];

const isItem = (item) => Boolean(item?.role || item?.type);

/** Only the Responses API gives the items of its list a type. */
function fieldOf(list) {
  if (typeof list[0] === "number") return "token_ids";
  return list.some((item) => item?.type) ? "input" : "messages";
}

export function looksLikeRequest(text) {
  try {
    const given = JSON.parse(text);
    if (Array.isArray(given))
      return given.length > 0 && given.every((item) => Number.isInteger(item) || isItem(item));
    return PROMPT_FIELDS.some((field) => field in given);
  } catch {
    return false;
  }
}

/** `kind` is chat, raw or json. Throws a SyntaxError that says what is wrong with the JSON. */
export function questionOf(text, kind, model) {
  if (kind === "chat")
    return JSON.stringify({ model, messages: [{ role: "user", content: text }], explain: true });
  if (kind === "raw") return JSON.stringify({ model, prompt: text, explain: true });
  const given = JSON.parse(text);
  if (Array.isArray(given))
    return JSON.stringify({ model, [fieldOf(given)]: given, explain: true });
  if (given === null || typeof given !== "object" || !Object.keys(given).length) {
    throw new SyntaxError("Give a request, a list of messages or a list of token ids.");
  }
  // Spliced as text, because parsing rounds 64-bit hashes. Of a repeated field, the last counts.
  return `{"model":${JSON.stringify(model)},${text.trim().slice(1, -1)},"explain":true}`;
}
