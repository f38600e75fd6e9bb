// The decoder: its prediction, its cross attention to the text, and its masked attention.

import { menu, sourceControls, targetControls } from "../components/controls.js";
import { heatmap, isMarked, weightsPlot } from "../components/heatmap.js";
import { overview } from "../components/overview.js";
import {
  alternativesOf,
  outcomeOf,
  outputLine,
  probabilitiesOf,
} from "../components/prediction.js";
import { pairMeasure, ranking } from "../components/ranking.js";
import { noteTruncation, tokenCount, tokenStrip } from "../components/tokens.js";
import { box, card, element, hint, memoized } from "../dom.js";
import { biasEntries, sourceEntries, textEntries } from "../drawing/caption.js";
import { fixed, named } from "../format.js";
import { sourceLabels, targetLine, tokenLabel } from "../labels.js";
import { rowOf } from "../matrix.js";
import { useResponse } from "../server/cache.js";
import { decodeRequest, decoderInput, isAbout, predictionRequest } from "../server/requests.js";
import { matrixOf } from "../server/safetensors.js";
import { change } from "../state.js";

const KINDS = { cross: "Cross attention", masked: "Masked attention" };
const FIELDS = { cross: "cross_attentions", masked: "attentions" };

/** The source of an overview's maps, for the input that gave `response`. */
export function decoderMaps(input, response, kind) {
  const numSteps = response.target_tokens.length;
  const valuesPerHead = numSteps * (numSteps + response.tokens.length);
  return { request: decodeRequest(input), field: FIELDS[kind], valuesPerHead };
}

function captionOf(response) {
  const target = textEntries(
    response.requestBody.target ? "Target" : "Predicted",
    targetLine(response),
  );
  if (response.finish_reason === "length") {
    target.push(["", `The prediction was stopped at ${response.target_tokens.length} tokens.`]);
  }
  return [...sourceEntries("Text", response), ...target, ...biasEntries(response)];
}

/** All that is drawn of one head: the response, and a plot of each kind. */
function sceneOf(info, response) {
  const whose = `layer ${response.requestBody.layers[0]}, head ${response.requestBody.heads[0]}`;
  const targets = response.target_tokens.map(tokenLabel);
  // Each step reads the token that the step before it predicted.
  const readSoFar = ["(start)", ...targets.slice(0, -1)];
  function plot(kind, columnLabels, columnTitle) {
    return {
      ...weightsPlot(matrixOf(response[FIELDS[kind]]), targets, columnLabels),
      title: `${KINDS[kind]}, ${whose}`,
      model: info,
      text: response.requestBody.text,
      caption: captionOf(response),
      rowTitle: "step that predicts",
      columnTitle,
      causal: kind === "masked",
    };
  }
  const cross = plot("cross", sourceLabels(response), "source token");
  const masked = plot("masked", readSoFar, "token read so far");
  return { response, cross, masked };
}

function measureOf(everyHead, kind, info, query, key) {
  const labelled = sceneOf(info, everyHead)[kind];
  return pairMeasure(everyHead[FIELDS[kind]], query, labelled, query, key);
}

