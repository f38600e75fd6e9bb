// Moving through grids with the keyboard.

import { clamp, indexOfLargest } from "../matrix.js";
import { debounceRequests } from "../server/cache.js";

const KEY_REPEAT_PAUSE_MS = 100;

// In rows and columns.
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

/** The [row, column] that a key leads to, or null for one that leads nowhere else. */
export function cellAfterKey(event, [row, column], rows, columns) {
  if (!(event.key in STEPS) || event.altKey || event.ctrlKey || event.metaKey) return null;
  const [down, across] = STEPS[event.key];
  if (rows === 1 && down) return null;
  event.preventDefault();
  const stride = event.shiftKey ? 10 : 1;
  const newRow = clamp(row + stride * down, 0, rows - 1);
  const newColumn = clamp(column + stride * across, 0, columns - 1);
  if (newRow === row && newColumn === column) return null;
  debounceRequests(KEY_REPEAT_PAUSE_MS);
  return [newRow, newColumn];
}

/** Make one of many buttons their only stop for the Tab key. */
export function setTabStop(buttons, chosen) {
  buttons.forEach((button, index) => (button.tabIndex = index === chosen ? 0 : -1));
}

function nextInGrid(event, buttons, index, columns) {
  const cell = [Math.floor(index / columns), index % columns];
  const next = cellAfterKey(event, cell, buttons.length / columns, columns);
  return next && next[0] * columns + next[1];
}

/** Left and right follow the list. Up and down lead to the nearest button of another line. */
function nextInList(event, buttons, index) {
  const boxes = buttons.map((button) => button.getBoundingClientRect());
  const lines = [...new Set(boxes.map((box) => box.top))];
  const line = lines.indexOf(boxes[index].top);
  const next = cellAfterKey(event, [line, index], lines.length, buttons.length);
  if (!next) return null;
  const [nextLine, nextIndex] = next;
  if (nextLine === line) return nextIndex;

  const middle = (box) => box.left + box.width / 2;
  const distance = (box) => Math.abs(middle(box) - middle(boxes[index]));
  return indexOfLargest(
    boxes.map((box) => (box.top === lines[nextLine] ? -distance(box) : -Infinity)),
  );
}

/**
 * Let the arrow keys move the focus among buttons: a grid of `columns`, or else a list that wraps.
 */
export function arrowsMoveFocus(buttons, { columns, onMove } = {}) {
  const findNext = columns ? nextInGrid : nextInList;
  setTabStop(buttons, 0);
  buttons.forEach((button, index) => {
    button.addEventListener("keydown", (event) => {
      const next = findNext(event, buttons, index, columns);
      if (next === null) return;
      setTabStop(buttons, next);
      buttons[next].focus();
      onMove?.(next);
    });
  });
}
