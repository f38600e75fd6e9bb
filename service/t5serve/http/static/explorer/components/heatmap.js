// A plot on the page: hover for a value, and click or use the arrow keys to choose a cell.

import { box, button, element, hint, memoized } from "../dom.js";
import { WEIGHTS, pageTheme } from "../drawing/colours.js";
import { savePng, saveSvg } from "../drawing/figure.js";
import { cellBox, drawPlot, layOut, poolingNote } from "../drawing/plot.js";
import { canvasRenderer } from "../drawing/renderers.js";
import { briefWeight, named, weight } from "../format.js";
import { at } from "../matrix.js";
import { adjust, change, redraw, state, valueOf } from "../state.js";
import { cellAfterKey } from "./keyboard.js";

const MAX_LABEL_CHARACTERS = 12;

/** The fields of a plot (see plot.js) that all attention weights share. */
export function weightsPlot(matrix, rowLabels, columnLabels) {
  return {
    matrix,
    rowLabels,
    columnLabels,
    scale: WEIGHTS,
    scaleTitle: "Attention weight (square-root scale)",
    cellText: (value) => (value < 0.095 ? "" : briefWeight(value)),
    cellName: (row, column) => `${named(rowLabels, row)} → ${named(columnLabels, column)}`,
    valueText: (row, column) => weight(at(matrix, row, column)),
  };
}

function describe(plot, row, column) {
  const isMasked = plot.causal && column > row;
  const value = isMasked ? "masked, since the key comes later" : plot.valueText(row, column);
  return `${plot.cellName(row, column)}: ${value}`;
}

/** Whether a figure marks its cell. While no column is chosen, the page picks the cell itself. */
export const isMarked = (columnName) => valueOf(columnName) !== "" && state.mark !== "false";

/** An interactive map. `rowName` and `columnName` are the state's names for its chosen cell. */
export function heatmap(name, rowName = "query", columnName = "key") {
  const canvas = element("canvas", { height: 0 });
  const cursor = box("cursor");
  const tooltip = element("div", { class: "tooltip", hidden: true });
  const readout = element("p", { class: "readout" });
  const pooling = hint();
  const label = `${name}. The arrow keys choose a cell.`;
  const attributes = { class: "frame", tabindex: 0, role: "application", "aria-label": label };
  const frame = element("div", attributes, canvas, cursor);
  let shown = null; // {plot, layout, cell}

  const paint = memoized((plot, width, pixelRatio) => {
    const layout = layOut(plot, width, MAX_LABEL_CHARACTERS);
    drawPlot(canvasRenderer(canvas, width, layout.height, pixelRatio), plot, layout, pageTheme());
    canvas.style.width = `${canvas.width / pixelRatio}px`; // or the browser would resample it
    pooling.textContent = poolingNote(plot, layout);
    tooltip.hidden = true;
    return layout;
  });

  function cellUnder(event) {
    const { plot, layout } = shown;
    const corner = canvas.getBoundingClientRect();
    const row = Math.floor((event.clientY - corner.top - layout.top) / layout.cellHeight);
    const column = Math.floor((event.clientX - corner.left - layout.left) / layout.cellWidth);
    const { rows, columns } = plot.matrix;
    const isInside = row >= 0 && row < rows && column >= 0 && column < columns;
    return isInside ? [row, column] : null;
  }

  function hover(event) {
    const cell = event.pointerType !== "touch" && cellUnder(event);
    tooltip.hidden = !cell;
    if (!cell) return;
    tooltip.textContent = describe(shown.plot, ...cell);
    const furthest = document.documentElement.clientWidth - tooltip.offsetWidth - 8;
    const left = Math.min(event.clientX + 12, furthest);
    const top = event.clientY - tooltip.offsetHeight - 10;
    tooltip.style.translate = `${left}px ${top}px`;
  }

  const choosing = ([row, column]) => ({ [rowName]: row, [columnName]: column, mark: true });

  function click(event) {
    const cell = cellUnder(event);
    if (cell) change(choosing(cell));
  }

  function press(event) {
    const cell = cellAfterKey(event, shown.cell, shown.plot.matrix.rows, shown.plot.matrix.columns);
    if (cell) adjust(choosing(cell));
  }

  const markBox = element("input", {
    type: "checkbox",
    "aria-label": `Mark the cell: ${name}`,
    onchange: () => change(markBox.checked ? choosing(shown.cell) : { mark: false }),
  });

  function saveButton(format, save) {
    function onclick() {
      const { plot, cell } = shown;
      save(plot, markBox.checked ? { cell, readout: describe(plot, ...cell) } : null);
    }
    const text = `Save ${format}`;
    return button(text, onclick, { class: "save", "aria-label": `${text}: ${name}` });
  }

  frame.addEventListener("pointermove", hover);
  frame.addEventListener("pointerleave", () => (tooltip.hidden = true));
  frame.addEventListener("click", click);
  frame.addEventListener("keydown", press);
  // Only the map in use speaks to a screen reader, though several show the chosen cell.
  frame.addEventListener("focus", () => (readout.ariaLive = "polite"));
  frame.addEventListener("blur", () => (readout.ariaLive = null));
  // Painting changes the frame's height, which the observer's own callback must not do.
  const frameWidth = () => Math.floor(frame.getBoundingClientRect().width);
  const redrawOnNewWidth = memoized(() => requestAnimationFrame(redraw));
  new ResizeObserver(() => redrawOnNewWidth(frameWidth())).observe(frame);

  return {
    node: element("figure", { "aria-label": name }, frame, pooling, readout, tooltip),
    saveControls() {
      const title = "Frame the chosen cell in a saved figure, and give its value in the caption.";
      const mark = element("label", { title }, markBox, "Mark the cell");
      return box("controls", mark, saveButton("SVG", saveSvg), saveButton("PNG", savePng));
    },
    draw(plot, row, column) {
      const layout = paint(plot, frameWidth(), devicePixelRatio);
      shown = { plot, layout, cell: [row, column] };
      markBox.checked = isMarked(columnName);
      readout.textContent = describe(plot, row, column);
      for (const [side, pixels] of Object.entries(cellBox(layout, row, column))) {
        cursor.style[side] = `${pixels}px`;
      }
    },
  };
}
