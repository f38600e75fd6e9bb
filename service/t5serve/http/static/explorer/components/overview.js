// Every layer and head as a small map. For a long text these are large, so they come in chunks,
// one at a time, and only for the layers that have scrolled into view.

import { box, button, element, memoized } from "../dom.js";
import { WEIGHTS, shade } from "../drawing/colours.js";
import { paintPixels } from "../drawing/renderers.js";
import { percent } from "../format.js";
import { chunkedRange, maxPool, range, yieldToBrowser } from "../matrix.js";
import { isCached, useResponse } from "../server/cache.js";
import { matrixOf } from "../server/safetensors.js";
import { redraw } from "../state.js";
import { arrowsMoveFocus, setTabStop } from "./keyboard.js";

const MAX_PIXELS = 48; // along one side of a small map
const MAX_RESPONSE_BYTES = 16 * 2 ** 20;

/**
 * The requests for every head's map: one exact request if its response is small, else 16-bit parts.
 */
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
  for (const layers of chunkedRange(numLayers, maxLayers)) {
    for (const heads of chunkedRange(numHeads, maxHeads)) {
      chunks.push(chunk(layers, heads, "bfloat16"));
    }
  }
  return chunks;
}

/**
 * A chunk's response as {small: {field: a map for each head}, summaries}, and an exact one also
 * `whole`. The full maps are let go, so `summarize(weights, layer, head)` is their last reader.
 */
async function withThumbnails(response, summarize, signal) {
  const small = {};
  const summaries = [];
  for (const field of ["attentions", "cross_attentions"].filter((name) => name in response)) {
    small[field] = [];
    for (const layer of response.requestBody.layers) {
      for (const head of response.requestBody.heads) {
        const weights = matrixOf(response[field], small[field].length);
        if (weights.values.length > MAX_PIXELS ** 2) await yieldToBrowser(signal);
        small[field].push(maxPool(weights, MAX_PIXELS, MAX_PIXELS));
        if (summarize) summaries.push(summarize(weights, layer, head));
      }
    }
  }
  if (response.requestBody.dtype === "float32") return { small, summaries, whole: response };
  return { small, summaries };
}

function thumbnail(layer, head, onPress) {
  const name = `Layer ${layer}, head ${head}`;
  const canvas = element("canvas");
  const picture = element("span", { class: "picture" }, canvas);
  const badge = element("span", { class: "badge" });
  const attributes = { class: "waiting", title: name, "aria-label": name };
  const node = button([picture, badge], onPress, attributes);
  // A browser that scaled the canvas down would drop columns, such as that of </s>.
  const show = memoized((matrix, size) => {
    node.classList.toggle("waiting", !matrix);
    if (matrix) paintPixels(canvas, maxPool(matrix, size, size), WEIGHTS);
  });
  return { layer, head, node, picture, badge, show };
}

/**
 * A grid of every head's small map. `sizes` has num_layers and num_heads. `onPress(layer, head,
 * key)` has a key only if the number on that map is a cell's.
 */
