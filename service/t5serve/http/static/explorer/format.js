const minus = (text) => text.replace(/^-(?=.*[1-9])/, "−").replace(/^-/, "");

export const fixed = (value, digits = 3) => minus(value.toFixed(digits));
export const offset = (value) => (value > 0 ? `+${value}` : minus(String(value)));
export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** A tiny weight must not read as 0, which means masked. */
export const weight = (value) => (value > 0 && value < 0.001 ? value.toExponential(2) : value.toFixed(4));

/** A bucket's relative positions; null is an open end. */
export function span({ min, max }) {
  if (min === null) return `${offset(max)} or less`;
  if (max === null) return `${offset(min)} or more`;
  return min === max ? offset(min) : `${offset(min)} to ${offset(max)}`;
}
