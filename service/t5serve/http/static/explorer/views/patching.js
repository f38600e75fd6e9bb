// Activation patching: how much of the difference between two prompts each activation carries.

import { term } from "../components/breakdown.js";
import { encoderControls, radios, textBox } from "../components/controls.js";
import { heatmap } from "../components/heatmap.js";
import { noteTruncation, tokenCount } from "../components/tokens.js";
import { box, button, card, element, hint, memoized } from "../dom.js";
import { biasEntries, sourceEntries, textEntries } from "../drawing/caption.js";
import { signedScale } from "../drawing/colours.js";
import { bidiIsolate, duration, ellipsize, fixed, named } from "../format.js";
import { sourceLabels } from "../labels.js";
import { at, indexOfLargest, range } from "../matrix.js";
import { ROLES, differingPositions, useExperiment } from "../server/experiment.js";
import { encoderInput } from "../server/requests.js";
import { Sweep } from "../server/sweep.js";
import { change, redraw } from "../state.js";

const NUM_NAMED = 3;
const MAX_NARROW_COLUMNS = 32; // a map with more gets the page's whole width
const MAX_TOKEN_CHARACTERS = 16;
const NO_CELL = { patch_layer: 0, patch_column: "" };
const NO_ANSWERS = { clean_answer: "", corrupted_answer: "" };
const NO_DECODER = "This server has no decoder, so Patching compares embeddings, not answers.";

const SITE_NAMES = { residual: "tokens", head: "heads" };
const SITE_TEXTS = {
  residual: {
    title: "Patching the residual stream",
    columnTitle: "token",
    how: "Each cell runs the corrupted prompt, with one token's residual stream set to the clean prompt's as it enters one layer.",
  },
  head: {
    title: "Patching the heads",
    columnTitle: "head",
    how: "Each cell runs the corrupted prompt, with one head's output set to the clean prompt's at every token.",
  },
};

/** The two prompts token by token, the clean one above. */
function pairsOf({ clean, corrupted }) {
  const labels = [sourceLabels(clean), sourceLabels(corrupted)];
  const differing = differingPositions(clean, corrupted);
  return range(Math.max(labels[0].length, labels[1].length)).map((position) => {
    const tokens = labels.map((ofPrompt) => element("bdi", {}, ofPrompt[position] ?? "\u00a0"));
    const attributes = {
      class: differing.includes(position) && "differs",
      title: position,
      "data-reveal": position === differing[0],
    };
    return element("span", attributes, tokens);
  });
}

/** The token axis of a plot. A token that differs is labelled clean/corrupted. */
function tokenAxisOf({ clean, corrupted }) {
  const pinnedColumns = differingPositions(clean, corrupted);
  const columnLabels = sourceLabels(clean);
  const replaced = sourceLabels(corrupted);
  for (const position of pinnedColumns) {
    const both = [columnLabels[position], replaced[position]];
    columnLabels[position] = both
      .map((label) => bidiIsolate(ellipsize(label, MAX_TOKEN_CHARACTERS)))
      .join("/");
  }
  return { columnLabels, pinnedColumns };
}

function captionOf({ clean, corrupted, answers, metric, warnings }) {
  const entries = [...sourceEntries("Clean", clean), ...sourceEntries("Corrupted", corrupted)];
  if (answers.some(Boolean)) {
    entries.push(...textEntries("Clean answer", answers[0]));
    entries.push(...textEntries("Corrupted answer", answers[1]));
  }
  return [
    ...entries,
    ["Score", metric.name],
    ["", `With no patch: ${fixed(corrupted.score)} corrupted, and ${fixed(clean.score)} clean.`],
    ...biasEntries(clean),
    ...warnings.map((warning) => ["Warning", warning]),
  ];
}

