// From queries and keys to weights: the steps as maps, and the arithmetic of one cell.

import { box, card, element, hint, memoized } from "../dom.js";
import { WEIGHTS, signedScale } from "../drawing/colours.js";
import { bidiIsolate, bucketRange, fixed, named, percent, signed, weight } from "../format.js";
import { absoluteQuantile, at, logSumExp, rowOf } from "../matrix.js";
import { heatmap } from "./heatmap.js";

export function term(name, value, note) {
  const definitions = [element("dd", {}, value), element("dd", { class: "hint" }, note)];
  return element("div", {}, element("dt", {}, name), definitions);
}

function biasTerms(head, ranges, query, key) {
  const relative = key - query;
  const holds = ({ min, max }) => (min ?? -Infinity) <= relative && relative <= (max ?? Infinity);
  const range = ranges.find(holds);
  let origin = "learned for this bucket";
  if (head.requestBody.bias_scale !== undefined) {
    origin = `${head.requestBody.bias_scale} × what is ${origin}`;
  }
  return [
    term("Relative position", signed(relative), `key ${key} − query ${query}`),
    term("Bucket", range.bucket, `holds ${bucketRange(range)}`),
    term("Bias", fixed(at(head.bias, query, key)), origin),
  ];
}

function termsOf(head, ranges, attentionScale, query, key) {
  const content = at(head.content, query, key);
  const score = at(head.scores, query, key);
  let product = "q·k";
  if (attentionScale !== 1) {
    product = `${fixed(attentionScale, 4)} × q·k of ${fixed(content / attentionScale)}`;
  }
  const normalizer = logSumExp(rowOf(head.scores, query));
  const shift = `${normalizer < 0 ? "+" : "−"} ${fixed(Math.abs(normalizer))}`;
  const softmax = weight(Math.exp(score - normalizer));
  const weightTerm = term("Weight", softmax, `exp(score ${shift}), so the row sums to 1`);
  if (!head.bias) return [term("Score", fixed(score), product), weightTerm];
  return [
    ...biasTerms(head, ranges, query, key),
    term("Content", fixed(content), product),
    term("Score", fixed(score), "content + bias"),
    weightTerm,
  ];
}

function summaryOf(head, info) {
  if (!head.overlaps) {
    const cause = `This model adds ${info.positions} positions to its embeddings`;
    return [`${cause}, so position is inside q and k, and there is no bias.`];
  }
  if (head.requestBody.bias_scale === 0) {
    return ["The position bias is off, so the content alone sets this head's weights."];
  }
  const share = (name) => element("strong", { "data-overlap": name }, percent(head.overlaps[name]));
  return [
    "The position bias alone would put ",
    share("position"),
    " of this head's weight where it is now; the content alone, ",
    share("content"),
    ".",
  ];
}

function stepsOf(info) {
  let product = "q·k";
  if (info.attention_scale !== 1) product = `${Number(info.attention_scale.toPrecision(4))} × q·k`;
  const softmax = { field: "weights", name: "Softmax", note: "of each row" };
  if (!info.relative_bias) return [{ field: "scores", name: "Scores", note: product }, softmax];
  return [
    { field: "content", name: "Content", note: product },
    { field: "bias", name: "Position bias", note: "added to it" },
    { field: "scores", name: "Scores", note: "their sum" },
    softmax,
  ];
}

/** The plots, by field. The terms and their sum share a scale, so the stronger looks stronger. */
function plotsOf(head, labels) {
  const cellName = (query, key) => `${bidiIsolate(labels[query])} → ${bidiIsolate(labels[key])}`;
  function plot(matrix, scale, scaleTitle, format) {
    const valueText = (query, key) => format(at(matrix, query, key));
    return { matrix, scale, scaleTitle, cellName, valueText };
  }
  const terms = ["content", "bias", "scores"].filter((field) => head[field]);
  // T5 has outliers that would leave all else colourless.
  const magnitudes = terms.map((field) => absoluteQuantile(head[field].values, 0.98));
  const scale = signedScale(Math.max(...magnitudes));
  const plots = { weights: plot(head.weights, WEIGHTS, "Weight", weight) };
  for (const field of terms) plots[field] = plot(head[field], scale, "Score", fixed);
  return plots;
}

export function breakdownCard(info) {
  const summary = hint();
  const panels = box("steps");
  const cellName = element("h3");
  const arithmetic = element("dl", { class: "arithmetic" });
  const maps = {};
  for (const { field, name, note } of stepsOf(info)) {
    maps[field] = heatmap(name);
    const title = element("h3", {}, name, " ", element("span", { class: "hint" }, note));
    panels.append(element("div", {}, title, maps[field].node));
  }
  const plotsFor = memoized(plotsOf);

  return {
    node: card("How the weights come about", summary, panels, cellName, arithmetic),
    /** `head` is from `withScores`, and `buckets` from /bias. */
    draw({ head, labels, buckets }, query, key) {
      for (const [field, plot] of Object.entries(plotsFor(head, labels))) {
        maps[field]?.draw(plot, query, key);
      }
      summary.replaceChildren(...summaryOf(head, info));
      cellName.textContent = `The chosen cell: ${named(labels, query)} → ${named(labels, key)}`;
      arithmetic.replaceChildren(
        ...termsOf(head, buckets?.ranges, info.attention_scale, query, key),
      );
    },
  };
}
