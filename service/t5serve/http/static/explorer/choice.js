// Reads the state for one drawing of the page. A link may have been made for another model or a
// longer text, so each value is fitted to what there is. A value that has just been given and had
// to change is noted. One that is left from another view is fitted in silence, and kept for that view.

import { isolated, shortened } from "./format.js";
import { clamp, indexOfLargest } from "./matrix.js";
import { DEFAULTS, resolve, valueOf, wasJustGiven } from "./state.js";

const quoted = (text) => `“${isolated(shortened(text, 40))}”`;

export class Choice {
  notes = new Set();

  /** A note on one value of the state, which lasts until the visitor's next step. */
  objectTo(name, note) {
    if (wasJustGiven(name)) this.notes.add(note);
  }

  /** A note on values that this model cannot use, if any of them is set. */
  ignore(names, note) {
    for (const name of names.filter(valueOf)) this.objectTo(name, note);
  }

  text(name) {
    return valueOf(name);
  }

  flag(name) {
    return this.option(name, ["false", "true"]) === "true";
  }

  /** One of `allowed`, else the first of them. */
  option(name, allowed) {
    if (allowed.includes(valueOf(name))) return valueOf(name);
    this.objectTo(
      name,
      `There is no ${name} ${quoted(valueOf(name))} here. Showing ${allowed[0]}.`,
    );
    return allowed[0];
  }

  /** A number from `min` to `max`. What is no number at all gives the default, or `fallback`. */
  number(name, min, max, { fallback = DEFAULTS[resolve(name)], round = Number } = {}) {
    const typed = valueOf(name);
    const given = typed.trim() === "" ? NaN : Number(typed);
    const value = clamp(round(Number.isNaN(given) ? fallback : given), min, max);
    if (value !== given) {
      const rule = `The ${resolve(name).replaceAll("_", " ")} must be from ${min} to ${max}`;
      this.objectTo(name, `${rule}, not ${quoted(typed)}. Showing ${value}.`);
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
    for (const asked of valueOf(name).split("_").filter(Boolean)) {
      const [, layer, head] = asked.match(/^(\d+)\.(\d+)$/) ?? [];
      if (Number(layer) < sizes.num_layers && Number(head) < sizes.num_heads) {
        heads.add(`${Number(layer)}.${Number(head)}`);
      } else {
        this.objectTo(name, `This model has no head ${quoted(asked)} to switch off.`);
      }
    }
    return heads;
  }
}
