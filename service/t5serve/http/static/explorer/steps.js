// From queries and keys to weights: the steps as maps, and the arithmetic of one cell.

import { element } from "../common/dom.js";
import { WEIGHTS, signedScale } from "./colours.js";
import { fixed, offset, percent, span, weight } from "./format.js";
import { heatmap } from "./heatmap.js";
import { at, logSumExp, rowOf, usualMagnitude } from "./matrix.js";
import { card, hint } from "./parts.js";
import { named } from "./tokens.js";

function term(name, value, note) {
  return element("div", {}, element("dt", {}, name), element("dd", {}, value), element("dd", { class: "hint" }, note));
}

function terms(head, ranges, attentionScale, query, key) {
  const [content, score] = [at(head.content, query, key), at(head.scores, query, key)];
  const normalizer = logSumExp(rowOf(head.scores, query));
  const product =
    attentionScale === 1 ? "q·k" : `${fixed(attentionScale, 4)} × q·k of ${fixed(content / attentionScale)}`;
  const softmax = term(
    "Weight",
    weight(Math.exp(score - normalizer)),
    `exp(score ${normalizer < 0 ? "+" : "−"} ${fixed(Math.abs(normalizer))}), so the row sums to 1`,
  );
  if (!head.bias) return [term("Score", fixed(score), product), softmax];

  const relative = key - query;
  const range = ranges.find(({ min, max }) => (min ?? -Infinity) <= relative && relative <= (max ?? Infinity));
  return [
    term("Relative position", offset(relative), `key ${key} − query ${query}`),
    term("Bucket", range.bucket, `holds ${span(range)}`),
    term("Bias", fixed(at(head.bias, query, key)), "learned for this bucket"),
    term("Content", fixed(content), product),
    term("Score", fixed(score), "content + bias"),
    softmax,
  ];
}

export function steps(info, onChoose) {
  const product = info.attention_scale === 1 ? "q·k" : `${Number(info.attention_scale.toPrecision(4))} × q·k`;
  const scoring = info.relative_bias
    ? [
        ["content", "Content", product],
        ["bias", "Position bias", "added to it"],
        ["scores", "Scores", "their sum"],
      ]
    : [["scores", "Scores", product]];
  const panels = [...scoring, ["weights", "Softmax", "of each row"]].map(([field, name, note]) => {
    const map = heatmap(name, onChoose);
    const title = element("h3", {}, name, " ", element("span", { class: "hint" }, note));
    return { field, map, node: element("div", {}, title, map.node) };
  });
  const summary = hint();
  const cellName = element("h3");
  const arithmetic = element("dl", { class: "arithmetic" });
  const maps = element(
    "div",
    { class: "steps" },
    panels.map((panel) => panel.node),
  );
  let head, ranges;

  return {
    node: card("How the weights come about", summary, maps, cellName, arithmetic),
    show(newHead, newRanges) {
      [head, ranges] = [newHead, newRanges];
      // One scale for the terms and their sum, so that the stronger term looks stronger.
      const signed = signedScale(Math.max(...scoring.map(([field]) => usualMagnitude(head[field]))));
      for (const { field, map } of panels) {
        const [matrix, [scale, format]] = [head[field], field === "weights" ? [WEIGHTS, weight] : [signed, fixed]];
        const describe = (query, key) =>
          `${head.tokens[query]} → ${head.tokens[key]}: ${format(at(matrix, query, key))}`;
        map.show({ matrix, scale, describe });
      }
      const share = (name) => element("strong", { "data-overlap": name }, percent(head.overlaps[name]));
      summary.replaceChildren(
        ...(head.overlaps
          ? [
              "The position bias alone would put ",
              share("position"),
              " of this head's weight where it is now; the content alone, ",
              share("content"),
              ".",
            ]
          : [
              `This model adds ${info.positions} positions to its embeddings, so position is inside q and k, and there is no bias.`,
            ]),
      );
    },
    choose(query, key) {
      panels.forEach(({ map }) => map.choose(query, key));
      cellName.textContent = `The chosen cell: ${named(head.tokens, query)} → ${named(head.tokens, key)}`;
      arithmetic.replaceChildren(...terms(head, ranges, info.attention_scale, query, key));
    },
  };
}
