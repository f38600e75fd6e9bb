// A heat map on the page: hover for a value, click or use the arrow keys to choose a cell, save it as a PNG.

import { button, element } from "../common/dom.js";
import { darkMode } from "./colours.js";
import { moved } from "./keys.js";
import { paint } from "./paint.js";
import { within } from "./state.js";

const PNG_WIDTH = 800;

/** Beside what paint.js needs, a plot has a `caption` for its PNG and `describe(row, column)`. */
export function heatmap(name, onChoose) {
  const canvas = element("canvas", { height: 0 });
  const cursor = element("div", { class: "cursor" });
  const tooltip = element("div", { class: "tooltip", hidden: true });
  const readout = element("p", { class: "readout" });
  const label = `${name}. The arrow keys choose a cell.`;
  const frame = element(
    "div",
    { class: "frame", tabindex: 0, role: "application", "aria-label": label },
    canvas,
    cursor,
  );
  let plot, layout, paintedWidth;
  let cell = [0, 0];

  function placeCursor() {
    if (!layout) return;
    // Large enough to be seen where a cell is less than a pixel.
    const [width, height] = [Math.max(layout.cellWidth, 7), Math.max(layout.cellHeight, 7)];
    Object.assign(cursor.style, {
      left: `${layout.left + (cell[1] + 0.5) * layout.cellWidth - width / 2}px`,
      top: `${layout.top + (cell[0] + 0.5) * layout.cellHeight - height / 2}px`,
      width: `${width}px`,
      height: `${height}px`,
    });
  }

  function repaint() {
    paintedWidth = frame.clientWidth;
    if (!plot || !paintedWidth) return;
    layout = paint(canvas, plot, paintedWidth, devicePixelRatio);
    tooltip.hidden = true;
    placeCursor();
  }

  function cellUnder(event) {
    if (!layout) return null;
    const box = canvas.getBoundingClientRect();
    const row = Math.floor((event.clientY - box.top - layout.top) / layout.cellHeight);
    const column = Math.floor((event.clientX - box.left - layout.left) / layout.cellWidth);
    return row >= 0 && row < plot.matrix.rows && column >= 0 && column < plot.matrix.columns ? [row, column] : null;
  }

  function hover(event) {
    const hovered = event.pointerType === "touch" ? null : cellUnder(event);
    tooltip.hidden = !hovered;
    if (!hovered) return;
    tooltip.textContent = plot.describe(...hovered);
    const furthest = document.documentElement.clientWidth - tooltip.offsetWidth - 8;
    tooltip.style.translate = `${Math.min(event.clientX + 12, furthest)}px ${event.clientY - tooltip.offsetHeight - 10}px`;
  }

  function savePng() {
    const picture = document.createElement("canvas");
    const width = Math.min(PNG_WIDTH, 480 + 20 * plot.matrix.columns);
    paint(picture, plot, width, 2, plot.caption);
    const download = `${plot.caption.replace(/[^a-z0-9]+/gi, "-").toLowerCase()}.png`;
    element("a", { href: picture.toDataURL("image/png"), download }).click();
  }

  const choose = (chosen) => chosen && onChoose(...chosen);
  frame.addEventListener("pointermove", hover);
  frame.addEventListener("pointerleave", () => (tooltip.hidden = true));
  frame.addEventListener("click", (event) => choose(cellUnder(event)));
  frame.addEventListener("keydown", (event) => choose(moved(event, cell, plot.matrix.rows, plot.matrix.columns)));
  // Only the map in use speaks to a screen reader, though several show the chosen cell.
  frame.addEventListener("focus", () => readout.setAttribute("aria-live", "polite"));
  frame.addEventListener("blur", () => readout.removeAttribute("aria-live"));
  darkMode.addEventListener("change", repaint);
  // Painting changes the frame's height, which the observer's own callback must not do.
  new ResizeObserver(() => requestAnimationFrame(() => frame.clientWidth !== paintedWidth && repaint())).observe(frame);

  return {
    node: element("figure", { class: "heatmap", "aria-label": name }, frame, readout, tooltip),
    saveButton: () => button("Save PNG", savePng, { "aria-label": `Save PNG: ${name}` }),
    show(next) {
      [plot, layout] = [next, null];
      repaint();
    },
    choose(row, column) {
      cell = [within(row, plot.matrix.rows), within(column, plot.matrix.columns)];
      readout.textContent = plot.describe(...cell);
      placeCursor();
    },
  };
}
