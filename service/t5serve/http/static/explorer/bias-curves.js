// One small chart for each head: its bias against the key's position relative to the query.

import { button, element, shape } from "../common/dom.js";
import { fixed, offset } from "./format.js";
import { arrowsMoveFocus } from "./keys.js";
import { at, range } from "./matrix.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [260, 124, 34, 246, 8, 104];

/** Each chart has its own vertical scale: a softmax sees only the differences within a head. */
function chart({ ranges, max_distance: reach, bidirectional }, table, head) {
  const [first, last] = [-reach, bidirectional ? reach : 0];
  // Buckets widen logarithmically, so a linear axis would squeeze most of them into a sliver.
  const warp = (position) => Math.asinh(position / 2);
  const x = (position) =>
    LEFT + ((RIGHT - LEFT) * (warp(position) - warp(first - 0.5))) / (warp(last + 0.5) - warp(first - 0.5));
  const steps = ranges.map(({ bucket, min, max }) => [
    min ?? first,
    Math.min(max ?? last, last),
    at(table, bucket, head),
  ]);
  steps.sort((a, b) => a[0] - b[0]);
  const values = steps.map((step) => step[2]);
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * (value - low)) / (high - low || 1);
  const outline = steps.map(([from, to, value]) => `${x(from - 0.5)},${y(value)} ${x(to + 0.5)},${y(value)}`).join(" ");
  const ticks = [-reach, -16, -4, 0, 4, 16, reach].filter((tick) => tick >= first && tick <= last);
  return shape(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, "aria-hidden": "true" },
    shape("path", { class: "axis", d: `M${LEFT},${y(0)}H${RIGHT}M${x(0)},${TOP}V${BOTTOM}` }),
    shape("polygon", { points: `${LEFT},${y(0)} ${outline} ${RIGHT},${y(0)}` }),
    shape("polyline", { points: outline }),
    ticks.map((tick) => shape("text", { x: x(tick), y: HEIGHT - 4, "text-anchor": "middle" }, offset(tick))),
    [low, high].map((value) => shape("text", { x: LEFT - 4, y: y(value) + 3, "text-anchor": "end" }, fixed(value, 1))),
  );
}

export function biasCurves(onChoose) {
  const node = element("div", { class: "curves", role: "group", "aria-label": "Heads" });
  let buttons = [];
  return {
    node,
    show(reply, table) {
      buttons = range(table.columns).map((head) =>
        button([`Head ${head}`, chart(reply, table, head)], () => onChoose(head)),
      );
      arrowsMoveFocus(buttons, buttons.length);
      node.replaceChildren(...buttons);
    },
    choose: (head) => buttons.forEach((curve, other) => curve.setAttribute("aria-pressed", other === head)),
  };
}
