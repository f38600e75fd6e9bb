// The encoder's attention: every head, one head's weights, and the steps that give them.

import { box, card, element, memoized } from "../dom.js";
import { biasEntries, sourceEntries } from "../drawing/caption.js";
import { sourceLabels } from "../labels.js";
import { rowOf } from "../matrix.js";
import { checkbox, menu, radios, sourceControls } from "../parts/controls.js";
import { heatmap, isMarked, weightsPlot } from "../parts/heatmap.js";
import { overview } from "../parts/overview.js";
import {
  pairMeasure,
  positionMeasure,
  ranking,
  statisticMeasure,
  strongestKeyMeasure,
} from "../parts/ranking.js";
import { stepsCard } from "../parts/steps.js";
import { noteCut, tokenCount, tokenStrip } from "../parts/tokens.js";
import { positionShare, withScores } from "../scores.js";
import { ask } from "../server/replies.js";
import { biasRequest, encoderInput, isAbout, pooledRequest } from "../server/requests.js";
import { change } from "../state.js";

const RANKINGS = {
  pair: "The chosen pair's weight",
  token: "The chosen token's strongest key",
  distance: "Distance",
  entropy: "Entropy",
};
const RANKINGS_WITH_BIAS = { ...RANKINGS, position: "Share of position" };

function headRequest(input, info, layer, head) {
  const outputs = { output_attentions: true, output_qkv: true };
  if (info.relative_bias) outputs.output_position_bias = true;
  return pooledRequest({ ...input, ...outputs, layers: [layer], heads: [head] });
}

/** All that is drawn of one head. `buckets` is the reply of /bias, if the model has a bias. */
function sceneOf(info, head, buckets) {
  const labels = sourceLabels(head);
  const whose = `${head.asked.layers[0]}, head ${head.asked.heads[0]}`;
  const plot = {
    ...weightsPlot(head.weights, labels, labels),
    title: `Attention, layer ${whose}`,
    model: info,
    text: head.asked.text,
    caption: [...sourceEntries("Text", head), ...biasEntries(head)],
    rowTitle: "query",
    columnTitle: "key",
  };
  return { head, labels, plot, title: `Layer ${whose}`, buckets };
}

function measureOf(reply, rank, query, key) {
  if (rank === "distance" || rank === "entropy") return statisticMeasure(reply, rank);
  const labels = sourceLabels(reply);
  if (rank === "token") return strongestKeyMeasure(reply.attentions, labels, query);
  return pairMeasure(reply.attentions, 0, { rowLabels: labels, columnLabels: labels }, query, key);
}

export function attentionView(info) {
  let scene = null; // the last head that came
  let cell = null; // {query, key} in it
  let picks = "query"; // what a press on a token chooses

  /** The key is named too, or each head would bring its own strongest, and another ranking. */
  function chooseHead(layer, head, key = cell.key) {
    change({ layer, head, key, mark: isMarked("key") });
  }

  function chooseToken(index, withShift) {
    if (withShift || picks === "key") return { key: index, mark: true };
    return { query: index, key: "" };
  }

  const source = sourceControls(info);
  const count = element("span");
  const strip = tokenStrip("Tokens", chooseToken);
  const picker = radios("Choose the", "picks", { query: "query", key: "key" });
  const rankMenu = menu("Rank by", "rank");
  const reverse = checkbox("Reverse", "reverse");
  const heads = overview(info, info.limits, chooseHead);
  const ranked = ranking(info.num_heads, chooseHead);
  const title = element("span");
  const map = heatmap("Attention weights");
  const steps = stepsCard(info);
  const sceneFor = memoized(sceneOf);
  const measureFor = memoized(measureOf);
  const positionMeasureFor = memoized(positionMeasure);

  function askForScene(request) {
    const head = ask(request, (reply, signal) => withScores(reply, info.attention_scale, signal));
    if (!info.relative_bias) return head && sceneFor(info, head);
    const buckets = ask(biasRequest({ stack: "encoder" }));
    return head && buckets && sceneFor(info, head, buckets);
  }

  /** `loaded` is from the overview, once it has every map. */
  function askForMeasure(input, rank, loaded) {
    if (rank === "position")
      return loaded && positionMeasureFor(loaded.summaries, input.bias_scale);
    if (rank === "distance" || rank === "entropy") {
      const statistics = ask(pooledRequest({ ...input, output_head_stats: true }));
      return statistics && measureFor(statistics, rank, null, null);
    }
    const oneRow = { output_attentions: true, query_positions: [cell.query] };
    const rows = ask(pooledRequest({ ...input, ...oneRow }));
    return rows && measureFor(rows, rank, cell.query, rank === "pair" ? cell.key : null);
  }

  /** The source of the small maps. Each head's share of position is read from them as they come. */
  function mapsOf(input, rank) {
    const { head, buckets } = scene;
    const shareOf = (weights, ...whose) =>
      positionShare(weights, buckets, input.bias_scale ?? 1, ...whose);
    return {
      request: pooledRequest(input),
      field: "attentions",
      valuesPerHead: head.tokens.length ** 2,
      summarize: buckets && shareOf,
      needsAll: rank === "position",
    };
  }

  function drawScene(choice) {
    const { tokens, weights } = scene.head;
    const query = choice.index("query", tokens.length);
    const values = rowOf(weights, query);
    const key = choice.key("key", values);
    cell = { query, key };
    picks = picker.draw(choice);
    count.textContent = tokenCount(scene.head);
    title.textContent = scene.title;
    const { labels } = scene;
    strip.draw({ tokens, labels, values, chosen: query, marked: key, tabStop: cell[picks] });
    map.draw(scene.plot, query, key);
    steps.draw(scene, query, key);
  }

  function drawEveryHead(choice, input, layer, head) {
    const rank = rankMenu.draw(choice, info.relative_bias ? RANKINGS_WITH_BIAS : RANKINGS);
    const isKnown = isAbout(scene.head, input);
    const loaded = heads.drawMaps(isKnown ? mapsOf(input, rank) : null);
    const measure = isKnown ? askForMeasure(input, rank, loaded) : null;
    heads.drawPressed((otherLayer, otherHead) => otherLayer === layer && otherHead === head);
    heads.drawMeasure(measure);
    ranked.draw(measure, reverse.draw(choice), layer, head);
  }

  function draw(choice) {
    source.draw(choice);
    const input = encoderInput(choice, info);
    const layer = choice.index("layer", info.num_layers);
    const head = choice.index("head", info.num_heads);
    const request = headRequest(input, info, layer, head);
    const current = askForScene(request);
    scene = current ?? scene;
    if (scene) {
      if (isAbout(scene.head, input)) noteCut(scene.head, choice);
      drawScene(choice);
      drawEveryHead(choice, input, layer, head);
    }
    return { input, request, isCurrent: Boolean(current) };
  }

  const tokensCard = card([count, box("controls", picker.node)], strip.node);
  const rankControls = box("controls", rankMenu.node, reverse.node);
  const headsCard = card(["Every head", rankControls], heads.node, ranked.node);
  const mapCard = card([title, map.saveControls()], map.node);
  const results = [box("columns", box("stack", tokensCard, headsCard), mapCard), steps.node];
  return { controls: [source.node], results, draw };
}
