// How far each token's encoding moves between two responses of /encode.

import { box, element, table } from "../dom.js";
import { fixed, named, percent } from "../format.js";
import { isUnknown, sourceLabels } from "../labels.js";
import { dot, indexOfLargest, rowOf } from "../matrix.js";
import { matrixOf } from "../server/safetensors.js";

const NUM_NAMED = 3;
const MIN_FULL_BAR = 0.05; // or the slightest movement would fill the track

const lengthOf = (vector) => Math.sqrt(dot(vector, vector));

/** {label, name, isUnknown, distance, cosine} for each token. */
export function movementsOf(whole, masked) {
  const labels = sourceLabels(whole);
  return labels.map((label, index) => {
    const before = rowOf(matrixOf(whole.encoding), index);
    const after = rowOf(matrixOf(masked.encoding), index);
    const difference = after.map((value, channel) => value - before[channel]);
    return {
      label,
      name: named(labels, index),
      isUnknown: isUnknown(whole.tokens[index]),
      distance: lengthOf(difference) / lengthOf(before),
      cosine: dot(before, after) / (lengthOf(before) * lengthOf(after)),
    };
  });
}

export function meanDistance(movements) {
  return movements.reduce((sum, { distance }) => sum + distance, 0) / movements.length;
}

export function movedMost(movements) {
  const furthest = movements.toSorted((a, b) => b.distance - a.distance).slice(0, NUM_NAMED);
  const names = furthest.map(({ name, distance }) => `${name} by ${percent(distance, 1)}`);
  return `Moved most: ${names.join(", ")}`;
}

export function movementTable(movements) {
  const distances = movements.map(({ distance }) => distance);
  const fullBar = Math.max(MIN_FULL_BAR, ...distances);
  const furthest = indexOfLargest(distances);
  const rows = movements.map((movement, index) => {
    const token = element("bdi", { class: movement.isUnknown && "unknown" }, movement.label);
    const bar = box("bar");
    bar.style.width = percent(movement.distance / fullBar, 1);
    const cells = [
      element("th", { scope: "row" }, token),
      element("td", { class: "track" }, bar),
      element("td", { class: "number" }, percent(movement.distance, 1)),
      element("td", { class: "number" }, fixed(movement.cosine, 4)),
    ];
    return element("tr", { "data-reveal": index === furthest }, cells);
  });
  return table("Movement of each token", ["Token", "", "Moved", "Cosine"], rows);
}
