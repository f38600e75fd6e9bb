// Lays out and draws a heat map, with its labels and its colour bar. A plot has:
//
//   matrix, scale, scaleTitle   NaN in the matrix is a cell that has no value yet
//   rowLabels, columnLabels     without them, the axes are numbered
//   pinnedColumns               those whose labels are drawn first, whole and in bold
//   rowTitle, columnTitle       both or neither
//   causal                      whether the cells above the diagonal are masked
//   cellText(value)             what is written in a cell that is large enough
//   cellName(row, column), valueText(row, column)      for the readout
//   title, model, text, caption for a saved figure: see figure.js
//
// Nothing but a cell's number is drawn over the cells, since a column can be one pixel wide.

import { bidiIsolate, ellipsize } from "../format.js";
import { at, lowerTriangle, maxPool, range } from "../matrix.js";
import { NUM_LEVELS, coloursOf } from "./colours.js";
import { widthOf } from "./renderers.js";

export const LINE = 13; // the room that one label takes across its axis
const AXIS_TITLE = 20;
const FRAME = 2; // from the cells to the outer edge of their frame
const RIGHT_MARGIN = 7; // for half of the last column's label
const TICK = 4;
const LABEL_GAP = FRAME + TICK + 4;
const MAX_CELL = 52;
const MIN_CELL_WITH_TEXT = 18;
const MIN_CURSOR = 7;
const COLOUR_BAR = { room: 56, maxWidth: 260, height: 9 };
const HATCH_SPACING = 7;
const ROUND_STEPS = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000];

// A position stands next to its tick, where a rotated ▁ would look like another tick.
const rowText = (label, index) => `${label} (${index})`;
const columnText = (label, index) => `(${index}) ${label}`;

/**
 * {index, text} for every label if they fit along `length`, else for round positions and the last.
 */
function ticksOf(labels, count, length, maxCharacters, numbered = rowText) {
  const cell = length / count;
  const labelAt = (index) => bidiIsolate(ellipsize(labels[index], maxCharacters));
  if (labels && cell >= LINE) return range(count).map((index) => ({ index, text: labelAt(index) }));

  const gap = labels ? 2 * LINE : widthOf(String(count)) + LABEL_GAP;
  const step = ROUND_STEPS.find((size) => size * cell >= gap) ?? count;
  const round = range(count).filter((index) => index % step === 0);
  if (!labels) return round.map((index) => ({ index, text: String(index) }));

  // </s> often takes much of the weight. With no label, its column would look like a border.
  const last = count - 1;
  const indices = [...round.filter((index) => (last - index) * cell >= LINE), last];
  return indices.map((index) => ({ index, text: numbered(labelAt(index), index) }));
}

/** The ticks of the pinned columns, and of the others wherever those leave room. */
function columnTicksOf({ matrix, columnLabels, pinnedColumns = [] }, length, maxCharacters) {
  const cell = length / matrix.columns;
  const pinned = pinnedColumns.map((index) => {
    const label = columnLabels[index];
    return { index, text: cell >= LINE ? label : columnText(label, index), isBold: true };
  });
  const others = ticksOf(columnLabels, matrix.columns, length, maxCharacters, columnText);
  const ticks = [];
  for (const tick of [...pinned, ...others]) {
    const isClear = ticks.every((other) => Math.abs(other.index - tick.index) * cell >= LINE);
    if (isClear) ticks.push(tick);
  }
  return ticks.sort((a, b) => a.index - b.index);
}

function widest(ticks) {
  return Math.ceil(Math.max(...ticks.map((tick) => widthOf(tick.text, tick.isBold))));
}

/** The least distance between two neighbouring ticks, in cells. */
function tickStep(ticks) {
  if (ticks.length === 1) return 1;
  return Math.min(...ticks.slice(1).map((tick, before) => tick.index - ticks[before].index));
}