/** A sweep's plot, in percent. The first `numKnown` of the `shares` have been tried. */
function plotOf(info, experiment, site, shares, numKnown) {
  const matrix = { ...shares, values: shares.values.map((share) => 100 * share) };
  const axis = site === "residual" ? tokenAxisOf(experiment) : {};
  const columnName = (column) =>
    axis.columnLabels ? named(axis.columnLabels, column) : `head ${column}`;
  const known = matrix.values.subarray(0, numKnown);
  const largest = known.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  const digits = largest < 9.95 ? 1 : 0;
  return {
    ...SITE_TEXTS[site],
    ...axis,
    matrix,
    rowTitle: "layer",
    scale: signedScale(largest),
    scaleTitle: "Difference restored, in %",
    cellText: (value) => (Number(value.toFixed(digits)) === 0 ? "" : fixed(value, digits)),
    cellName: (layer, column) => `Layer ${layer}, ${columnName(column)}`,
    valueText(layer, column) {
      const value = at(matrix, layer, column);
      return Number.isNaN(value) ? "not yet tried" : `restores ${fixed(value, 2)}%`;
    },
    model: info,
    text: experiment.clean.requestBody.text,
    caption: captionOf(experiment),
  };
}

const cellAt = ({ columns }, index) => [Math.floor(index / columns), index % columns];

function restoredMost({ matrix, cellName }) {
  const { values } = matrix;
  const best = range(values.length).sort((a, b) => values[b] - values[a]);
  const entry = (index) => `${cellName(...cellAt(matrix, index))}: ${fixed(values[index], 1)}%`;
  const items = best.slice(0, NUM_NAMED).map((index) => element("li", {}, entry(index)));
  return [element("h3", {}, "Restores most"), element("ol", {}, items)];
}

/** The prompts and, with a decoder, their answers. */
function promptControls(info) {
  const encoder = encoderControls(info);
  // Typing clears the hidden answers, so a link runs the same experiment on a server with a
  // decoder.
  const reset = info.decoder ? {} : NO_ANSWERS;
  const prompts = [
    textBox("Clean prompt", "clean", { reset }),
    textBox("Corrupted prompt", "corrupted", { reset }),
  ];
  const placeholder = "With no answers, the embeddings are compared";
  const answers = [
    textBox("Clean answer", "clean_answer", { placeholder }),
    textBox("Corrupted answer", "corrupted_answer", { placeholder }),
  ];
  const boxes = info.decoder ? [...prompts, ...answers] : prompts;
  const site = radios("Patch layers by", "site", SITE_NAMES, NO_CELL);
  const fields = boxes.map((control) => control.node);
  return {
    nodes: [box("columns", fields), box("controls toolbar", site.node, encoder.nodes)],
    /** Returns the chosen site. */
    draw(params) {
      for (const control of [...boxes, encoder]) control.draw(params);
      return site.draw(params);
    },
  };
}

/** How far a sweep has come, how long the rest will take, and a button that pauses it. */
function progressBar() {
  const bar = element("progress", { "aria-label": "Patches tried" });
  const count = element("span", { class: "hint" });
  const toggle = button("", () => {
    sweep.isPaused = !sweep.isPaused;
    redraw();
  });
  let sweep;
  return {
    node: box("controls progress", bar, count, toggle),
    draw(newSweep) {
      sweep = newSweep;
      bar.max = sweep.restored.values.length;
      bar.value = sweep.numDone;
      const timeLeft = sweep.isDone ? "" : `, about ${duration(sweep.secondsLeft)} left`;
      count.textContent = `${sweep.numDone} of ${bar.max} patches${timeLeft}`;
      toggle.textContent = sweep.isPaused ? "Continue" : "Pause";
      toggle.disabled = sweep.isDone; // the bar stays, or the map would move under the pointer
    },
  };
}

