// The caption of a saved figure. It names all that decides the figure, so that two different maps
// never have the same one. An entry is [name, text].

import { digestOf, ellipsize, pluralize, printable } from "../format.js";

const MAX_QUOTED_CHARACTERS = 400;
const HASH_DIGITS = 12;

export function modelEntries(info) {
  const weights = [`fingerprint ${info.bundle_fingerprint.slice(0, HASH_DIGITS)}`];
  if (info.revision) weights.push(`revision ${info.revision.slice(0, HASH_DIGITS)}`);
  if (info.adapter) weights.push(`adapter ${info.adapter} × ${info.adapter_strength}`);
  return [
    ["Model", `${info.model}, ${info.precision}`],
    ["Weights", weights.join(", ")],
  ];
}

/** Quotes a text. If its length or white space keeps the quote from being exact, adds a digest. */
export function textEntries(name, text) {
  const quote = printable(ellipsize(text.replace(/\s+/g, " ").trim(), MAX_QUOTED_CHARACTERS));
  const entries = [[name, quote]];
  if (quote === text) return entries;
  const length = pluralize([...text].length, "character");
  return [...entries, ["", `As typed: ${length}, with the digest ${digestOf(text)}.`]];
}

/** The text that gave `response`, and whatever of it the model did not read as typed. */
export function sourceEntries(name, response) {
  const entries = textEntries(name, response.requestBody.text);
  if (response.truncated) {
    entries.push(["", `The text was cut to ${response.tokens.length} tokens.`]);
  }
  if (response.unknown_tokens) {
    const unknown = pluralize(response.unknown_tokens, "token");
    entries.push(["", `${unknown} unknown to the model, labelled as typed.`]);
  }
  return entries;
}

export function biasEntries({ requestBody }) {
  if (requestBody.bias_scale === undefined) return [];
  return [["Note", `The encoder's position bias is scaled by ${requestBody.bias_scale}.`]];
}
