// One small chart for each head: its bias against the key's position relative to the query.

import { button, element, memoized, shape } from "../dom.js";
import { fixed, signed } from "../format.js";
import { absoluteQuantile, at, clamp, range } from "../matrix.js";
import { matrixOf } from "../server/safetensors.js";
import { change } from "../state.js";
import { arrowsMoveFocus } from "./keyboard.js";

const WIDTH = 260;
const HEIGHT = 124;
const AREA = { left: 40, right: 246, top: 8, bottom: 104 };

/**
 * The magnitude that most of these buckets stay under, however many cells each one fills. In T5's
 * decoder the farthest bucket is ten times the others, and fills most of a long text's map.
 */
export const usualBias = (values) => absoluteQuantile(values, 0.9);

export function headValues(table, ranges, head) {
  return ranges.map(({ bucket }) => at(table, bucket, head));
}

function horizontalAxis(first, last) {
  // Buckets widen logarithmically, so a linear axis would squeeze most of them into a sliver.
  const warp = (position) => Math.asinh(position / 2);
  const start = warp(first - 0.5);
  const length = warp(last + 0.5) - start;
  return (position) => AREA.left + ((AREA.right - AREA.left) * (warp(position) - start)) / length;
}

/**
 * One head's vertical axis. Heads share none, since a softmax sees only the differences within a
 * head.
 */
function verticalAxis(values) {
  const reach = 3 * usualBias(values);
  const smallest = Math.min(0, ...values);
  const largest = Math.max(0, ...values);
  const low = Math.max(smallest, -reach);
  const high = Math.min(largest, reach);
  function y(value) {
    const share = (clamp(value, low, high) - low) / (high - low || 1);
    return AREA.bottom - (AREA.bottom - AREA.top) * share;
  }
  const ticks = [
    [low, `${smallest < low ? "≤" : ""}${fixed(low, 1)}`],
    [high, `${largest > high ? "≥" : ""}${fixed(high, 1)}`],
  ];
  return { y, ticks };
}

function chart(response, table, head) {
  const first = -response.max_distance;
  const last = response.bidirectional ? response.max_distance : 0;
  const x = horizontalAxis(first, last);
  const { y, ticks } = verticalAxis(headValues(table, response.ranges, head));

  const points = [];
  const fromLeft = response.ranges.toSorted((a, b) => (a.min ?? first) - (b.min ?? first));
  for (const { bucket, min, max } of fromLeft) {
    const height = y(at(table, bucket, head));
    points.push(`${x((min ?? first) - 0.5)},${height}`, `${x((max ?? last) + 0.5)},${height}`);
  }

  const { left, right, top, bottom } = AREA;
  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, "aria-hidden": "true" });
  svg.append(
    shape("path", { class: "axis", d: `M${left},${y(0)}H${right}M${x(0)},${top}V${bottom}` }),
    shape("polygon", { points: [`${left},${y(0)}`, ...points, `${right},${y(0)}`].join(" ") }),
    shape("polyline", { points: points.join(" ") }),
  );
  for (const position of [first, -16, -4, 0, 4, 16, response.max_distance]) {
    if (position < first || position > last) continue;
    const place = { x: x(position), y: HEIGHT - 4, "text-anchor": "middle" };
    svg.append(shape("text", place, signed(position)));
  }
  for (const [value, label] of ticks) {
    svg.append(shape("text", { x: left - 4, y: y(value) + 3, "text-anchor": "end" }, label));
  }
  return svg;
}

export function biasCurves() {
  const node = element("div", { class: "curves", role: "group", "aria-label": "Heads" });

  const build = memoized((response, layer) => {
    const table = matrixOf(response.table, layer);
    const buttons = range(table.columns).map((head) =>
      button([`Head ${head}`, chart(response, table, head)], () => change({ head })),
    );
    arrowsMoveFocus(buttons);
    node.replaceChildren(...buttons);
    return buttons;
  });

  return {
    node,
    /** `response` is that of /bias, with every table. */
    draw(response, layer, chosenHead) {
      build(response, layer).forEach((curve, head) => (curve.ariaPressed = head === chosenHead));
    },
  };
}