export function overview(sizes, limits, onPress) {
  const node = element("div", {
    class: "overview",
    role: "group",
    "aria-label": "Layers and heads",
  });
  const number = (index) => element("span", { "aria-hidden": "true" }, index);
  node.style.setProperty("--heads", sizes.num_heads);
  node.append(box("layer", number(""), range(sizes.num_heads).map(number)));

  let measure = null; // whose numbers are on the maps

  function pressable(layer, head) {
    const index = layer * sizes.num_heads + head;
    return thumbnail(layer, head, () => onPress(layer, head, measure?.cells?.keys[index]));
  }

  const maps = []; // layer by layer
  const rows = [];
  for (const layer of range(sizes.num_layers)) {
    const ofLayer = range(sizes.num_heads).map((head) => pressable(layer, head));
    maps.push(...ofLayer);
    rows.push(box("layer", number(layer), ...ofLayer.map((map) => map.node)));
  }
  node.append(...rows);
  const buttons = maps.map((map) => map.node);
  arrowsMoveFocus(buttons, { columns: sizes.num_heads });

  const rowsInView = new Set();
  const observer = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting) rowsInView.add(target);
      else rowsInView.delete(target);
    }
    redraw();
  });
  for (const row of rows) observer.observe(row);

  let mapSize = MAX_PIXELS;
  new ResizeObserver(([{ contentRect }]) => {
    mapSize = Math.floor(contentRect.width * Math.min(1, devicePixelRatio)) || MAX_PIXELS;
    requestAnimationFrame(redraw);
  }).observe(maps[0].picture);

  const maxBytes = Math.min(MAX_RESPONSE_BYTES, limits.max_response_bytes / 2);
  let plan = null; // {id, chunks, summaries}

  function useChunks(source) {
    if (plan?.id !== source.request.id) {
      plan = { id: source.request.id, chunks: chunksOf(source, sizes, maxBytes) };
    }
    const prepare = (response, signal) => withThumbnails(response, source.summarize, signal);
    const responses = new Map();
    for (const chunk of plan.chunks.filter(isCached)) {
      responses.set(chunk, useResponse(chunk, prepare));
    }

    const isInView = (chunk) => chunk.body.layers.some((layer) => rowsInView.has(rows[layer]));
    const isNeeded = (chunk) => source.needsAll || isInView(chunk);
    const next = plan.chunks.find((chunk) => !responses.has(chunk) && isNeeded(chunk));
    const isIdle = [...responses.values()].every(Boolean);
    if (next && isIdle) useResponse(next, prepare);
    return responses;
  }

  return {
    node,

    /**
     * Loads and draws the maps. `source` is {request, field, valuesPerHead}, or null while the
     * text's length is not known. It may have `summarize`, and `needsAll` to load the maps that are
     * out of view too.
     *
     * Once every map has come, returns {summaries, whole}: what `summarize` gave for each head, and
     * the response itself if one could hold them all.
     */
    drawMaps(source) {
      const matrices = [];
      const responses = source ? useChunks(source) : new Map();
      for (const [{ body }, response] of responses) {
        const first = body.layers[0] * sizes.num_heads + body.heads[0];
        response?.small[source.field].forEach(
          (matrix, index) => (matrices[first + index] = matrix),
        );
      }
      maps.forEach((map, index) => map.show(matrices[index], mapSize));

      if (!source || !plan.chunks.every((chunk) => responses.get(chunk))) return null;
      plan.summaries ??= plan.chunks.flatMap((chunk) => responses.get(chunk).summaries);
      return { summaries: plan.summaries, whole: responses.get(plan.chunks[0]).whole };
    },

    drawPressed(isPressed) {
      const pressed = maps.map((map) => isPressed(map.layer, map.head));
      buttons.forEach((target, index) => (target.ariaPressed = pressed[index]));
      if (!node.contains(document.activeElement)) {
        setTabStop(buttons, Math.max(0, pressed.indexOf(true)));
      }
    },

    /** Writes each head's value of a measure (see ranking.js) under its map, and rings its cell. */
    drawMeasure: memoized((newMeasure) => {
      measure = newMeasure;
      node.classList.toggle("measured", Boolean(measure));
      node.classList.toggle("ringed", Boolean(measure?.cells));
      if (!measure) return;
      maps.forEach(({ badge }, index) => {
        badge.textContent = measure.brief(measure.values[index]);
        shade(badge, measure.scale, measure.values[index]);
      });
      if (!measure.cells) return;
      const { query, keys, rows, columns } = measure.cells;
      node.style.setProperty("--down", percent((query + 0.5) / rows, 2));
      buttons.forEach((target, index) => {
        target.style.setProperty("--across", percent((keys[index] + 0.5) / columns, 2));
      });
    }),
  };
}
