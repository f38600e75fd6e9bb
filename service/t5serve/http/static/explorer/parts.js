// Pieces that several views are built from.

import { element } from "../common/dom.js";
import { WEIGHTS } from "./colours.js";
import { weight } from "./format.js";
import { at } from "./matrix.js";
import { change } from "./state.js";
import { named } from "./tokens.js";

const TYPING_PAUSE_MS = 250;

export const hint = (...content) => element("p", { class: "hint" }, ...content);
export const columns = (...cards) => element("div", { class: "columns" }, cards);

/** `heading` is a title, or a list of a title and what stands beside it. */
export function card(heading, ...content) {
  const [title, ...beside] = [heading].flat();
  const top = element("div", { class: "heading" }, element("h2", {}, title), beside);
  return element("section", { class: "card" }, top, ...content);
}

/** Keep a text field and `state[name]` the same. Returns the function that shows the state's value. */
export function bindText(field, name) {
  let timer = null;
  field.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(() => {
      timer = null;
      change({ [name]: field.value });
    }, TYPING_PAUSE_MS);
  });
  return (value) => {
    if (timer === null && field.value !== value) field.value = value;
  };
}

/** A menu for `state[name]`. Options are [value, text]. */
export function menu(label, name, options = []) {
  const select = element("select", { onchange: () => change({ [name]: options[select.selectedIndex][0] }) });
  return {
    node: element("label", {}, label, select),
    show(value, newOptions = options) {
      options = newOptions;
      if (select.length !== options.length) select.replaceChildren(...options.map(([, text]) => new Option(text)));
      select.selectedIndex = options.findIndex(([option]) => option === value);
    },
  };
}

export function weightsPlot(matrix, rowLabels, columnLabels) {
  return {
    matrix,
    rowLabels,
    columnLabels,
    scale: WEIGHTS,
    cellText: (value) => (value < 0.095 ? "" : value.toFixed(2).replace(/^0/, "").replace("1.00", "1")),
    describe: (row, column) =>
      `${named(rowLabels, row)} → ${named(columnLabels, column)}: ${weight(at(matrix, row, column))}`,
  };
}
