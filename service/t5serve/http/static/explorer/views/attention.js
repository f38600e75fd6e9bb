// The encoder's attention: every head, one head's weights, and the steps that give them.

import { breakdownCard } from "../components/breakdown.js";
import { checkbox, menu, radios, sourceControls } from "../components/controls.js";
import { heatmap, isMarked, weightsPlot } from "../components/heatmap.js";
import { overview } from "../components/overview.js";
import {
  pairMeasure,
  positionMeasure,
  ranking,
  statisticMeasure,
  strongestKeyMeasure,
} from "../components/ranking.js";
import { noteTruncation, tokenCount, tokenStrip } from "../components/tokens.js";
import { box, card, element, memoized } from "../dom.js";
import { biasEntries, sourceEntries } from "../drawing/caption.js";
import { sourceLabels } from "../labels.js";
import { rowOf } from "../matrix.js";
import { positionShare, withScores } from "../scores.js";
import { useResponse } from "../server/cache.js";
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

/** All that is drawn of one head. `buckets` is the response of /bias, if the model has a bias. */
function sceneOf(info, head, buckets) {
  const labels = sourceLabels(head);
  const whose = `${head.requestBody.layers[0]}, head ${head.requestBody.heads[0]}`;
  const plot = {
    ...weightsPlot(head.weights, labels, labels),
    title: `Attention, layer ${whose}`,
    model: info,
    text: head.requestBody.text,
    caption: [...sourceEntries("Text", head), ...biasEntries(head)],
    rowTitle: "query",
    columnTitle: "key",
  };
  return { head, labels, plot, title: `Layer ${whose}`, buckets };
}

function measureOf(response, rank, query, key) {
  if (rank === "distance" || rank === "entropy") return statisticMeasure(response, rank);
  const labels = sourceLabels(response);
  if (rank === "token") return strongestKeyMeasure(response.attentions, labels, query);
  return pairMeasure(
    response.attentions,
    0,
    { rowLabels: labels, columnLabels: labels },
    query,
    key,
  );
}

export function attentionView(info) {
  let scene = null; // the last head that came
  let cell = null; // {query, key} in it
  let picks = "query"; // what a press on a token chooses

  /**
   * Opens a head. It also sets the key, or the head's own strongest key would change the ranking.
   */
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
  const breakdown = breakdownCard(info);
  const sceneFor = memoized(sceneOf);
  const measureFor = memoized(measureOf);
  const positionMeasureFor = memoized(positionMeasure);

  function useScene(request) {
    const head = useResponse(request, (response, signal) =>
      withScores(response, info.attention_scale, signal),
    );
    if (!info.relative_bias) return head && sceneFor(info, head);
    const buckets = useResponse(biasRequest({ stack: "encoder" }));
    return head && buckets && sceneFor(info, head, buckets);
  }

  /** The measure that ranks the heads. `loaded` is from the overview, once it has every map. */
  function useMeasure(input, rank, loaded) {
    if (rank === "position") {
      return loaded && positionMeasureFor(loaded.summaries, input.bias_scale);
    }
    if (rank === "distance" || rank === "entropy") {
      const statistics = useResponse(pooledRequest({ ...input, output_head_stats: true }));
      return statistics && measureFor(statistics, rank, null, null);
    }
    const oneRow = { output_attentions: true, query_positions: [cell.query] };
    const rows = useResponse(pooledRequest({ ...input, ...oneRow }));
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

  function drawScene(params) {
    const { tokens, weights } = scene.head;
    const query = params.index("query", tokens.length);
    const values = rowOf(weights, query);
    const key = params.key("key", values);
    cell = { query, key };
    picks = picker.draw(params);
    count.textContent = tokenCount(scene.head);
    title.textContent = scene.title;
    const { labels } = scene;
    strip.draw({ tokens, labels, values, chosen: query, marked: key, tabStop: cell[picks] });
    map.draw(scene.plot, query, key);
    breakdown.draw(scene, query, key);
  }

  function drawEveryHead(params, input, layer, head) {
    const rank = rankMenu.draw(params, info.relative_bias ? RANKINGS_WITH_BIAS : RANKINGS);
    const isKnown = isAbout(scene.head, input);
    const loaded = heads.drawMaps(isKnown ? mapsOf(input, rank) : null);
    const measure = isKnown ? useMeasure(input, rank, loaded) : null;
    heads.drawPressed((otherLayer, otherHead) => otherLayer === layer && otherHead === head);
    heads.drawMeasure(measure);
    ranked.draw(measure, reverse.draw(params), layer, head);
  }

  function draw(params) {
    source.draw(params);
    const input = encoderInput(params, info);
    const layer = params.index("layer", info.num_layers);
    const head = params.index("head", info.num_heads);
    const request = headRequest(input, info, layer, head);
    const current = useScene(request);
    scene = current ?? scene;
    if (scene) {
      if (isAbout(scene.head, input)) noteTruncation(scene.head, params);
      drawScene(params);
      drawEveryHead(params, input, layer, head);
    }
    return { input, request, isCurrent: Boolean(current) };
  }

  const tokensCard = card([count, box("controls", picker.node)], strip.node);
  const rankControls = box("controls", rankMenu.node, reverse.node);
  const headsCard = card(["Every head", rankControls], heads.node, ranked.node);
  const mapCard = card([title, map.saveControls()], map.node);
  const results = [box("columns", box("stack", tokensCard, headsCard), mapCard), breakdown.node];
  return { controls: [source.node], results, draw };
}
