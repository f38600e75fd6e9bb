// Numbers and tokens, as the page writes them.

const BEYOND_LEFT_TO_RIGHT_ALPHABETS = /[^\0-\u058f▁…]/;
const CONTROL_PICTURES = 0x2400; // ␀, ␁ and so on

export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
export const pluralize = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export function fixed(value, digits = 3) {
  const rounded = Number(value.toFixed(digits)); // so that nothing reads −0.0
  return rounded.toFixed(digits).replace("-", "−");
}

export function signed(position) {
  return position > 0 ? `+${position}` : fixed(position, 0);
}

/** An attention weight. A tiny one gets an exponent, so that it does not read as 0. */
export function weight(value) {
  if (value > 0 && value < 0.001) return value.toExponential(2);
  return value.toFixed(4);
}

/** A weight that fits in a cell, such as .55. */
export function briefWeight(value) {
  return value.toFixed(2).replace(/^0/, "").replace("1.00", "1");
}

/** A bucket's relative positions. Null is an open end. */
export function bucketRange({ min, max }) {
  if (min === null) return `${signed(max)} or less`;
  if (max === null) return `${signed(min)} or more`;
  if (min === max) return signed(min);
  return `${signed(min)} to ${signed(max)}`;
}

/** A rough length of time. */
export function duration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  return `${(seconds / 3600).toFixed(1)} h`;
}

/**
 * Eight hex digits, by FNV-1a, since browsers offer their own hashes only to HTTPS and localhost.
 */
export function digestOf(text) {
  let hash = 0x811c9dc5;
  for (const byte of new TextEncoder().encode(text)) hash = Math.imul(hash ^ byte, 0x01000193);
  return (hash >>> 0).toString(16).padStart(8, "0");
}

export function ellipsize(text, maxCharacters) {
  const characters = [...text];
  if (characters.length <= maxCharacters) return text;
  return `${characters.slice(0, maxCharacters - 1).join("")}…`;
}

/** Keeps Hebrew or Arabic from reversing the arrows, signs and numbers around it. */
export function bidiIsolate(text) {
  return BEYOND_LEFT_TO_RIGHT_ALPHABETS.test(text) ? `\u2068${text}\u2069` : text;
}

/** Replaces control characters, which have no glyph, and which an SVG file cannot hold. */
export function printable(text) {
  const picture = (control) => String.fromCharCode(CONTROL_PICTURES + control.charCodeAt(0));
  return text.replace(/[^ -\uffff]/g, picture).replace(/[\ufffe\uffff]/g, "�");
}

export const named = (labels, index) => `${bidiIsolate(labels[index])} (${index})`;
