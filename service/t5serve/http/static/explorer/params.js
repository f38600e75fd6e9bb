// Reads and validates the state for one render. A link may have been made for another model or a
// longer text, so each value is clamped to what exists. If the user has just set that value, a note
// says so. A value that is left from an earlier step is clamped silently, and stays in the state.

import { bidiIsolate, ellipsize } from "./format.js";
import { clamp, indexOfLargest } from "./matrix.js";
import { DEFAULTS, resolve, valueOf, wasJustSet } from "./state.js";

const quoted = (text) => `“${bidiIsolate(ellipsize(text, 40))}”`;

export class Params {
  notes = new Set();

  /** Adds a note on one value of the state. It lasts until the user's next step. */
  warn(name, note) {
    if (wasJustSet(name)) this.notes.add(note);
  }

  /** Adds a note on values that this model cannot use, if any of them is set. */
  ignore(names, note) {
    for (const name of names.filter(valueOf)) this.warn(name, note);
  }

  text(name) {
    return valueOf(name);
  }

  flag(name) {
    return this.option(name, ["false", "true"]) === "true";
  }

  /** One of `allowed`, else the first of them. */
  option(name, allowed) {
    const value = valueOf(name);
    if (allowed.includes(value)) return value;
    this.warn(name, `There is no ${name} ${quoted(value)} here. Showing ${allowed[0]}.`);
    return allowed[0];
  }

  /** A number from `min` to `max`. What is no number at all gives the default, or `fallback`. */
  number(name, min, max, { fallback = DEFAULTS[resolve(name)], round = Number } = {}) {
    const typed = valueOf(name);
    const given = typed.trim() === "" ? NaN : Number(typed);
    const value = clamp(round(Number.isNaN(given) ? fallback : given), min, max);
    if (value !== given) {
      const rule = `The ${resolve(name).replaceAll("_", " ")} must be from ${min} to ${max}`;
      this.warn(name, `${rule}, not ${quoted(typed)}. Showing ${value}.`);
    }
    return value;
  }

  wholeNumber(name, min, max, fallback) {
    return this.number(name, min, max, { fallback, round: Math.round });
  }

  index(name, count, fallback) {
    return this.wholeNumber(name, 0, count - 1, fallback);
  }

  /** The chosen key or, while there is none, the strongest in a query's `weights`. */
  key(name, weights) {
    const strongest = indexOfLargest(weights);
    return valueOf(name) === "" ? strongest : this.index(name, weights.length, strongest);
  }

  /** A set of heads, each named layer.head. `sizes` has num_layers and num_heads. */
  heads(name, sizes) {
    const heads = new Set();
    for (const entry of valueOf(name).split("_").filter(Boolean)) {
      const [, layer, head] = entry.match(/^(\d+)\.(\d+)$/) ?? [];
      if (Number(layer) < sizes.num_layers && Number(head) < sizes.num_heads) {
        heads.add(`${Number(layer)}.${Number(head)}`);
      } else {
        this.warn(name, `This model has no head ${quoted(entry)} to switch off.`);
      }
    }
    return heads;
  }
}
