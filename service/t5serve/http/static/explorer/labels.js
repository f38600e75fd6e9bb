// What the page calls each token.

import { printable } from "./format.js";

const BYTE = /^<0x([0-9A-F]{2})>$/;
const SPECIAL = /^<(?!0x)[^<>]+>$/;

export const isUnknown = (token) => token === "<unk>" || token === "[UNK]";

/** ByT5 has a token for a space. */
export const tokenLabel = (token) => printable(token).replace(/^ $/, "␣");

/**
 * The labels of a reply's `tokens`. An unknown token is shown as the characters that it stands for,
 * and a byte with the character that it is a part of.
 */
export function sourceLabels(reply) {
  const characters = [...reply.asked.text]; // offsets count code points
  return reply.tokens.map((token, index) => {
    const typed = printable(
      characters
        .slice(...reply.offsets[index])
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

/** A decoder's output as one line. The reply's `text` leaves out sentinels such as <extra_id_0>. */
export function targetLine(reply) {
  if (reply.asked.target) return reply.asked.target;
  const tokens = [...reply.target_tokens];
  if (reply.finish_reason === "stop") tokens.pop();
  if (!tokens.some((token) => SPECIAL.test(token))) return reply.text;
  return new TextDecoder().decode(Uint8Array.from(tokens.flatMap(bytesOf))).trim();
}
