// A head's scores, worked out again from the queries, keys and bias that the server returns.

import {
  at,
  dot,
  indexOfLargest,
  logSumExp,
  range,
  rowOf,
  yieldToBrowser,
  zeros,
} from "./matrix.js";
import { matrixOf } from "./server/safetensors.js";

const CELLS_BETWEEN_YIELDS = 65536;

async function forEachQuery(length, signal, work) {
  const step = Math.ceil(CELLS_BETWEEN_YIELDS / length);
  for (let query = 0; query < length; query++) {
    work(query);
    if (query % step === step - 1) await yieldToBrowser(signal);
  }
}

/** How much of `weights` the softmax of `scores` also gives: 1 if equal, 0 if they share no key. */
function overlap(scores, weights) {
  const normalizer = logSumExp(scores);
  let shared = 0;
  for (let key = 0; key < scores.length; key++) {
    shared += Math.min(weights[key], Math.exp(scores[key] - normalizer));
  }
  return shared;
}

/** A head's scaled bias at each relative position, from 1 - length to length - 1. */
function biasByDiagonal({ table, ranges }, biasScale, layer, head, length) {
  const isShared = table.shape[0] === 1;
  const learned = matrixOf(table, isShared ? 0 : layer); // [buckets][heads]
  const bias = new Float64Array(2 * length - 1);
  for (const { bucket, min, max } of ranges) {
    const first = Math.max(0, (min ?? -length) + length - 1);
    const end = Math.max(0, (max ?? length) + length);
    bias.fill(biasScale * at(learned, bucket, head), first, end);
  }
  return bias;
}

/**
 * The overlap of a head's `weights` with the softmax of its bias alone, averaged over the queries.
 * It needs only `tables`, the response of /bias, so it can be worked out for every head.
 */
export function positionShare(weights, tables, biasScale, layer, head) {
  const length = weights.rows;
  const bias = biasByDiagonal(tables, biasScale, layer, head, length);
  const largest = bias[indexOfLargest(bias)];
  const powers = bias.map((value) => Math.exp(value - largest));
  let shared = 0;
  for (let query = 0; query < length; query++) {
    const real = rowOf(weights, query);
    const alone = powers.subarray(length - 1 - query, 2 * length - 1 - query);
    let total = 0;
    for (let key = 0; key < length; key++) total += alone[key];
    for (let key = 0; key < length; key++) shared += Math.min(real[key], alone[key] / total);
  }
  return shared / length;
}

async function contentOf(response, attentionScale, signal) {
  const length = response.tokens.length;
  const queries = matrixOf(response.queries);
  const keys = matrixOf(response.keys);
  const keyVectors = range(length).map((key) => rowOf(keys, key));
  const content = zeros(length, length);
  await forEachQuery(length, signal, (query) => {
    const queryVector = rowOf(queries, query);
    const row = rowOf(content, query);
    for (let key = 0; key < length; key++) {
      row[key] = attentionScale * dot(queryVector, keyVectors[key]);
    }
  });
  return content;
}

/**
 * One head's response with `weights`, `content` and `scores`; with a bias also `bias`, `overlaps`.
 */
export async function withScores(response, attentionScale, signal) {
  const length = response.tokens.length;
  const weights = matrixOf(response.attentions);
  const content = await contentOf(response, attentionScale, signal);
  if (!response.position_bias) return { ...response, weights, content, scores: content };

  const biasScale = response.requestBody.bias_scale ?? 1; // the response holds the learned values
  const bias = matrixOf(response.position_bias);
  const scores = zeros(length, length);
  const overlaps = { content: 0, position: 0 };
  await forEachQuery(length, signal, (query) => {
    const contentRow = rowOf(content, query);
    const biasRow = rowOf(bias, query);
    const scoreRow = rowOf(scores, query);
    for (let key = 0; key < length; key++) {
      biasRow[key] *= biasScale;
      scoreRow[key] = contentRow[key] + biasRow[key];
    }
    overlaps.content += overlap(contentRow, rowOf(weights, query)) / length;
    overlaps.position += overlap(biasRow, rowOf(weights, query)) / length;
  });
  return { ...response, weights, content, bias, scores, overlaps };
}