export function patchingView(info) {
  // The last experiment that loaded, as {id, experiment, sweeps}. It is kept while another view is
  // open, since a sweep can take minutes.
  let latest = null;
  let cell = null; // [layer, column]

  function showAttention() {
    const [layer, head] = cell;
    const text = latest.experiment.clean.requestBody.text;
    change({ view: "attention", text, layer, head, query: 0, key: "" });
  }

  const controls = promptControls(info);
  const count = element("span");
  const pairs = box("pairs scroller");
  const baseline = element("div");
  const title = element("span");
  const how = hint();
  const warnings = box("warnings");
  const progress = progressBar();
  const most = box("most");
  const map = heatmap("Patches", "patch_layer", "patch_column");
  const attentionButton = button("Show this head's attention", showAttention);
  const plotFor = memoized(plotOf);
  const restoredMostFor = memoized(restoredMost);

  const showExperiment = memoized((experiment) => {
    const { clean, corrupted, metric, inputError } = experiment;
    count.textContent = inputError ? "The prompts" : tokenCount(clean);
    pairs.replaceChildren(...pairsOf(experiment));
    mapCard.hidden = Boolean(inputError);
    if (inputError) {
      columns.classList.add("wide");
      baseline.replaceChildren();
      return;
    }
    const scores = [
      term("Corrupted", fixed(corrupted.score), "0% restored"),
      term("Clean", fixed(clean.score), "100% restored"),
    ];
    const heading = element("h3", {}, "The score, with no patch");
    const list = element("dl", { class: "arithmetic" }, scores);
    baseline.replaceChildren(heading, hint(`${metric.name}.`), list);
    const note = (warning) => element("p", { class: "note" }, warning);
    warnings.replaceChildren(...experiment.warnings.map(note));
  });

  function chooseCell(params, { matrix }) {
    const best = cellAt(matrix, indexOfLargest(matrix.values));
    if (params.text("patch_column") === "") return best;
    const layer = params.index("patch_layer", matrix.rows);
    return [layer, params.index("patch_column", matrix.columns, best[1])];
  }

  function drawSweep(params, site, sweep) {
    const plot = plotFor(info, latest.experiment, site, sweep.restored, sweep.numDone);
    cell = chooseCell(params, plot);
    columns.classList.toggle("wide", plot.matrix.columns > MAX_NARROW_COLUMNS);
    title.textContent = plot.title;
    how.textContent = plot.how;
    most.replaceChildren(...(sweep.isDone ? restoredMostFor(plot) : []));
    attentionButton.hidden = site !== "head";
    progress.draw(sweep);
    map.draw(plot, ...cell);
  }

  /** Loads the experiment for these prompts and answers. Returns whether `latest` is that one. */
  function updateLatest(inputs, answers) {
    const id = JSON.stringify([inputs, answers]);
    if (latest?.id === id) return true;
    const experiment = useExperiment(inputs, answers);
    if (experiment) latest = { id, experiment, sweeps: {} };
    return Boolean(experiment);
  }

  function draw(params) {
    const site = controls.draw(params);
    const inputs = ROLES.map((name) => encoderInput(params, info, name));
    const answerNames = Object.keys(NO_ANSWERS);
    const answers = answerNames.map((name) => (info.decoder ? params.text(name).trim() : ""));
    if (!info.decoder) params.ignore(answerNames, NO_DECODER);
    const isCurrent = updateLatest(inputs, answers);
    const drawn = { input: [inputs, answers], isCurrent };
    if (!latest) return drawn;

    const { experiment, sweeps } = latest;
    showExperiment(experiment);
    if (isCurrent) {
      for (const role of ROLES) noteTruncation(experiment[role], params, `${role} prompt`);
    }
    if (experiment.inputError) return { ...drawn, inputError: experiment.inputError };

    const sweep = (sweeps[site] ??= new Sweep(info, experiment, site));
    if (isCurrent) sweep.advance();
    drawSweep(params, site, sweep);
    if (!isCurrent) return drawn;
    if (!sweep.isDone) return { ...drawn, isPartial: true };
    const [layer, column] = cell;
    return { ...drawn, request: sweep.requestFor(layer, [column]) };
  }

  const pairsHint = hint("The clean prompt is above, and the corrupted one below.");
  const mapParts = [how, warnings, progress.node, map.node, most, box("controls", attentionButton)];
  const mapCard = card([title, map.saveControls()], mapParts);
  const columns = box("columns patching", card(count, pairsHint, pairs, baseline), mapCard);
  return { controls: controls.nodes, results: [columns], draw };
}
