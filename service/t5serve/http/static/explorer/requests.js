// What the views ask of the public API.

import { sendOrThrow } from "../common/api.js";
import { readReply } from "./safetensors.js";
import { state } from "./state.js";

function withText(path, fields) {
  const body = { text: state.text, truncate: state.truncate || undefined, ...fields };
  return { method: "POST", path, body: JSON.stringify(body) };
}

export const encodeRequest = (fields) => withText("encode", fields);
export const decodeRequest = (fields) => withText("decode", { target: state.target || undefined, ...fields });
export const biasRequest = (parameters) => ({ method: "GET", path: `bias?${new URLSearchParams(parameters)}` });

/** Pooling spares the reply an encoding that no map needs. */
export const attentionRequest = (fields) => encodeRequest({ output_attentions: true, ...fields, pooling: "mean" });

export async function fetchTensors(request, signal) {
  const response = await sendOrThrow(request, { accept: "application/x-safetensors", signal });
  return readReply(await response.arrayBuffer());
}

/** For an overview: the maps in `field` of the replies to `requestOf`, as it reads at this moment. */
export function mapSource(requestOf, field, valuesPerHead) {
  const request = requestOf({ output_attentions: true, dtype: "bfloat16" });
  return {
    id: field + request.body,
    valuesPerHead,
    async load(layers, heads, signal) {
      const body = JSON.stringify({ ...JSON.parse(request.body), layers, heads });
      return (await fetchTensors({ ...request, body }, signal))[field];
    },
  };
}

/**
 * A loader that holds one reply. Asking again for the same costs nothing. Asking for another aborts the one
 * before, so a slow reply can never replace a newer one.
 */
export function latest(prepare = (reply) => reply) {
  let held;
  return (request) => {
    const id = request.path + request.body;
    if (held?.id !== id) {
      held?.controller.abort();
      const controller = new AbortController();
      const promise = fetchTensors(request, controller.signal).then(async (reply) => {
        const prepared = await prepare(reply, controller.signal);
        controller.signal.throwIfAborted();
        return prepared;
      });
      const entry = (held = { id, controller, promise });
      promise.catch(() => (entry.id = null)); // a failure is worth trying again
    }
    return held.promise;
  };
}
