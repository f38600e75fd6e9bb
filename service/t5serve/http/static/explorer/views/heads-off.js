// Switch heads off, and compare the encodings and the prediction with the whole model's.

import { menu, sourceControls, targetControls } from "../components/controls.js";
import { meanDistance, movedMost, movementTable, movementsOf } from "../components/movements.js";
import { overview } from "../components/overview.js";
import { comparisonOf } from "../components/prediction.js";
import { noteTruncation } from "../components/tokens.js";
import { box, button, card, element, hint, memoized } from "../dom.js";
import { percent, pluralize } from "../format.js";
import { range } from "../matrix.js";
import { useResponse } from "../server/cache.js";
import * as requests from "../server/requests.js";
import { change } from "../state.js";
import { decoderMaps } from "./decoder.js";

const NO_DECODER =
  "This server has no decoder, so the target and the decoder's heads are left out.";

/** Each attention whose heads can be off: its name in the state, and its field in a request. */
function attentionsOf(info) {
  const encoder = { title: "Encoder", name: "off", field: "head_mask", sizes: info };
  if (!info.decoder) return { encoder };
  const sizes = info.decoder;
  return {
    encoder,
    masked: { title: "Decoder, masked", name: "masked_off", field: "decoder_head_mask", sizes },
    cross: { title: "Decoder, cross", name: "cross_off", field: "cross_attn_head_mask", sizes },
  };
}

/** A head mask for the API, [layers][heads]. */
function maskOf(off, sizes) {
  const factor = (layer, head) => (off.has(`${layer}.${head}`) ? 0 : 1);
  const ofLayer = (layer) => range(sizes.num_heads).map((head) => factor(layer, head));
  return range(sizes.num_layers).map(ofLayer);
}

/** One attention's small maps, each of which switches its head. */
function headToggles({ name, field, sizes }, limits) {
  let off = new Set();

  function toggle(layer, head) {
    const wasOff = off.delete(`${layer}.${head}`);
    if (!wasOff) off.add(`${layer}.${head}`);
    change({ [name]: [...off].join("_") });
  }

  const heads = overview(sizes, limits, toggle);
  heads.node.classList.add("switches");
  return {
    node: heads.node,
    drawMaps: heads.drawMaps,
    /** Adds its mask to `masks`, and returns how many heads are off. */
    draw(params, masks) {
      off = params.heads(name, sizes);
      heads.drawPressed((layer, head) => off.has(`${layer}.${head}`));
      if (off.size) masks[field] = maskOf(off, sizes);
      return off.size;
    },
  };
}

export function headsOffView(info) {
  const boards = {};
  const boardTitles = {};
  for (const [kind, attention] of Object.entries(attentionsOf(info))) {
    boards[kind] = headToggles(attention, info.limits);
    boardTitles[kind] = attention.title;
  }
  const source = sourceControls(info);
  const target = info.decoder && targetControls(info);
  const boardMenu = menu("Heads of", "switches");
  const count = element("span");
  const reset = button("Switch all on", () => change({ off: "", masked_off: "", cross_off: "" }));
  const boardHolder = element("div");
  const title = element("span", { role: "status" });
  const most = element("p", { class: "verdict" });
  const movements = box("movements");
  const comparison = box("comparison");
  boardMenu.node.hidden = !info.decoder;

  const showBoard = memoized((board) => boardHolder.replaceChildren(board.node));

  const showMovements = memoized((whole, masked) => {
    const moved = movementsOf(whole, masked);
    const isMasked = Boolean(masked.requestBody.head_mask);
    const mean = percent(meanDistance(moved), 1);
    title.textContent = isMasked ? `Tokens move ${mean} on average` : "Every encoder head is on";
    most.textContent = isMasked ? movedMost(moved) : "";
    movements.replaceChildren(movementTable(moved));
  });

  const showComparison = memoized((whole, masked) => {
    comparison.replaceChildren(...comparisonOf(whole, masked));
  });

  /**
   * Draws how far the tokens move. Returns a view's fields, and the source of the encoder's `maps`.
   */
  function drawEncoder(params, headMask) {
    const input = requests.encoderInput(params, info);
    const request = requests.encodeRequest({ ...input, head_mask: headMask });
    const whole = useResponse(requests.encodeRequest(input));
    const masked = useResponse(request);
    if (!whole) return { input, request, isCurrent: false, maps: null };
    noteTruncation(whole, params);
    if (masked) showMovements(whole, masked);
    const valuesPerHead = whole.tokens.length ** 2;
    const maps = { request: requests.pooledRequest(input), field: "attentions", valuesPerHead };
    return { input, request, isCurrent: Boolean(masked), maps };
  }

  /** Draws the two predictions. Returns a view's fields, and the source of one `kind` of `maps`. */
  function drawDecoder(params, masks, kind) {
    const input = requests.decoderInput(params, info);
    target.draw(params, input);
    const request = requests.predictionRequest({ ...input, ...masks });
    const whole = useResponse(requests.predictionRequest(input));
    const masked = useResponse(request);
    if (!whole) return { input, request, isCurrent: false, maps: null };
    if (masked) showComparison(whole, masked);
    return { input, request, isCurrent: Boolean(masked), maps: decoderMaps(input, whole, kind) };
  }

  function draw(params) {
    source.draw(params);
    if (!info.decoder) params.ignore(["target", "masked_off", "cross_off"], NO_DECODER);
    const masks = {};
    let numOff = 0;
    for (const board of Object.values(boards)) numOff += board.draw(params, masks);
    count.textContent = `${pluralize(numOff, "head")} off`;

    const kind = boardMenu.draw(params, boardTitles);
    const encoder = drawEncoder(params, masks.head_mask);
    const decoder = info.decoder ? drawDecoder(params, masks, kind) : encoder;
    const { request, maps } = kind === "encoder" ? encoder : decoder;
    showBoard(boards[kind]);
    boards[kind].drawMaps(maps);
    const input = { ...decoder.input, ...masks };
    return { input, request, isCurrent: encoder.isCurrent && decoder.isCurrent };
  }

  const boardHint = hint("Layers down, heads across. The maps are those of the whole model.");
  const boardCard = card("Choose heads to switch off", boardHint, boardHolder);
  const movementHint = hint("How far each token's final encoding moves, as a share of its length.");
  const results = [box("columns", boardCard, card(title, most, movementHint, movements))];
  const controls = [source.node, box("controls toolbar", boardMenu.node, count, reset)];
  if (info.decoder) {
    results.push(card("The prediction, and its alternatives", comparison));
    controls.splice(1, 0, target.node);
  }
  return { controls, results, draw };
}
