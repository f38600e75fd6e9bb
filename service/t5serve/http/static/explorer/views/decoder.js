// The decoder: its prediction, its cross attention to the text, and its masked attention.

import { box, card, element, hint, memoized } from "../dom.js";
import { biasEntries, sourceEntries, textEntries } from "../drawing/caption.js";
import { fixed, named } from "../format.js";
import { sourceLabels, targetLine, tokenLabel } from "../labels.js";
import { rowOf } from "../matrix.js";
import { menu, sourceControls, targetControls } from "../parts/controls.js";
import { heatmap, isMarked, weightsPlot } from "../parts/heatmap.js";
import { overview } from "../parts/overview.js";
import { alternativesOf, outcomeOf, outputLine, probabilitiesOf } from "../parts/prediction.js";
import { pairMeasure, ranking } from "../parts/ranking.js";
import { noteCut, tokenCount, tokenStrip } from "../parts/tokens.js";
import { ask } from "../server/replies.js";
import { decodeRequest, decoderInput, isAbout, predictionRequest } from "../server/requests.js";
import { matrixOf } from "../server/safetensors.js";
import { change } from "../state.js";

const KINDS = { cross: "Cross attention", masked: "Masked attention" };
const FIELDS = { cross: "cross_attentions", masked: "attentions" };

/** The source of an overview's maps, for the input that gave `reply`. */
export function decoderMaps(input, reply, kind) {
  const numSteps = reply.target_tokens.length;
  const valuesPerHead = numSteps * (numSteps + reply.tokens.length);
  return { request: decodeRequest(input), field: FIELDS[kind], valuesPerHead };
}

function captionOf(reply) {
  const target = textEntries(reply.asked.target ? "Target" : "Predicted", targetLine(reply));
  if (reply.finish_reason === "length") {
    target.push(["", `The prediction was stopped at ${reply.target_tokens.length} tokens.`]);
  }
  return [...sourceEntries("Text", reply), ...target, ...biasEntries(reply)];
}

/** All that is drawn of one head: the reply, and a plot of each kind. */
function sceneOf(info, reply) {
  const whose = `layer ${reply.asked.layers[0]}, head ${reply.asked.heads[0]}`;
  const targets = reply.target_tokens.map(tokenLabel);
  // Each step reads the token that the step before it predicted.
  const readSoFar = ["(start)", ...targets.slice(0, -1)];
  function plot(kind, columnLabels, columnTitle) {
    return {
      ...weightsPlot(matrixOf(reply[FIELDS[kind]]), targets, columnLabels),
      title: `${KINDS[kind]}, ${whose}`,
      model: info,
      text: reply.asked.text,
      caption: captionOf(reply),
      rowTitle: "step that predicts",
      columnTitle,
      causal: kind === "masked",
    };
  }
  const cross = plot("cross", sourceLabels(reply), "source token");
  const masked = plot("masked", readSoFar, "token read so far");
  return { reply, cross, masked };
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

  const showOutput = memoized((reply, query) => {
    const token = named(scene.cross.rowLabels, query);
    const logprob = fixed(reply.logprobs.values[query]);
    outcome.textContent = outcomeOf(reply);
    output.replaceChildren(outputLine(reply));
    stepNote.textContent = `${token} has log-probability ${logprob}. The likeliest at this step:`;
    alternatives.replaceChildren(alternativesOf(reply, query));
    sourceNote.textContent = `The source, ${tokenCount(reply)}, shaded by that step's attention:`;
  });

  function chooseCell(choice) {
    const query = choice.index("step", scene.cross.matrix.rows);
    const cross = choice.key("cross_key", rowOf(scene.cross.matrix, query));
    const masked = choice.key("masked_key", rowOf(scene.masked.matrix, query));
    return { query, keys: { cross, masked } };
  }

  function drawScene() {
    const { reply, cross } = scene;
    showOutput(reply, cell.query);
    targetStrip.draw({
      tokens: reply.target_tokens,
      labels: cross.rowLabels,
      values: probabilitiesOf(reply),
      chosen: cell.query,
    });
    sourceStrip.draw({
      tokens: reply.tokens,
      labels: cross.columnLabels,
      values: rowOf(cross.matrix, cell.query),
      chosen: cell.keys.cross,
    });
    for (const kind of Object.keys(KINDS)) {
      titles[kind].textContent = scene[kind].title;
      maps[kind].draw(scene[kind], cell.query, cell.keys[kind]);
    }
  }

  /** /decode cannot return one row, so heads are ranked only if one reply holds all their maps. */
  function drawEveryHead(kind, input, layer, head) {
    const isKnown = isAbout(scene.reply, input);
    const source = isKnown ? decoderMaps(input, scene.reply, kind) : null;
    const everyHead = heads.drawMaps(source)?.whole;
    const measure = everyHead && measureFor(everyHead, kind, info, cell.query, cell.keys[kind]);
    heads.drawPressed((otherLayer, otherHead) => otherLayer === layer && otherHead === head);
    heads.drawMeasure(measure);
    ranked.draw(measure, false, layer, head);
    ranked.node.hidden = !measure;
  }

  function draw(choice) {
    const input = decoderInput(choice, info);
    source.draw(choice);
    target.draw(choice, input);
    const kind = kindMenu.draw(choice, KINDS);
    const layer = choice.index("decoder_layer", info.decoder.num_layers);
    const head = choice.index("decoder_head", info.decoder.num_heads);
    const oneHead = { output_attentions: true, layers: [layer], heads: [head] };
    const request = predictionRequest({ ...input, ...oneHead });
    const reply = ask(request);
    if (reply) scene = sceneFor(info, reply);
    if (scene) {
      if (isAbout(scene.reply, input)) noteCut(scene.reply, choice);
      cell = chooseCell(choice);
      drawScene();
      drawEveryHead(kind, input, layer, head);
    }
    return { input, request, isCurrent: Boolean(reply) };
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