/** Where everything lies in a plot that is `width` wide, and starts at `corner`. */
export function layOut(plot, width, maxCharacters, corner = { left: 0, top: 0 }) {
  const { rows, columns } = plot.matrix;
  const margin = plot.rowTitle ? AXIS_TITLE : 0;

  // The labels' width decides the cells' size, and that decides which labels fit. Two rounds do.
  let rowTicks = ticksOf(plot.rowLabels, rows, Infinity, maxCharacters);
  const roomBeside = (ticks) =>
    Math.max(1, width - margin - widest(ticks) - LABEL_GAP - RIGHT_MARGIN);
  rowTicks = ticksOf(plot.rowLabels, rows, roomBeside(rowTicks), maxCharacters);
  const room = roomBeside(rowTicks);

  // Cells are square, unless that would leave the shorter axis no room for its labels.
  const square = Math.min(MAX_CELL, room / Math.max(rows, columns));
  const cellHeight = Math.min(room / rows, Math.max(square, MIN_CELL_WITH_TEXT));
  const cellWidth = Math.min(room / columns, Math.max(square, MIN_CELL_WITH_TEXT));

  const across = cellWidth * columns;
  const columnTicks = columnTicksOf(plot, across, maxCharacters);
  const isRotated = widest(columnTicks) + 2 > cellWidth * tickStep(columnTicks);
  const left = corner.left + margin + widest(rowTicks) + LABEL_GAP;
  const top = corner.top + margin + (isRotated ? widest(columnTicks) : LINE) + LABEL_GAP;
  const grid = { left, top, width: across, height: cellHeight * rows };
  const height = Math.ceil(top + grid.height + COLOUR_BAR.room);
  const ticks = { rowTicks, columnTicks, isRotated };
  return { corner, left, top, height, room, grid, cellWidth, cellHeight, ...ticks };
}

/** How many rows and columns are drawn. Each gets at least one CSS pixel, on any screen. */
function resolutionOf({ matrix }, { grid }) {
  const rows = Math.min(matrix.rows, Math.round(grid.height));
  const columns = Math.min(matrix.columns, Math.round(grid.width));
  return [rows, columns];
}

/** What a reader must know of a map that has more cells than pixels. Else an empty string. */
export function poolingNote(plot, layout) {
  const [rows, columns] = resolutionOf(plot, layout);
  const down = Math.ceil(plot.matrix.rows / rows);
  const across = Math.ceil(plot.matrix.columns / columns);
  if (down * across === 1) return "";
  return `Each pixel shows the value farthest from 0 among up to ${down} × ${across} cells.`;
}

export function outset({ left, top, width, height }, by) {
  return { left: left - by, top: top - by, width: width + 2 * by, height: height + 2 * by };
}

function middleOf(layout, row, column) {
  const x = layout.left + (column + 0.5) * layout.cellWidth;
  const y = layout.top + (row + 0.5) * layout.cellHeight;
  return [x, y];
}

/** The box around a cell, large enough to be seen even if the cell is smaller than a pixel. */
export function cellBox(layout, row, column) {
  const [x, y] = middleOf(layout, row, column);
  const width = Math.max(layout.cellWidth, MIN_CURSOR);
  const height = Math.max(layout.cellHeight, MIN_CURSOR);
  return { left: x - width / 2, top: y - height / 2, width, height };
}

function drawCellTexts(renderer, plot, layout, theme) {
  if (!plot.cellText || Math.min(layout.cellWidth, layout.cellHeight) < MIN_CELL_WITH_TEXT) return;
  const cells = [];
  for (const row of range(plot.matrix.rows)) {
    for (const column of range(plot.causal ? row + 1 : plot.matrix.columns)) {
      const value = at(plot.matrix, row, column);
      if (!Number.isNaN(value)) cells.push({ row, column, value, text: plot.cellText(value) });
    }
  }
  if (cells.some((cell) => widthOf(cell.text) + 2 > layout.cellWidth)) return;
  for (const { row, column, value, text } of cells.filter((cell) => cell.text)) {
    const colour = coloursOf(plot.scale, value, theme).ink;
    renderer.text(text, ...middleOf(layout, row, column), { colour, align: "middle", size: 11 });
  }
}

