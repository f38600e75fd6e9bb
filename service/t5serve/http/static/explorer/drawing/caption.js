// The caption of a saved figure. It names all that decides the figure, so that two different maps
// never have the same one. An entry is [name, text].

import { counted, digestOf, printable, shortened } from "../format.js";

const MAX_QUOTED_CHARACTERS = 400;
const HASH_DIGITS = 12;

export function modelEntries(info) {
  const weights = [`fingerprint ${info.bundle_fingerprint.slice(0, HASH_DIGITS)}`];
  if (info.revision) weights.push(`revision ${info.revision.slice(0, HASH_DIGITS)}`);
  if (info.adapter) weights.push(`adapter ${info.adapter}`);
  return [
    ["Model", `${info.model}, ${info.precision}`],
    ["Weights", weights.join(", ")],
  ];
}

/** A text that cannot be quoted exactly, for its length or its white space, also gets a digest. */
export function textEntries(name, text) {
  const quote = printable(shortened(text.replace(/\s+/g, " ").trim(), MAX_QUOTED_CHARACTERS));
  const entries = [[name, quote]];
  if (quote === text) return entries;
  const length = counted([...text].length, "character");
  return [...entries, ["", `As typed: ${length}, with the digest ${digestOf(text)}.`]];
}

/** The text that gave `reply`, and whatever of it the model did not read as typed. */
export function sourceEntries(name, reply) {
  const entries = textEntries(name, reply.asked.text);
  if (reply.truncated) entries.push(["", `The text was cut to ${reply.tokens.length} tokens.`]);
  if (reply.unknown_tokens) {
    const unknown = counted(reply.unknown_tokens, "token");
    entries.push(["", `${unknown} unknown to the model, labelled as typed.`]);
  }
  return entries;
}

export function biasEntries({ asked }) {
  if (asked.bias_scale === undefined) return [];
  return [["Note", `The encoder's position bias is scaled by ${asked.bias_scale}.`]];
}
