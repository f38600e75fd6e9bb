// The replies that the page is drawn from.
//
// Drawing never waits. It `ask`s for each reply, gets it or nothing, and is done again whenever one
// arrives. What a drawing does not ask for is aborted and forgotten, so a slow reply can never
// replace a newer one.

import { redraw } from "../state.js";
import { NO_REPLY, ServerError, dropKeyIfUnneeded, refusalOf, send } from "./api.js";
import { INFO } from "./requests.js";
import { readSafetensors } from "./safetensors.js";

const LONG_WAIT_MS = 2000;

const entries = new Map(); // by request id: {controller, isWanted, isSlow, reply, failure}
let modelId = null;
let heldUntil = 0;

function forget(isUnwanted) {
  for (const [id, entry] of entries) {
    if (!isUnwanted(entry)) continue;
    entry.controller.abort();
    entries.delete(id);
  }
}

/** Every response names the model and the settings that gave it. Replies of two must never meet. */
function noticeModel(response) {
  const previousId = modelId;
  modelId = response.headers.get("X-Model-Id") ?? modelId; // a proxy's error page has none
  if (previousId !== null && previousId !== modelId) {
    forget(() => true);
    redraw();
  }
}

async function fetchReply(request, signal) {
  const heldMs = heldUntil - performance.now();
  if (heldMs > 0) await new Promise((resolve) => setTimeout(resolve, heldMs));
  const start = performance.now();
  const response = await send(request, signal);
  noticeModel(response);
  if (!response.ok) throw await refusalOf(response);
  try {
    if (request === INFO) return await response.json();
    const fields = readSafetensors(await response.arrayBuffer());
    return { ...fields, asked: request.body, seconds: (performance.now() - start) / 1000 };
  } catch {
    throw new ServerError("The reply was cut off.");
  }
}

async function load(entry, request, prepare) {
  const { signal } = entry.controller;
  const timer = setTimeout(() => {
    entry.isSlow = true;
    redraw();
  }, LONG_WAIT_MS);
  try {
    entry.reply = await prepare(await fetchReply(request, signal), signal);
  } catch (error) {
    error.subject = request.subject;
    entry.failure = error;
  }
  clearTimeout(timer);
  if (!signal.aborted) redraw();
}

/**
 * The reply after `prepare`, with the request's body as `asked`, and the `seconds` that it took.
 * Undefined until it is there.
 */
export function ask(request, prepare = (reply) => reply) {
  if (!entries.has(request.id)) {
    entries.set(request.id, { controller: new AbortController() });
    load(entries.get(request.id), request, prepare);
  }
  const entry = entries.get(request.id);
  entry.isWanted = true;
  return entry.reply;
}

export const wasAsked = (request) => entries.has(request.id);

/** Ends a drawing. Returns {isBusy, isSlow, failure} for the replies that it asked for. */
export function finishAsking() {
  forget((entry) => !entry.isWanted);
  const wanted = [...entries.values()];
  for (const entry of wanted) entry.isWanted = false;
  const pending = wanted.filter((entry) => !entry.reply && !entry.failure);
  return {
    isBusy: pending.length > 0,
    isSlow: pending.some((entry) => entry.isSlow),
    failure: wanted.find((entry) => entry.failure)?.failure,
  };
}

export function retry() {
  forget((entry) => entry.failure);
  redraw();
}

/** Keeps new requests back for a moment, so that the server is not asked at every key press. */
export function holdRequests(milliseconds) {
  heldUntil = performance.now() + milliseconds;
}

/** Notices another model or key. A server that is away is reported by the page's next request. */
export async function checkServer() {
  let response;
  try {
    await dropKeyIfUnneeded(INFO);
    response = await send(INFO);
  } catch {
    return;
  }
  noticeModel(response);
  // The same model may be back after an absence, or need no key now.
  if (response.ok)
    forget((entry) => [NO_REPLY, 401, 502, 503, 504].includes(entry.failure?.status));
  redraw();
}
