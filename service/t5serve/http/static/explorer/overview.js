// Every layer and head as a small map. Long texts make these large, so a layer is fetched once it is in view.

import { button, element } from "../common/dom.js";
import { WEIGHTS, darkMode } from "./colours.js";
import { arrowsMoveFocus, tabStop } from "./keys.js";
import { pause, range, shrink } from "./matrix.js";
import { paintPixels } from "./paint.js";
import { matrixOf } from "./safetensors.js";

const MAX_PIXELS = 48; // along one side of a small map
const MAX_REPLY_BYTES = 16 * 2 ** 20;

/** `sizes` has num_layers and num_heads. A source comes from `mapSource`. */
export function overview(sizes, limits, onPress) {
  const [numLayers, numHeads] = [sizes.num_layers, sizes.num_heads];
  const maxValues = Math.min(MAX_REPLY_BYTES, limits.max_response_bytes / 2) / 2;
  const buttons = range(numLayers).flatMap((layer) =>
    range(numHeads).map((head) => {
      const name = `Layer ${layer}, head ${head}`;
      return button(element("canvas"), () => onPress(layer, head), {
        class: "waiting",
        title: name,
        "aria-label": name,
      });
    }),
  );
  const number = (index) => element("span", { "aria-hidden": "true" }, index);
  const row = (first, cells) => element("div", { class: "layer" }, number(first), cells);
  const rows = range(numLayers).map((layer) => row(layer, buttons.slice(layer * numHeads, (layer + 1) * numHeads)));
  const grid = element("div", { class: "overview", role: "group", "aria-label": "Layers and heads" });
  const failure = element("p", { class: "error", role: "alert", hidden: true });
  grid.append(row("", range(numHeads).map(number)), ...rows);
  grid.style.setProperty("--heads", numHeads);
  arrowsMoveFocus(buttons, numHeads);

  const inView = new Set();
  const maps = new Map();
  let job;

  async function loadLayers({ source, controller }, layers) {
    const headsAtOnce = Math.max(1, Math.floor(maxValues / source.valuesPerHead));
    for (let first = 0; first < numHeads; first += headsAtOnce) {
      const heads = range(numHeads).slice(first, first + headsAtOnce);
      const tensor = await source.load(layers, heads, controller.signal);
      const targets = layers.flatMap((layer) => heads.map((head) => buttons[layer * numHeads + head]));
      for (const [index, target] of targets.entries()) {
        if (index === 0 || source.valuesPerHead > MAX_PIXELS ** 2) await pause(controller.signal);
        const small = shrink(matrixOf(tensor, index), MAX_PIXELS, MAX_PIXELS);
        maps.set(target, small);
        paintPixels(target.firstChild, small, WEIGHTS);
        target.classList.remove("waiting");
      }
    }
  }

  async function loadWhatIsInView() {
    const current = job;
    if (!current || current.running) return;
    current.running = true;
    const layersAtOnce = Math.max(1, Math.floor(maxValues / (current.source.valuesPerHead * numHeads)));
    try {
      for (let first; (first = current.missing.findIndex((layer) => inView.has(rows[layer]))) >= 0;) {
        await loadLayers(current, current.missing.splice(first, layersAtOnce));
      }
      current.running = false;
    } catch (error) {
      if (current !== job) return;
      job = null;
      Object.assign(failure, { textContent: error.message, hidden: false });
    }
  }

  const observer = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) inView[isIntersecting ? "add" : "delete"](target);
    loadWhatIsInView();
  });
  rows.forEach((layer) => observer.observe(layer));
  darkMode.addEventListener("change", () =>
    maps.forEach((map, target) => paintPixels(target.firstChild, map, WEIGHTS)),
  );

  return {
    node: element("div", {}, grid, failure),
    show(source) {
      if (job?.source.id === source.id) return;
      job?.controller.abort();
      job = { source, controller: new AbortController(), missing: range(numLayers), running: false };
      failure.hidden = true;
      buttons.forEach((target) => target.classList.add("waiting"));
      loadWhatIsInView();
    },
    press(isPressed) {
      const pressed = buttons.map((_, index) => isPressed(Math.floor(index / numHeads), index % numHeads));
      buttons.forEach((target, index) => target.setAttribute("aria-pressed", pressed[index]));
      if (!grid.contains(document.activeElement)) tabStop(buttons, Math.max(0, pressed.indexOf(true)));
    },
  };
}
