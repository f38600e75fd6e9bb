// What the page calls each token.

import { printable } from "./format.js";

const BYTE = /^<0x([0-9A-F]{2})>$/;
const SPECIAL = /^<(?!0x)[^<>]+>$/;

export const isUnknown = (token) => token === "<unk>" || token === "[UNK]";

/** A token's label. ByT5 has a token for a space, which is made visible. */
export const tokenLabel = (token) => printable(token).replace(/^ $/, "␣");

/**
 * The labels of a response's `tokens`. An unknown token is shown as the characters that it stands
 * for, and a byte with the character that it is a part of.
 */
export function sourceLabels(response) {
  const characters = [...response.requestBody.text]; // offsets count code points
  return response.tokens.map((token, index) => {
    const typed = printable(
      characters
        .slice(...response.offsets[index])
        .join("")
        .trim(),
    );
    if (typed && isUnknown(token)) return typed;
    if (typed && BYTE.test(token)) return `${typed} ${token.match(BYTE)[1]}`;
    return tokenLabel(token);
  });
}

function bytesOf(token) {
  if (BYTE.test(token)) return [parseInt(token.match(BYTE)[1], 16)];
  if (SPECIAL.test(token)) token = ` ${token}`;
  // SentencePiece writes a space as ▁. Byte-level BPE writes it as Ġ, and a new line as Ċ.
  const text = token.replace(/[▁Ġ]/g, " ").replaceAll("Ċ", "\n");
  return [...new TextEncoder().encode(text)];
}

/**
 * A decoder's output as one line. The response's `text` leaves out sentinels such as <extra_id_0>.
 */
export function targetLine(response) {
  if (response.requestBody.target) return response.requestBody.target;
  const tokens = [...response.target_tokens];
  if (response.finish_reason === "stop") tokens.pop();
  if (!tokens.some((token) => SPECIAL.test(token))) return response.text;
  return new TextDecoder().decode(Uint8Array.from(tokens.flatMap(bytesOf))).trim();
}