export function decoderView(info) {
  let scene = null; // the last head that came
  let cell = null; // {query, keys: {cross, masked}} in it

  function chooseHead(layer, head) {
    const mark = isMarked("cross_key") || isMarked("masked_key");
    const keys = { cross_key: cell.keys.cross, masked_key: cell.keys.masked };
    change({ decoder_layer: layer, decoder_head: head, ...keys, mark });
  }

  const chooseStep = (step) => ({ step, cross_key: "", masked_key: "" });

  const source = sourceControls(info);
  const target = targetControls(info);
  const outcome = element("span");
  const output = element("div");
  const targetStrip = tokenStrip("Target tokens", chooseStep, "probability");
  const stepNote = hint();
  const alternatives = element("div", { role: "group", "aria-label": "Likeliest tokens" });
  const sourceNote = hint();
  const sourceStrip = tokenStrip("Source tokens", (key) => ({ cross_key: key, mark: true }));
  const kindMenu = menu("Show", "maps");
  const heads = overview(info.decoder, info.limits, chooseHead);
  const ranked = ranking(info.decoder.num_heads, chooseHead);
  const titles = { cross: element("span"), masked: element("span") };
  const maps = {
    cross: heatmap(KINDS.cross, "step", "cross_key"),
    masked: heatmap(KINDS.masked, "step", "masked_key"),
  };
  const sceneFor = memoized(sceneOf);
  const measureFor = memoized(measureOf);

  const showOutput = memoized((response, query) => {
    const token = named(scene.cross.rowLabels, query);
    const logprob = fixed(response.logprobs.values[query]);
    outcome.textContent = outcomeOf(response);
    output.replaceChildren(outputLine(response));
    stepNote.textContent = `${token} has log-probability ${logprob}. The likeliest at this step:`;
    alternatives.replaceChildren(alternativesOf(response, query));
    sourceNote.textContent = `The source, ${tokenCount(response)}, shaded by that step's attention:`;
  });

  function chooseCell(params) {
    const query = params.index("step", scene.cross.matrix.rows);
    const cross = params.key("cross_key", rowOf(scene.cross.matrix, query));
    const masked = params.key("masked_key", rowOf(scene.masked.matrix, query));
    return { query, keys: { cross, masked } };
  }

  function drawScene() {
    const { response, cross } = scene;
    showOutput(response, cell.query);
    targetStrip.draw({
      tokens: response.target_tokens,
      labels: cross.rowLabels,
      values: probabilitiesOf(response),
      chosen: cell.query,
    });
    sourceStrip.draw({
      tokens: response.tokens,
      labels: cross.columnLabels,
      values: rowOf(cross.matrix, cell.query),
      chosen: cell.keys.cross,
    });
    for (const kind of Object.keys(KINDS)) {
      titles[kind].textContent = scene[kind].title;
      maps[kind].draw(scene[kind], cell.query, cell.keys[kind]);
    }
  }

  /**
   * Draws the overview. /decode cannot return a single row, so heads are ranked only if one
   * response holds all their maps.
   */
  function drawEveryHead(kind, input, layer, head) {
    const isKnown = isAbout(scene.response, input);
    const source = isKnown ? decoderMaps(input, scene.response, kind) : null;
    const everyHead = heads.drawMaps(source)?.whole;
    const measure = everyHead && measureFor(everyHead, kind, info, cell.query, cell.keys[kind]);
    heads.drawPressed((otherLayer, otherHead) => otherLayer === layer && otherHead === head);
    heads.drawMeasure(measure);
    ranked.draw(measure, false, layer, head);
    ranked.node.hidden = !measure;
  }

  function draw(params) {
    const input = decoderInput(params, info);
    source.draw(params);
    target.draw(params, input);
    const kind = kindMenu.draw(params, KINDS);
    const layer = params.index("decoder_layer", info.decoder.num_layers);
    const head = params.index("decoder_head", info.decoder.num_heads);
    const oneHead = { output_attentions: true, layers: [layer], heads: [head] };
    const request = predictionRequest({ ...input, ...oneHead });
    const response = useResponse(request);
    if (response) scene = sceneFor(info, response);
    if (scene) {
      if (isAbout(scene.response, input)) noteTruncation(scene.response, params);
      cell = chooseCell(params);
      drawScene();
      drawEveryHead(kind, input, layer, head);
    }
    return { input, request, isCurrent: Boolean(response) };
  }

  const mapCard = (kind) => card([titles[kind], maps[kind].saveControls()], maps[kind].node);
  const steps = [targetStrip.node, stepNote, alternatives, sourceNote, sourceStrip.node];
  const headsHeading = ["Every head of the decoder", box("controls", kindMenu.node)];
  const results = [
    box("columns", card(outcome, output, steps), card(headsHeading, heads.node, ranked.node)),
    box("columns", mapCard("cross"), mapCard("masked")),
  ];
  return { controls: [source.node, target.node], results, draw };
}
