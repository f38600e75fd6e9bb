// All heads in the order of a measure.
//
// A measure is {title, values, scale, brief, exact, smallestFirst}, with a value for each head,
// layer by layer. It may have `details`, a word for each head. If each value is that of a cell, it
// has `cells`: {query, keys, rows, columns}, with a key for each head and the size of a map.

import { button, element, hint, memoized } from "../dom.js";
import { WEIGHTS, amountScale, shade } from "../drawing/colours.js";
import { briefWeight, named, percent, weight } from "../format.js";
import { at, indexOfLargest, range, rowOf } from "../matrix.js";
import { matrixOf } from "../server/safetensors.js";
import { arrowsMoveFocus } from "./keyboard.js";

const OF_WEIGHTS = { scale: WEIGHTS, brief: briefWeight, exact: weight, smallestFirst: false };

const STATISTICS = {
  distance: { field: "head_distance", title: "Mean distance from query to key, in tokens" },
  entropy: { field: "head_entropy", title: "Mean entropy of a query's weights, in nats" },
};

function matricesOf(tensor) {
  const [numLayers, numHeads] = tensor.shape;
  return range(numLayers * numHeads).map((index) => matrixOf(tensor, index));
}

/** The weight of one cell of a plot. In `tensor`, [layers][heads][rows][keys], it is in `row`. */
export function pairMeasure(tensor, row, plot, query, key) {
  const { rowLabels, columnLabels } = plot;
  const values = matricesOf(tensor).map((matrix) => at(matrix, row, key));
  const keys = values.map(() => key);
  return {
    ...OF_WEIGHTS,
    title: `Weight of ${named(rowLabels, query)} → ${named(columnLabels, key)}`,
    values,
    cells: { query, keys, rows: rowLabels.length, columns: columnLabels.length },
  };
}

/** Each head's largest weight for one query. `tensor` has only that query's row. */
export function strongestKeyMeasure(tensor, labels, query) {
  const rows = matricesOf(tensor).map((matrix) => rowOf(matrix, 0));
  const keys = rows.map(indexOfLargest);
  return {
    ...OF_WEIGHTS,
    title: `Weight of ${named(labels, query)} on each head's strongest key`,
    values: rows.map((row, index) => row[keys[index]]),
    details: keys.map((key) => `→ ${named(labels, key)}`),
    cells: { query, keys, rows: labels.length, columns: labels.length },
  };
}

/** A statistic of each head, as the server computes it: "distance" or "entropy". */
export function statisticMeasure(response, name) {
  const { field, title } = STATISTICS[name];
  const values = [...response[field].values];
  return {
    title,
    values,
    scale: amountScale(Math.max(...values)),
    brief: (value) => value.toFixed(value < 9.95 ? 1 : 0),
    exact: (value) => value.toFixed(3),
    smallestFirst: true,
  };
}

/**
 * Each head's share of position. `shares` are from `positionShare`, for a bias that is scaled by
 * `biasScale`.
 */
export function positionMeasure(shares, biasScale) {
  const isOff = biasScale === 0;
  return {
    title: isOff
      ? "The position bias is off, so it explains none of any head"
      : "Share of a head's weight that its position bias alone would put where it is",
    values: isOff ? shares.map(() => 0) : shares,
    scale: amountScale(1),
    brief: (value) => percent(value),
    exact: (value) => percent(value, 1),
    smallestFirst: false,
  };
}

/**
 * The ranked list. `onChoose(layer, head, key)` has a key only if the measure names one for that
 * head.
 */
export function ranking(numHeads, onChoose) {
  const title = hint();
  const list = element("div", { class: "ranking", role: "group", "aria-label": "Heads in order" });

  function entry(measure, index, rank) {
    const layer = Math.floor(index / numHeads);
    const head = index % numHeads;
    const value = element("span", { class: "value" }, measure.exact(measure.values[index]));
    shade(value, measure.scale, measure.values[index]);
    const parts = [
      element("span", { class: "hint" }, `${rank + 1}.`),
      element("span", {}, `Layer ${layer}, head ${head} `, measure.details?.[index]),
      value,
    ];
    return button(parts, () => onChoose(layer, head, measure.cells?.keys[index]));
  }

  /** Returns the buttons, by the index of their head. */
  const build = memoized((measure, isReversed) => {
    const order = range(measure.values.length);
    order.sort((a, b) => measure.values[b] - measure.values[a]);
    if (measure.smallestFirst !== isReversed) order.reverse();
    const buttons = order.map((index, rank) => entry(measure, index, rank));
    arrowsMoveFocus(buttons);

    title.textContent = measure.title;
    list.replaceChildren(...buttons);
    list.scrollTop = 0;
    return new Map(order.map((index, rank) => [index, buttons[rank]]));
  });

  const node = element("div", { class: "ranked" }, title, list);
  return {
    node,
    /** Without a measure, the last one stays, dimmed. */
    draw(measure, isReversed, layer, head) {
      node.classList.toggle("waiting", !measure);
      if (!measure) return;
      for (const [index, target] of build(measure, isReversed)) {
        target.ariaCurrent = index === layer * numHeads + head;
      }
    },
  };
}
