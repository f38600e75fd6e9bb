// The position bias: the buckets, and what each head has learned for them. It needs no text.

import { biasCurves, headValues, usualBias } from "../components/bias-curves.js";
import { menu, numberField } from "../components/controls.js";
import { heatmap } from "../components/heatmap.js";
import { box, card, element, hint, memoized, table } from "../dom.js";
import { amountScale, shade, signedScale } from "../drawing/colours.js";
import { bucketRange, fixed, pluralize, signed } from "../format.js";
import { at, range } from "../matrix.js";
import { useResponse } from "../server/cache.js";
import { biasRequest } from "../server/requests.js";
import { matrixOf } from "../server/safetensors.js";

const MAX_LENGTH = 1024;
const STACK_NAMES = { encoder: "Encoder", decoder: "Decoder" };

function learnedValues(response, layer) {
  const values = matrixOf(response.table, layer); // [buckets][heads]
  const heads = range(values.columns);
  const scale = signedScale(usualBias(values.values));
  const rows = [];
  for (const { bucket, min, max } of response.ranges) {
    // The decoder's first bucket also takes the later keys, but those are masked.
    const holds = bucketRange({ min, max: response.bidirectional ? max : (max ?? 0) });
    const row = element(
      "tr",
      {},
      element("th", { scope: "row" }, bucket),
      element("td", {}, holds),
    );
    for (const head of heads) {
      const cell = element("td", { class: "number" }, fixed(at(values, bucket, head), 2));
      shade(cell, scale, at(values, bucket, head));
      row.append(cell);
    }
    rows.push(row);
  }
  const headings = ["Bucket", "Key − query", ...heads.map((head) => `Head ${head}`)];
  return table("Learned values", headings, rows);
}

/**
 * The plots of the buckets and the bias. `grid` is the response of /bias for one head and a length.
 */
function plotsOf(info, grid, stack, whose) {
  const buckets = matrixOf(grid.buckets);
  const bias = matrixOf(grid.position_bias);
  const bucketAt = (query, key) => `bucket ${at(buckets, query, key)}`;
  const shared = {
    model: info,
    caption: [["Length", pluralize(buckets.rows, "token")]],
    rowTitle: "query",
    columnTitle: "key",
    causal: !grid.bidirectional,
    cellName: (query, key) => `Key ${key} − query ${query} = ${signed(key - query)}`,
  };
  const bucketPlot = {
    ...shared,
    title: `${STACK_NAMES[stack]} buckets`,
    matrix: buckets,
    scale: amountScale(grid.num_buckets - 1),
    scaleTitle: "Bucket",
    cellText: String,
    valueText: bucketAt,
  };
  const biasPlot = {
    ...shared,
    title: `${STACK_NAMES[stack]} bias, ${whose}`,
    matrix: bias,
    scale: signedScale(usualBias(headValues(matrixOf(grid.table), grid.ranges, 0))),
    scaleTitle: "Bias, added to the score",
    cellText: (value) => fixed(value, Math.abs(value) < 9.95 ? 1 : 0),
    valueText: (query, key) => `${bucketAt(query, key)}, bias ${fixed(at(bias, query, key))}`,
  };
  return { bucketPlot, biasPlot };
}

function summaryOf(tables) {
  const sentences = ["The bias depends on the bucket of key − query, never on the text."];
  const [numTables] = tables.table.shape;
  sentences.push(numTables === 1 ? "All layers share one table." : "Each layer has its own table.");
  if (!tables.bidirectional) sentences.push("The decoder looks back only: later keys are masked.");
  return sentences.join(" ");
}

export function biasView(info) {
  const stacks = {};
  for (const stack of info.bias_stacks) stacks[stack] = STACK_NAMES[stack];
  const maxLength = Math.min(MAX_LENGTH, info.limits.max_length);

  const stackMenu = menu("Stack", "stack");
  const layerMenu = menu("Layer", "layer");
  const headMenu = menu("Head", "head");
  const lengthField = numberField("Length", "length", { max: maxLength });
  const summary = hint();
  const title = element("span");
  const bucketMap = heatmap("Buckets", "bias_query", "bias_key");
  const biasMap = heatmap("Position bias", "bias_query", "bias_key");
  const curves = biasCurves();
  const learned = box("learned");
  stackMenu.node.hidden = info.bias_stacks.length === 1;
  layerMenu.node.hidden = true;

  const plotsFor = memoized(plotsOf);
  const showLearned = memoized((tables, layer) => {
    learned.replaceChildren(learnedValues(tables, layer));
  });
  let plots = null; // the last that came

  /** Draws the menus, the curves and the table. Returns {layer, head, whose}. */
  function drawTables(params, tables) {
    const [numTables, , numHeads] = tables.table.shape;
    const isShared = numTables === 1;
    const layer = isShared ? 0 : params.index("layer", numTables);
    const head = params.index("head", numHeads);
    layerMenu.node.hidden = isShared;
    layerMenu.show(range(numTables), layer);
    headMenu.show(range(numHeads), head);
    summary.textContent = summaryOf(tables);
    curves.draw(tables, layer, head);
    showLearned(tables, layer);
    return { layer, head, whose: isShared ? `head ${head}` : `layer ${layer}, head ${head}` };
  }

  function drawMaps(params) {
    const { rows } = plots.biasPlot.matrix;
    const query = params.index("bias_query", rows);
    const key = params.index("bias_key", rows);
    title.textContent = plots.biasPlot.title;
    bucketMap.draw(plots.bucketPlot, query, key);
    biasMap.draw(plots.biasPlot, query, key);
  }

  function draw(params) {
    const stack = stackMenu.draw(params, stacks);
    const length = params.wholeNumber("length", 1, maxLength);
    lengthField.draw(params, length);

    let request;
    let grid;
    const tables = useResponse(biasRequest({ stack }));
    if (tables) {
      const { layer, head, whose } = drawTables(params, tables);
      request = biasRequest({ stack, query_length: length, layers: layer, heads: head });
      grid = useResponse(request);
      if (grid) plots = plotsFor(info, grid, stack, whose);
    }
    if (plots) drawMaps(params);
    return { input: { stack, length }, request, isCurrent: Boolean(grid) };
  }

  const fields = [stackMenu, layerMenu, headMenu, lengthField].map((control) => control.node);
  const controls = element("section", { class: "card" }, box("controls", fields), summary);
  const axes = hint("Key − query, on a logarithmic axis. Each head has its own vertical scale.");
  const results = [
    box(
      "columns",
      card(["Buckets", bucketMap.saveControls()], bucketMap.node),
      card([title, biasMap.saveControls()], biasMap.node),
    ),
    card(["Bias against distance", axes], curves.node),
    card("What each bucket holds, and what each head has learned for it", learned),
  ];
  return { controls: [controls], results, draw };
}
