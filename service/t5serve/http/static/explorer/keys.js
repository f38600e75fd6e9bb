import { within } from "./state.js";

const STEPS = {
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
  PageUp: [-10, 0],
  PageDown: [10, 0],
  Home: [0, -Infinity],
  End: [0, Infinity],
};

/** The [row, column] that a key leads to in a grid, or null for a key that is the browser's. */
export function moved(event, [row, column], rows, columns) {
  const step = STEPS[event.key];
  if (!step || event.altKey || event.ctrlKey || event.metaKey || (rows === 1 && step[0])) return null;
  event.preventDefault();
  const stride = event.shiftKey ? 10 : 1;
  return [within(row + stride * step[0], rows), within(column + stride * step[1], columns)];
}

/** Make one of many buttons their only stop for the Tab key. */
export function tabStop(buttons, index) {
  buttons.forEach((button, other) => (button.tabIndex = other === index ? 0 : -1));
}

/** Let the arrow keys move the focus among buttons that stand in rows of `columns`. */
export function arrowsMoveFocus(buttons, columns, onMove = () => {}) {
  tabStop(buttons, 0);
  buttons.forEach((button, index) => {
    button.addEventListener("keydown", (event) => {
      const cell = moved(event, [Math.floor(index / columns), index % columns], buttons.length / columns, columns);
      if (!cell) return;
      const next = cell[0] * columns + cell[1];
      tabStop(buttons, next);
      buttons[next].focus();
      onMove(next);
    });
  });
}