/** Upright stripes above the diagonal. */
function drawMask(renderer, { grid, cellWidth, cellHeight }, theme) {
  let stripes = "";
  for (let x = cellWidth + HATCH_SPACING / 2; x < grid.width; x += HATCH_SPACING) {
    stripes += `M${grid.left + x},${grid.top}v${Math.floor(x / cellWidth) * cellHeight}`;
  }
  renderer.path(stripes, { stroke: theme.line });
}

function drawAxes(renderer, plot, layout, theme) {
  const { corner, grid } = layout;
  const colour = plot.rowTitle ? theme.ink : theme.muted;
  let ticks = "";
  for (const { index, text } of layout.rowTicks) {
    const [, y] = middleOf(layout, index, 0);
    ticks += `M${grid.left - FRAME},${y}h${-TICK}`;
    renderer.text(text, grid.left - LABEL_GAP + 1, y, { colour, align: "end" });
  }
  for (const { index, text, isBold } of layout.columnTicks) {
    const [x] = middleOf(layout, 0, index);
    ticks += `M${x},${grid.top - FRAME}v${-TICK}`;
    const furthest = grid.left + layout.room - widthOf(text, isBold) / 2;
    const style = { colour, isBold };
    if (layout.isRotated) {
      renderer.text(text, x, grid.top - LABEL_GAP + 1, { ...style, isRotated: true });
    } else renderer.text(text, Math.min(x, furthest), grid.top - 13, { ...style, align: "middle" });
  }
  renderer.path(ticks, { stroke: theme.muted });
  if (!plot.rowTitle) return;
  const style = { colour: theme.muted, align: "middle" };
  renderer.text(plot.rowTitle, corner.left + 7, grid.top + grid.height / 2, {
    ...style,
    isRotated: true,
  });
  renderer.text(plot.columnTitle, grid.left + grid.width / 2, corner.top + 7, style);
}

function drawColourBar(renderer, plot, { corner, grid, room }, theme) {
  const top = grid.top + grid.height + 24;
  const width = Math.min(room, COLOUR_BAR.maxWidth);
  const bar = { left: grid.left, top, width, height: COLOUR_BAR.height };
  const levels = { rows: 1, columns: NUM_LEVELS, values: Float32Array.from(range(NUM_LEVELS)) };
  const byLevel = { colormap: plot.scale.colormap, normalize: (level) => level / (NUM_LEVELS - 1) };
  const colour = theme.muted;
  const title = plot.causal ? `${plot.scaleTitle}. Striped: masked` : plot.scaleTitle;
  const furthest = Math.max(corner.left, bar.left + room - widthOf(title)); // on a phone
  renderer.text(title, Math.min(bar.left, furthest), top - 10, { colour });
  renderer.cells(levels, byLevel, theme, bar);
  renderer.rectangle(outset(bar, 0.5), { stroke: theme.line });

  for (const [value, label] of plot.scale.ticks) {
    const position = plot.scale.normalize(value);
    const x = bar.left + position * width;
    const align = { 0: "start", 1: "end" }[position] ?? "middle";
    renderer.path(`M${x},${top + bar.height}v3`, { stroke: colour });
    renderer.text(label, x, top + bar.height + 12, { colour, align });
  }
}

export function drawPlot(renderer, plot, layout, theme) {
  const { matrix, causal, scale } = plot;
  if (causal) drawMask(renderer, layout, theme);
  if (matrix.values.includes(NaN)) renderer.rectangle(layout.grid, { fill: theme.line });
  const pooled = maxPool(causal ? lowerTriangle(matrix) : matrix, ...resolutionOf(plot, layout));
  renderer.cells(pooled, scale, theme, layout.grid);
  renderer.rectangle(outset(layout.grid, FRAME - 0.5), { stroke: theme.line });
  drawCellTexts(renderer, plot, layout, theme);
  drawAxes(renderer, plot, layout, theme);
  drawColourBar(renderer, plot, layout, theme);
}
