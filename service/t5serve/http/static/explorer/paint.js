// Draws a heat map with its labels and its legend on one canvas, so that the PNG is the same picture.
//
// A plot is {matrix, scale, rowLabels, columnLabels, rowTitle, columnTitle, cellText, causal}. Without labels the
// axes are numbered. With `causal`, the cells above the diagonal are hatched.

import { coloursOf, levelOf, rampOf } from "./colours.js";
import { at, range, shrink } from "./matrix.js";

const FONT = "11px system-ui, sans-serif";
const LINE = 12; // the room that one label takes across its axis
const TITLE = 18;
const LEGEND = 38;
const MAX_CELL = 52;
const MAX_LABEL = 12;

/** A pixel for each value. */
export function paintPixels(canvas, { rows, columns, values }, scale) {
  Object.assign(canvas, { width: columns, height: rows });
  const image = new ImageData(columns, rows);
  const colours = new Uint32Array(Uint8Array.from(rampOf(scale).flatMap((rgb) => [...rgb, 255])).buffer);
  const pixels = new Uint32Array(image.data.buffer);
  for (let i = 0; i < values.length; i++) pixels[i] = colours[levelOf(scale, values[i])];
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function shorten(label) {
  const characters = [...label];
  return characters.length > MAX_LABEL ? `${characters.slice(0, MAX_LABEL - 1).join("")}…` : label;
}

/** [index, text] for every label if they fit, else for round positions. */
function ticksOf(labels, count, length) {
  const cell = length / count;
  if (labels && cell >= LINE) return labels.map((label, index) => [index, shorten(label)]);
  const gap = 4 + 10 * String(count - 1).length;
  const step = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000].find((size) => size * cell >= gap) ?? 5000;
  return range(Math.ceil(count / step)).map((tick) => [tick * step, String(tick * step)]);
}

function layOut(context, { matrix, rowLabels, columnLabels, rowTitle }, width, headroom) {
  const widest = (ticks) => Math.ceil(Math.max(...ticks.map(([, text]) => context.measureText(text).width))) + 6;
  const margin = rowTitle ? TITLE : 0;
  const rowTicks = ticksOf(rowLabels, matrix.rows, width - margin - 70);
  const left = margin + widest(rowTicks);
  const room = width - left - 2;
  // Cells are square, unless that would leave the shorter axis no room for its labels.
  const square = Math.min(MAX_CELL, room / Math.max(matrix.rows, matrix.columns));
  const [cellHeight, cellWidth] = [matrix.rows, matrix.columns].map((n) => Math.min(room / n, Math.max(square, 18)));
  const [across, down] = [cellWidth * matrix.columns, cellHeight * matrix.rows];
  const columnTicks = ticksOf(columnLabels, matrix.columns, across);
  const upright = widest(columnTicks) - 4 <= cellWidth * (columnTicks[1]?.[0] ?? 1);
  const top = headroom + margin + (upright ? LINE + 4 : widest(columnTicks));
  return { left, top, across, down, room, cellWidth, cellHeight, rowTicks, columnTicks, upright };
}

function write(context, text, x, y, align, turned = false) {
  context.save();
  context.translate(x, y);
  if (turned) context.rotate(-Math.PI / 2);
  context.textAlign = align;
  context.fillText(text, 0, 0);
  context.restore();
}

function paintFuture(context, { rows }, { left, top, across, down, cellWidth, cellHeight }, theme) {
  context.save();
  context.beginPath();
  for (let row = 0; row < rows; row++) {
    context.rect(left + (row + 1) * cellWidth, top + row * cellHeight, across - (row + 1) * cellWidth, cellHeight);
  }
  context.clip();
  context.fillStyle = theme("card");
  context.fillRect(left, top, across, down);
  context.beginPath();
  for (let x = 0; x < across + down; x += 7) {
    context.moveTo(left + x, top);
    context.lineTo(left + x - down, top + down);
  }
  context.stroke();
  context.restore();
}

function paintValues(context, { matrix, scale, cellText }, { left, top, cellWidth, cellHeight }) {
  if (!cellText || Math.min(cellWidth, cellHeight) < 16) return;
  const cells = range(matrix.rows).flatMap((row) => range(matrix.columns).map((column) => [row, column]));
  const texts = cells.map((cell) => cellText(at(matrix, ...cell)));
  if (texts.some((text) => context.measureText(text).width + 3 > cellWidth)) return;
  cells.forEach(([row, column], index) => {
    context.fillStyle = coloursOf(scale, at(matrix, row, column)).ink;
    write(context, texts[index], left + (column + 0.5) * cellWidth, top + (row + 0.5) * cellHeight, "center");
  });
}

function paintLegend(context, scale, { left, top, down, room }) {
  const [y, length] = [top + down + 10, Math.min(room, 260)];
  const ramp = { rows: 1, columns: 256, values: range(256) };
  const levels = { ramp: scale.ramp, place: (level) => level / 255 };
  context.drawImage(paintPixels(document.createElement("canvas"), ramp, levels), left, y, length, 8);
  context.strokeRect(left, y, length, 8);
  for (const [value, label] of scale.ticks) {
    const place = scale.place(value);
    context.fillRect(left + place * (length - 1), y + 8, 1, 3);
    write(context, label, left + place * length, y + 19, { 0: "left", 1: "right" }[place] ?? "center");
  }
}

/** Returns where the cells lie, in CSS pixels. */
export function paint(canvas, plot, width, pixelRatio, caption) {
  const style = getComputedStyle(document.documentElement);
  const theme = (name) => style.getPropertyValue(`--${name}`);
  const context = canvas.getContext("2d");
  const headroom = caption ? 30 : 0;
  context.font = FONT;
  const layout = layOut(context, plot, width, headroom);
  const { left, top, across, down, cellWidth, cellHeight } = layout;
  const height = Math.ceil(top + down + LEGEND);

  // Resizing a canvas resets its context.
  Object.assign(canvas, { width: Math.round(width * pixelRatio), height: Math.round(height * pixelRatio) });
  context.scale(pixelRatio, pixelRatio);
  Object.assign(context, { font: FONT, textBaseline: "middle", imageSmoothingEnabled: false });
  Object.assign(context, { fillStyle: theme("card"), strokeStyle: theme("line") });
  context.fillRect(0, 0, width, height);

  const visible = shrink(plot.matrix, Math.floor(down * pixelRatio), Math.floor(across * pixelRatio));
  context.drawImage(paintPixels(document.createElement("canvas"), visible, plot.scale), left, top, across, down);
  paintValues(context, plot, layout);
  if (plot.causal) paintFuture(context, plot.matrix, layout, theme);
  context.strokeRect(left, top, across, down);

  context.fillStyle = theme(plot.rowTitle ? "ink" : "muted");
  if (caption) write(context, caption, left, 14, "left");
  for (const [row, text] of layout.rowTicks) write(context, text, left - 5, top + (row + 0.5) * cellHeight, "right");
  for (const [column, text] of layout.columnTicks) {
    const x = left + (column + 0.5) * cellWidth;
    if (layout.upright)
      write(context, text, Math.min(x, width - context.measureText(text).width / 2), top - 8, "center");
    else write(context, text, x, top - 5, "left", true);
  }

  context.fillStyle = theme("muted");
  if (plot.rowTitle) {
    write(context, plot.rowTitle, 7, top + down / 2, "center", true);
    write(context, plot.columnTitle, left + across / 2, headroom + 7, "center");
  }
  paintLegend(context, plot.scale, layout);
  return layout;
}
