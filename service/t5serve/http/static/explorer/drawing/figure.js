// Saves a plot as a figure that stands on its own: always light, large enough for its labels, and
// with a caption that says where it came from.
//
// For that a plot has a `title`, the `model` (the response of /info), and the entries of its
// `caption` (see caption.js). If it is about a `text`, the file's name has that text's first words.

import { download, element } from "../dom.js";
import { bidiIsolate, digestOf } from "../format.js";
import { clamp } from "../matrix.js";
import { modelEntries } from "./caption.js";
import { LIGHT } from "./colours.js";
import { LINE, cellBox, drawPlot, layOut, outset, poolingNote } from "./plot.js";
import { canvasRenderer, svgRenderer, widthOf } from "./renderers.js";

const MARGIN = 16;
const TITLE_ROOM = 30;
const CAPTION_LINE = 17;
const MAX_LABEL_CHARACTERS = 20;
const LABEL_ROOM = 200;
const MAX_LABELLED_TOKENS = 100; // more would be too small to read on a printed page
const PNG_PIXEL_RATIO = 3;

/** Breaks a text into lines: at spaces, or anywhere in a script that has none. */
function wrap(text, width) {
  const lines = [];
  let line = "";
  for (const character of text) {
    if (widthOf(line + character) > width) {
      const end = line.lastIndexOf(" ") + 1 || line.length;
      lines.push(line.slice(0, end));
      line = line.slice(end);
    }
    line += character;
  }
  return [...lines, line];
}

function captionOf(plot, mark) {
  const entries = [...modelEntries(plot.model), ...plot.caption];
  const pooling = poolingNote(plot, layoutOf(plot));
  if (pooling) entries.push(["Note", pooling]);
  if (mark) entries.push(["Marked", mark.readout]);
  return entries;
}

function widthFor({ matrix, rowLabels }) {
  const count = Math.max(matrix.rows, matrix.columns);
  if (!rowLabels || count > MAX_LABELLED_TOKENS) return 800;
  return clamp(LABEL_ROOM + 28 * count, 520, Math.max(800, LABEL_ROOM + LINE * count));
}

function layoutOf(plot) {
  const corner = { left: MARGIN, top: MARGIN + TITLE_ROOM };
  return layOut(plot, widthFor(plot), MAX_LABEL_CHARACTERS, corner);
}

/**
 * Draws the whole figure. `makeRenderer(width, height)` is called once the size is known. Returns
 * that renderer. `mark` is {cell, readout}, or null for a figure with no mark.
 */
function drawFigure(makeRenderer, plot, mark) {
  const innerWidth = widthFor(plot);
  const layout = layoutOf(plot);
  const caption = captionOf(plot, mark);
  const nameWidth = Math.ceil(Math.max(...caption.map(([name]) => widthOf(name)))) + 12;
  const lines = [];
  for (const [name, text] of caption) {
    // A sentence that has isolated its own tokens reads from left to right as a whole.
    const isolate = text.includes("\u2068") ? String : bidiIsolate;
    wrap(text, innerWidth - nameWidth).forEach((line, index) => {
      lines.push({ name: index === 0 ? name : "", text: isolate(line) });
    });
  }

  const width = innerWidth + 2 * MARGIN;
  const height = layout.height + lines.length * CAPTION_LINE + MARGIN;
  const renderer = makeRenderer(width, height);
  renderer.rectangle({ left: 0, top: 0, width, height }, { fill: LIGHT.ground });
  renderer.text(plot.title, MARGIN, MARGIN + 8, { colour: LIGHT.ink, size: 15, isBold: true });
  drawPlot(renderer, plot, layout, LIGHT);
  if (mark) {
    const around = outset(cellBox(layout, ...mark.cell), 1);
    renderer.rectangle(around, { stroke: LIGHT.mark, strokeWidth: 2 });
  }
  lines.forEach(({ name, text }, index) => {
    const y = layout.height + (index + 0.7) * CAPTION_LINE;
    if (name) renderer.text(name, MARGIN, y, { colour: LIGHT.muted });
    renderer.text(text, MARGIN + nameWidth, y, { colour: LIGHT.ink });
  });
  return renderer;
}

/**
 * A figure's file name. It ends in a digest of the caption, so it differs whenever the figure does.
 */
function fileName(plot, mark) {
  const opening = [...(plot.text ?? "")].slice(0, 24).join("");
  const digest = digestOf(JSON.stringify(captionOf(plot, mark)));
  const words = `${plot.model.name} ${plot.title} ${opening} ${digest}`;
  return words.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-");
}

export function saveSvg(plot, mark) {
  const text = drawFigure(svgRenderer, plot, mark).finish();
  download(`${fileName(plot, mark)}.svg`, new Blob([text], { type: "image/svg+xml" }));
}

export function savePng(plot, mark) {
  const canvas = element("canvas");
  const makeRenderer = (width, height) => canvasRenderer(canvas, width, height, PNG_PIXEL_RATIO);
  drawFigure(makeRenderer, plot, mark);
  canvas.toBlob((blob) => download(`${fileName(plot, mark)}.png`, blob));
}
