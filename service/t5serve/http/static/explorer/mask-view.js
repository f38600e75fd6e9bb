// Switch heads off, and compare each token's encoding with the whole model's.

import { button, element, table } from "../common/dom.js";
import { counted, fixed, percent } from "./format.js";
import { dot, range, rowOf } from "./matrix.js";
import { overview } from "./overview.js";
import { card, columns, hint } from "./parts.js";
import { attentionRequest, encodeRequest, latest, mapSource } from "./requests.js";
import { matrixOf } from "./safetensors.js";
import { change, state } from "./state.js";
import { isUnknown } from "./tokens.js";

const switchedOff = () => new Set(state.off.split("_").filter(Boolean));

function toggle(layer, head) {
  const off = switchedOff();
  if (!off.delete(`${layer}.${head}`)) off.add(`${layer}.${head}`);
  change({ off: [...off].join("_") });
}

function movement(before, after) {
  const difference = after.map((value, index) => value - before[index]);
  const length = (vector) => Math.sqrt(dot(vector, vector));
  return {
    distance: length(difference) / length(before),
    cosine: dot(before, after) / (length(before) * length(after)),
  };
}

function movementTable(tokens, movements) {
  const longest = Math.max(0.05, ...movements.map(({ distance }) => distance));
  const rows = movements.map(({ distance, cosine }, index) => {
    const bar = element("div", { class: "bar" });
    bar.style.width = percent(distance / longest, 1);
    const token = element(
      "th",
      { scope: "row" },
      element("span", { class: isUnknown(tokens[index]) && "unknown" }, tokens[index]),
    );
    const numbers = [percent(distance, 1), fixed(cosine, 4)].map((text) => element("td", { class: "number" }, text));
    return element("tr", {}, token, element("td", { class: "track" }, bar), numbers);
  });
  return table("Movement of each token", ["Token", "", "Moved", "Cosine"], rows);
}

export function maskView(info) {
  const heads = overview(info, info.limits, toggle);
  const reset = button("Switch all on", () => change({ off: "" }));
  const [title, moves] = [element("span", { role: "status" }), element("div", { class: "movements" })];
  const [loadWhole, loadMasked] = [latest(), latest()];
  heads.node.classList.add("switches");

  function headMask() {
    const off = switchedOff();
    return range(info.num_layers).map((layer) =>
      range(info.num_heads).map((head) => Number(!off.has(`${layer}.${head}`))),
    );
  }

  const numOff = () =>
    headMask()
      .flat()
      .filter((factor) => factor === 0).length;
  const request = () => encodeRequest(numOff() ? { head_mask: headMask() } : {});

  async function update() {
    const [mask, count] = [headMask(), numOff()];
    heads.press((layer, head) => mask[layer][head] === 0);
    const [whole, masked] = await Promise.all([loadWhole(encodeRequest({})), count && loadMasked(request())]);
    if (String(mask) !== String(headMask())) return; // with every head back on, no newer request has aborted this one
    const [before, after] = [matrixOf(whole.encoding), matrixOf((masked || whole).encoding)];
    const movements = range(before.rows).map((token) => movement(rowOf(before, token), rowOf(after, token)));
    const mean = movements.reduce((sum, { distance }) => sum + distance, 0) / movements.length;
    title.textContent = count
      ? `${counted(count, "head")} off: tokens move ${percent(mean, 1)} on average`
      : "Every head is on";
    moves.replaceChildren(movementTable(whole.tokens, movements));
    heads.show(mapSource(attentionRequest, "attentions", whole.tokens.length ** 2));
  }

  const results = columns(
    card(
      ["Choose heads to switch off", reset],
      hint("Layers down, heads across. The maps are those of the whole model."),
      heads.node,
    ),
    card(title, hint("How far each token's final encoding moves, as a share of its length with every head on."), moves),
  );
  return { results, request, update };
}
