// Activation patching through the public API.
//
// A patch runs the corrupted prompt with one activation taken from the clean prompt. A sweep tries
// every patch, in requests that are sent one at a time and stay within the server's limits.

import { chunkedRange, range, rowOf, zeros } from "../matrix.js";
import { useResponse } from "./cache.js";
import { pooledRequest } from "./requests.js";
import { matrixOf } from "./safetensors.js";

const BATCHES_PER_REQUEST = 2; // enough to keep the server busy, and few enough to show progress
const MAX_TOKENS = 2 ** 14; // a head's patch has a list for each token, and a body's lists are limited
const FLOAT_DIGITS = 9; // these give a float32 back exactly
const JSON_BYTES_PER_VALUE = 16;

const asList = (vector) => Array.from(vector, (value) => Number(value.toPrecision(FLOAT_DIGITS)));

/**
 * What can be patched. A map has a row for each layer, and `numColumns`. `outputs` asks for one
 * layer's activations, `edit` writes one column of them back, and that takes `numValues`.
 */
const SITES = {
  residual: {
    numColumns: (info, length) => length,
    numValues: (info) => info.d_model,
    outputs: (layer) => ({ output_hidden_states: [layer] }),
    edit(clean, position) {
      const vector = rowOf(matrixOf(clean.hidden_states), position);
      return { positions: [position], set: asList(vector) };
    },
  },
  head: {
    numColumns: (info) => info.num_heads,
    numValues: (info, length) => length * info.d_kv,
    outputs: (layer) => ({ output_head_outputs: true, layers: [layer] }),
    edit(clean, head) {
      const outputs = matrixOf(clean.head_outputs, head);
      return { head, set: range(outputs.rows).map((row) => asList(rowOf(outputs, row))) };
    },
  },
};

function patchesPerRequest(info, length, valuesPerPatch) {
  const { limits } = info;
  const bodyBytes = JSON_BYTES_PER_VALUE * (valuesPerPatch + length);
  const responseBytes = Float32Array.BYTES_PER_ELEMENT * info.embedding_size;
  const most = Math.min(
    limits.max_inputs,
    (BATCHES_PER_REQUEST * info.max_batch_tokens) / length,
    Math.min(MAX_TOKENS, limits.max_queue_tokens) / length,
    limits.max_body_bytes / 2 / bodyBytes,
    limits.max_response_bytes / 2 / responseBytes,
  );
  return Math.max(1, Math.floor(most));
}

/** Every patch of one site, for an `experiment` from experiment.js. */
export class Sweep {
  /** The share of the difference that each patch restores. It is NaN after the first `numDone`. */
  restored;
  numDone = 0;
  isPaused = false;

  #experiment;
  #site;
  #parts = []; // {layer, columns} for each request that is still to come
  #seconds = 0; // that the patches so far took
  #patchRequest = null; // the last that was built

  constructor(info, experiment, site) {
    this.#experiment = experiment;
    this.#site = site;
    const length = experiment.clean.input_ids.length;
    const numColumns = SITES[site].numColumns(info, length);
    const partSize = patchesPerRequest(info, length, SITES[site].numValues(info, length));
    this.restored = zeros(info.num_layers, numColumns);
    this.restored.values.fill(NaN);
    for (const layer of range(info.num_layers)) {
      for (const columns of chunkedRange(numColumns, partSize)) {
        this.#parts.push({ layer, columns });
      }
    }
  }

  get isDone() {
    return this.#parts.length === 0;
  }

  /**
   * The estimated time left, from the patches so far. Before the first, it is from a run with no
   * patch.
   */
  get secondsLeft() {
    const perPatch = this.numDone ? this.#seconds / this.numDone : this.#experiment.secondsPerRun;
    return perPatch * (this.restored.values.length - this.numDone);
  }

  /** Takes in the response that has come, if any, and asks for the next. */
  advance() {
    const { metric, clean, corrupted } = this.#experiment;
    while (!this.isDone && !this.isPaused) {
      const { layer, columns } = this.#parts[0];
      const request = this.requestFor(layer, columns);
      const response = request && useResponse(request);
      if (!response) return;
      for (const result of response.results) {
        const gained = metric.score(result) - corrupted.score;
        this.restored.values[this.numDone++] = gained / (clean.score - corrupted.score);
      }
      this.#seconds += response.seconds;
      this.#parts.shift();
    }
  }

  /** The request that tries these patches. Undefined until the clean activations have come. */
  requestFor(layer, columns) {
    const { options, metric, clean, corrupted } = this.#experiment;
    const site = SITES[this.#site];
    const body = { ...options, input_ids: clean.input_ids, ...site.outputs(layer) };
    const activations = useResponse(pooledRequest(body));
    if (!activations) return undefined;

    // A body can have megabytes, so it is not built again for each render.
    const cacheKey = `${layer}: ${columns}`;
    if (this.#patchRequest?.cacheKey !== cacheKey) {
      const edits = columns.map((column, input) => {
        return { site: this.#site, layer, input, ...site.edit(activations, column) };
      });
      const prompts = columns.map(() => corrupted.input_ids);
      this.#patchRequest = {
        ...metric.request({ ...options, input_ids: prompts, edits }),
        cacheKey,
      };
    }
    return this.#patchRequest;
  }
}
