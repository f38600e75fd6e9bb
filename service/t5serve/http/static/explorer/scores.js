// A head's scores, worked out again from the queries, keys and bias that the server returns.

import { dot, eachRow, logSumExp, range, rowOf, zeros } from "./matrix.js";
import { matrixOf } from "./safetensors.js";

/** How much of `weights` the softmax of `scores` also gives: 1 if they are equal, 0 if they share no key. */
function overlap(scores, weights) {
  const normalizer = logSumExp(scores);
  let shared = 0;
  for (let key = 0; key < scores.length; key++) shared += Math.min(weights[key], Math.exp(scores[key] - normalizer));
  return shared;
}

/** Adds `weights`, `content` and `scores` to one head's reply; with a bias also `bias` and `overlaps`. */
export async function withScores(reply, attentionScale, signal) {
  const [queries, keys, weights] = [reply.queries, reply.keys, reply.attentions].map((tensor) => matrixOf(tensor));
  const n = weights.rows;
  const keyRows = range(n).map((key) => rowOf(keys, key));
  const content = zeros(n, n);
  await eachRow(content, signal, (query) => {
    const [vector, row] = [rowOf(queries, query), rowOf(content, query)];
    for (let key = 0; key < n; key++) row[key] = attentionScale * dot(vector, keyRows[key]);
  });
  if (!reply.position_bias) return { ...reply, weights, content, scores: content };

  const [bias, scores] = [matrixOf(reply.position_bias), zeros(n, n)];
  const overlaps = { content: 0, position: 0 };
  await eachRow(scores, signal, (query) => {
    const [ofContent, ofBias, sum, served] = [content, bias, scores, weights].map((matrix) => rowOf(matrix, query));
    for (let key = 0; key < n; key++) sum[key] = ofContent[key] + ofBias[key];
    overlaps.content += overlap(ofContent, served) / n;
    overlaps.position += overlap(ofBias, served) / n;
  });
  return { ...reply, weights, content, bias, scores, overlaps };
}
