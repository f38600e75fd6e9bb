import { element, table } from "../common/dom.js";
import { biasCurves } from "./bias-curves.js";
import { countScale, darkMode, shade, signedScale } from "./colours.js";
import { fixed, offset, span } from "./format.js";
import { heatmap } from "./heatmap.js";
import { at, range, usualMagnitude } from "./matrix.js";
import { card, columns, hint, menu } from "./parts.js";
import { biasRequest, latest } from "./requests.js";
import { matrixOf } from "./safetensors.js";
import { change, state, within } from "./state.js";

const MAX_LENGTH = 1024;
const numbered = (count) => range(count).map((index) => [index, index]);

function learnedValues(ranges, values) {
  const scale = signedScale(usualMagnitude(values));
  const rows = ranges.map((bucket) => {
    const cells = range(values.columns).map((head) => {
      const cell = element("td", { class: "number" }, fixed(at(values, bucket.bucket, head), 2));
      shade(cell, scale, at(values, bucket.bucket, head));
      return cell;
    });
    return element("tr", {}, element("th", { scope: "row" }, bucket.bucket), element("td", {}, span(bucket)), cells);
  });
  return table(
    "Learned values",
    ["Bucket", "Key − query", ...range(values.columns).map((head) => `Head ${head}`)],
    rows,
  );
}

export function biasView(info) {
  const chooseCell = (query, key) => change({ query, key });
  const [bucketMap, biasMap] = [heatmap("Buckets", chooseCell), heatmap("Position bias", chooseCell)];
  const curves = biasCurves((head) => change({ head }));
  const stackMenu = menu("Stack", "stack", [
    ["encoder", "Encoder"],
    ["decoder", "Decoder"],
  ]);
  const [layerMenu, headMenu] = [menu("Layer", "layer"), menu("Head", "head")];
  const maxLength = Math.min(MAX_LENGTH, info.limits.max_length);
  const fit = (length) => within(length - 1, maxLength) + 1;
  const onchange = () => change({ length: fit(Math.round(Number(lengthField.value))) });
  const lengthField = element("input", { type: "number", min: 1, max: maxLength, onchange });
  const [title, summary, values] = [element("span"), hint(), element("div", { class: "learned" })];
  const [loadTables, loadGrid] = [latest(), latest()];
  const stack = () => (state.stack === "decoder" ? "decoder" : "encoder");
  // Only the tables tell how many layers have one of their own, and how many heads the decoder has.
  let [numTables, numHeads] = [1, info.num_heads];
  let shown = {};
  layerMenu.node.hidden = true;

  function request() {
    const layer = numTables > 1 && { layers: within(state.layer, numTables) };
    return biasRequest({
      stack: stack(),
      query_length: fit(state.length),
      ...layer,
      heads: within(state.head, numHeads),
    });
  }

  function showGrid(grid, layer, head) {
    const [buckets, bias] = [matrixOf(grid.buckets), matrixOf(grid.position_bias)];
    const cell = (query, key) =>
      `Key ${key} − query ${query} = ${offset(key - query)}: bucket ${at(buckets, query, key)}`;
    const labels = range(buckets.rows).map(String);
    const axes = { rowLabels: labels, columnLabels: labels, rowTitle: "query", columnTitle: "key" };
    const whose = numTables > 1 ? `layer ${layer}, head ${head}` : `head ${head}`;
    title.textContent = `Bias of ${whose}`;
    bucketMap.show({
      ...axes,
      matrix: buckets,
      scale: countScale(grid.num_buckets),
      caption: `${info.name}, ${stack()} buckets`,
      cellText: String,
      describe: cell,
    });
    biasMap.show({
      ...axes,
      matrix: bias,
      scale: signedScale(usualMagnitude(bias)),
      caption: `${info.name}, ${stack()} bias, ${whose}`,
      causal: !grid.bidirectional,
      cellText: (value) => fixed(value, Math.abs(value) < 9.95 ? 1 : 0),
      describe: (query, key) => `${cell(query, key)}, bias ${fixed(at(bias, query, key))}`,
    });
  }

  async function update() {
    stackMenu.show(stack());
    lengthField.value = fit(state.length);
    const tables = await loadTables(biasRequest({ stack: stack() }));
    [numTables, , numHeads] = tables.table.shape;
    const [layer, head] = [within(state.layer, numTables), within(state.head, numHeads)];
    layerMenu.node.hidden = numTables === 1;
    layerMenu.show(layer, numbered(numTables));
    headMenu.show(head, numbered(numHeads));
    const grid = await loadGrid(request());

    if (tables !== shown.tables || layer !== shown.layer || darkMode.matches !== shown.dark) {
      const sharing = numTables === 1 ? "All layers share one table." : "Each layer has its own table.";
      const future = tables.bidirectional ? "" : " The decoder looks back only: later keys are masked.";
      summary.textContent = `The bias depends on the bucket of key − query, never on the text. ${sharing}${future}`;
      curves.show(tables, matrixOf(tables.table, layer));
      values.replaceChildren(learnedValues(tables.ranges, matrixOf(tables.table, layer)));
    }
    if (grid !== shown.grid) showGrid(grid, layer, head);
    shown = { tables, layer, grid, dark: darkMode.matches };
    curves.choose(head);
    for (const map of [bucketMap, biasMap]) map.choose(state.query, state.key);
  }

  const fields = [stackMenu.node, layerMenu.node, headMenu.node, element("label", {}, "Length", lengthField)];
  const controls = element("section", { class: "card" }, element("div", { class: "controls" }, fields), summary);
  const results = [
    columns(
      card(["Buckets", bucketMap.saveButton()], bucketMap.node),
      card([title, biasMap.saveButton()], biasMap.node),
    ),
    card(
      ["Bias against distance", hint("Key − query, on a logarithmic axis. Each head has its own vertical scale.")],
      curves.node,
    ),
    card("What each bucket holds, and what each head has learned for it", values),
  ];
  return { controls, results, request, update, ignoresText: true };
}
