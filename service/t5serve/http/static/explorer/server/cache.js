// A cache of the responses that the page is rendered from.
//
// A render never waits. It calls `useResponse` for each request, gets the response or nothing, and
// runs again whenever one arrives. A request that a render does not use is aborted and evicted, so
// a slow response can never replace a newer one.

import { redraw } from "../state.js";
import { NO_RESPONSE, ServerError, dropKeyIfUnneeded, errorOf, send } from "./api.js";
import { INFO } from "./requests.js";
import { readSafetensors } from "./safetensors.js";

const LONG_WAIT_MS = 2000;

const entries = new Map(); // by request id: {controller, isUsed, isSlow, response, error}
let modelId = null;
let delayedUntil = 0;

function evict(shouldEvict) {
  for (const [id, entry] of entries) {
    if (!shouldEvict(entry)) continue;
    entry.controller.abort();
    entries.delete(id);
  }
}

/** Empties the cache if the model or its settings have changed, so that no page mixes two. */
function noticeModel(httpResponse) {
  const previousId = modelId;
  modelId = httpResponse.headers.get("X-Model-Id") ?? modelId; // a proxy's error page has none
  if (previousId !== null && previousId !== modelId) {
    evict(() => true);
    redraw();
  }
}

async function fetchResponse(request, signal) {
  const delayMs = delayedUntil - performance.now();
  if (delayMs > 0) await new Promise((resolve) => setTimeout(resolve, delayMs));
  const start = performance.now();
  const httpResponse = await send(request, signal);
  noticeModel(httpResponse);
  if (!httpResponse.ok) throw await errorOf(httpResponse);
  try {
    if (request === INFO) return await httpResponse.json();
    const fields = readSafetensors(await httpResponse.arrayBuffer());
    return { ...fields, requestBody: request.body, seconds: (performance.now() - start) / 1000 };
  } catch {
    throw new ServerError("The response was cut off.");
  }
}

async function load(entry, request, prepare) {
  const { signal } = entry.controller;
  const timer = setTimeout(() => {
    entry.isSlow = true;
    redraw();
  }, LONG_WAIT_MS);
  try {
    entry.response = await prepare(await fetchResponse(request, signal), signal);
  } catch (error) {
    error.subject = request.subject;
    entry.error = error;
  }
  clearTimeout(timer);
  if (!signal.aborted) redraw();
}

/**
 * The response after `prepare`, with the request's body as `requestBody`, and the `seconds` that it
 * took. Undefined until it is there.
 */
export function useResponse(request, prepare = (response) => response) {
  if (!entries.has(request.id)) {
    entries.set(request.id, { controller: new AbortController() });
    load(entries.get(request.id), request, prepare);
  }
  const entry = entries.get(request.id);
  entry.isUsed = true;
  return entry.response;
}

export const isCached = (request) => entries.has(request.id);

/** Evicts what this render did not use. Returns {isBusy, isSlow, error} for the rest. */
export function finishRender() {
  evict((entry) => !entry.isUsed);
  const used = [...entries.values()];
  for (const entry of used) entry.isUsed = false;
  const pending = used.filter((entry) => !entry.response && !entry.error);
  return {
    isBusy: pending.length > 0,
    isSlow: pending.some((entry) => entry.isSlow),
    error: used.find((entry) => entry.error)?.error,
  };
}

export function retry() {
  evict((entry) => entry.error);
  redraw();
}

/** Delays new requests for a moment, so that the server is not asked at every key press. */
export function debounceRequests(milliseconds) {
  delayedUntil = performance.now() + milliseconds;
}

/** Notices another model or key. A server that is away is reported by the page's next request. */
export async function checkServer() {
  let httpResponse;
  try {
    await dropKeyIfUnneeded(INFO);
    httpResponse = await send(INFO);
  } catch {
    return;
  }
  noticeModel(httpResponse);
  // The same model may be back after an absence, or need no key now.
  if (httpResponse.ok) {
    evict((entry) => [NO_RESPONSE, 401, 502, 503, 504].includes(entry.error?.status));
  }
  redraw();
}
