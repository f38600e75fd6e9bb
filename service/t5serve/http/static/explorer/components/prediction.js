// What the decoder gave, and what else it held likely.

import { box, element, table } from "../dom.js";
import { WEIGHTS, shade } from "../drawing/colours.js";
import { fixed, percent, pluralize } from "../format.js";
import { targetLine, tokenLabel } from "../labels.js";
import { range, rowOf } from "../matrix.js";
import { firstDifferingStep } from "../server/requests.js";
import { matrixOf } from "../server/safetensors.js";

export const probabilitiesOf = (response) => Array.from(response.logprobs.values, Math.exp);

export function outcomeOf(response) {
  const count = pluralize(response.target_tokens.length, "token");
  if (response.requestBody.target) return `Your target: ${count}`;
  if (response.finish_reason === "length") return `Predicted: ${count}, stopped by “Most tokens”`;
  return `Predicted: ${count}`;
}

export const outputLine = (response) =>
  element("p", { class: "output", dir: "auto" }, targetLine(response));

function chip(token, probability) {
  const label = element("bdi", {}, tokenLabel(token));
  const node = element("span", { class: "chip" }, label, " ", percent(probability, 1));
  shade(node, WEIGHTS, probability);
  return node;
}

/** The likeliest tokens of one step, best first. */
export function alternativesOf(response, step) {
  const logprobs = rowOf(matrixOf(response.top_logprobs), step);
  const chips = response.top_tokens[step].map((token, rank) =>
    chip(token, Math.exp(logprobs[rank])),
  );
  return box("chips", chips);
}

function stepCells(response, step) {
  if (step >= response.target_tokens.length) return [element("td"), element("td")];
  const given = chip(response.target_tokens[step], Math.exp(response.logprobs.values[step]));
  return [element("td", {}, given), element("td", {}, alternativesOf(response, step))];
}

function verdictOf(before, after) {
  if (before.requestBody.target) {
    const total = (response) => response.logprobs.values.reduce((sum, logprob) => sum + logprob, 0);
    return `The target's log-probability goes from ${fixed(total(before))} to ${fixed(total(after))}.`;
  }
  const step = firstDifferingStep(before, after);
  if (step === -1) return "The prediction stays the same.";
  return `The predictions part at step ${step}. After it, each reads its own tokens.`;
}

/** Two responses of /decode, step by step. */
export function comparisonOf(before, after) {
  const divergence = firstDifferingStep(before, after);
  const numSteps = Math.max(before.target_tokens.length, after.target_tokens.length);
  const rows = range(numSteps).map((step) => {
    const cells = [...stepCells(before, step), ...stepCells(after, step)];
    const number = element("th", { scope: "row" }, step);
    const attributes = step === divergence ? { class: "parting", "data-reveal": true } : {};
    return element("tr", attributes, number, cells);
  });
  const headings = ["Step", "Every head on", "Likeliest", "Heads off", "Likeliest"];
  const line = (title, response) =>
    element("div", {}, element("h3", {}, title), outputLine(response));
  return [
    box("columns", line("Every head on", before), line("Heads off", after)),
    element("p", { class: "verdict" }, verdictOf(before, after)),
    table("Each step of the decoder", headings, rows),
  ];
}
