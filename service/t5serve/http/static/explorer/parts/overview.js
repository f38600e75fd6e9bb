// Every layer and head as a small map. For a long text these are large, so they come in chunks,
// one at a time, and only for the layers that have scrolled into view.

import { box, button, element, memoized } from "../dom.js";
import { WEIGHTS, shade } from "../drawing/colours.js";
import { paintPixels } from "../drawing/pens.js";
import { percent } from "../format.js";
import { pause, range, shrink } from "../matrix.js";
import { ask, wasAsked } from "../server/replies.js";
import { matrixOf } from "../server/safetensors.js";
import { redraw } from "../state.js";
import { arrowsMoveFocus, setTabStop } from "./keys.js";

const MAX_PIXELS = 48; // along one side of a small map
const MAX_REPLY_BYTES = 16 * 2 ** 20;

function groupsOf(count, size) {
  const groups = [];
  for (let first = 0; first < count; first += size) {
    groups.push(range(count).slice(first, first + size));
  }
  return groups;
}

/** The requests for every head's map: one exact request if its reply is small, else 16-bit parts. */
function chunksOf({ request, valuesPerHead }, sizes, maxBytes) {
  function chunk(layers, heads, dtype) {
    const body = { ...request.body, output_attentions: true, dtype, layers, heads };
    return { id: Symbol("chunk"), path: request.path, body };
  }
  const { num_layers: numLayers, num_heads: numHeads } = sizes;
  if (4 * valuesPerHead * numLayers * numHeads <= maxBytes) {
    return [chunk(range(numLayers), range(numHeads), "float32")];
  }

  const maxHeads = Math.max(1, Math.floor(maxBytes / (2 * valuesPerHead)));
  const maxLayers = Math.max(1, Math.floor(maxHeads / numHeads));
  const chunks = [];
  for (const layers of groupsOf(numLayers, maxLayers)) {
    for (const heads of groupsOf(numHeads, maxHeads)) chunks.push(chunk(layers, heads, "bfloat16"));
  }
  return chunks;
}

/** A chunk's reply as {small: {field: a map for each head}}, and an exact one also `whole`. */
async function withSmallMaps(reply, signal) {
  const small = {};
  for (const field of ["attentions", "cross_attentions"].filter((name) => name in reply)) {
    const [numLayers, numHeads, rows, columns] = reply[field].shape;
    small[field] = [];
    for (let index = 0; index < numLayers * numHeads; index++) {
      if (rows * columns > MAX_PIXELS ** 2) await pause(signal);
      small[field].push(shrink(matrixOf(reply[field], index), MAX_PIXELS, MAX_PIXELS));
    }
  }
  if (reply.asked.dtype === "float32") return { small, whole: reply };
  return { small };
}

function smallMap(layer, head, onPress) {
  const name = `Layer ${layer}, head ${head}`;
  const canvas = element("canvas");
  const badge = element("span", { class: "badge" });
  const attributes = { class: "waiting", title: name, "aria-label": name };
  const node = button([canvas, badge], () => onPress(layer, head), attributes);
  const show = memoized((matrix) => {
    node.classList.toggle("waiting", !matrix);
    if (matrix) paintPixels(canvas, matrix, WEIGHTS);
  });
  return { layer, head, node, badge, show };
}

/** `sizes` has num_layers and num_heads. */
export function overview(sizes, limits, onPress) {
  const node = element("div", {
    class: "overview",
    role: "group",
    "aria-label": "Layers and heads",
  });
  const number = (index) => element("span", { "aria-hidden": "true" }, index);
  node.style.setProperty("--heads", sizes.num_heads);
  node.append(box("layer", number(""), range(sizes.num_heads).map(number)));

  const maps = []; // layer by layer
  const rows = [];
  for (const layer of range(sizes.num_layers)) {
    const ofLayer = range(sizes.num_heads).map((head) => smallMap(layer, head, onPress));
    maps.push(...ofLayer);
    rows.push(box("layer", number(layer), ...ofLayer.map((map) => map.node)));
  }
  node.append(...rows);
  const buttons = maps.map((map) => map.node);
  arrowsMoveFocus(buttons, sizes.num_heads);

  const rowsInView = new Set();
  const observer = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting) rowsInView.add(target);
      else rowsInView.delete(target);
    }
    redraw();
  });
  for (const row of rows) observer.observe(row);

  const maxBytes = Math.min(MAX_REPLY_BYTES, limits.max_response_bytes / 2);
  let plan = null; // {id, chunks}

  function askForChunks(source) {
    if (plan?.id !== source.request.id) {
      plan = { id: source.request.id, chunks: chunksOf(source, sizes, maxBytes) };
    }
    const replies = new Map();
    for (const chunk of plan.chunks.filter(wasAsked)) replies.set(chunk, ask(chunk, withSmallMaps));

    const isInView = (chunk) => chunk.body.layers.some((layer) => rowsInView.has(rows[layer]));
    const next = plan.chunks.find((chunk) => !replies.has(chunk) && isInView(chunk));
    const isIdle = [...replies.values()].every(Boolean);
    if (next && isIdle) ask(next, withSmallMaps);
    return replies;
  }

  return {
    node,

    /**
     * `source` is {request, field, valuesPerHead}, or null while the text's length is not known.
     * Returns the reply with every head, if one reply could hold them all.
     */
    drawMaps(source) {
      const matrices = [];
      const replies = source ? askForChunks(source) : new Map();
      for (const [{ body }, reply] of replies) {
        const first = body.layers[0] * sizes.num_heads + body.heads[0];
        reply?.small[source.field].forEach((matrix, index) => (matrices[first + index] = matrix));
      }
      maps.forEach((map, index) => map.show(matrices[index]));
      return [...replies.values()][0]?.whole;
    },

    drawPressed(isPressed) {
      const pressed = maps.map((map) => isPressed(map.layer, map.head));
      buttons.forEach((target, index) => (target.ariaPressed = pressed[index]));
      if (!node.contains(document.activeElement)) {
        setTabStop(buttons, Math.max(0, pressed.indexOf(true)));
      }
    },

    /** Writes each head's value of a measure (see ranking.js) on its map, and rings its cell. */
    drawMeasure: memoized((measure) => {
      node.classList.toggle("measured", Boolean(measure));
      node.classList.toggle("ringed", Boolean(measure?.place));
      if (!measure) return;
      maps.forEach(({ badge }, index) => {
        badge.textContent = measure.brief(measure.values[index]);
        shade(badge, measure.scale, measure.values[index]);
      });
      if (measure.place) {
        node.style.setProperty("--down", percent(measure.place.down, 2));
        node.style.setProperty("--across", percent(measure.place.across, 2));
      }
    }),
  };
}
