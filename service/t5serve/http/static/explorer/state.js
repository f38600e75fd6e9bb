// All that the user has asked for. The URL's fragment mirrors it, so a link, a reload and Back
// each restore it. Browsers never send the fragment to a server.
//
// Values are strings, just as they were typed or linked. params.js validates them.

export const DEFAULTS = {
  view: "attention",
  text: "The ferry stopped in port because the river had frozen.",
  truncate: "false",
  bias_scale: "1",
  layer: "0",
  head: "0",
  query: "0",
  key: "", // the query's strongest key
  picks: "query", // what a press on a token chooses
  mark: "true", // whether a saved figure marks the cell, if one was chosen
  rank: "pair",
  reverse: "false",
  stack: "encoder",
  length: "16",
  bias_query: null,
  bias_key: null,
  target: "",
  max_new_tokens: "", // the server's default
  decoder_layer: null,
  decoder_head: null,
  step: null,
  cross_key: null,
  masked_key: "", // the step's strongest key
  maps: "cross", // which of the decoder's attentions the small maps show
  switches: "encoder", // whose heads Heads off shows
  off: "", // the heads that are off, as layer.head_layer.head
  masked_off: "",
  cross_off: "",
  clean: "translate English to German: He lives by the river.",
  corrupted: "translate English to German: She lives by the river.",
  clean_answer: "Er",
  corrupted_answer: "Sie",
  site: "residual", // what Patching patches
  patch_layer: "0",
  patch_column: "", // a token or a head; the patch that restores most
};

// Other views start from what was chosen in Attention, and keep their own choices apart from it.
const INHERITS_FROM = {
  bias_query: "query",
  bias_key: "key",
  decoder_layer: "layer",
  decoder_head: "head",
  step: "query",
  cross_key: "key",
};

const GESTURE_PAUSE_MS = 1000;
const HISTORY_RETRY_MS = 10_000;

export const state = { ...DEFAULTS };

/**
 * The name that holds this value: its own, or while that is null, the one that it inherits from.
 */
export const resolve = (name) => (state[name] === null ? INHERITS_FROM[name] : name);
export const valueOf = (name) => state[resolve(name)];

let onChange;
let lastGesture = null;
let justSetNames = []; // of the values that the last step set
let historyTimer;

function readAddress() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  for (const [name, fallback] of Object.entries(DEFAULTS)) {
    state[name] = fragment.get(name) ?? fallback;
  }
  justSetNames = history.state ?? Object.keys(DEFAULTS); // a link gives them all
  lastGesture = null;
}

/** Whether the last step set this value. If not, it may be left from another view or text. */
export const wasJustSet = (name) => justSetNames.includes(resolve(name));

export function stateAddress() {
  const changed = Object.entries(state).filter(([name, value]) => value !== DEFAULTS[name]);
  return `#${new URLSearchParams(changed)}`;
}

/** Writes the state to the URL. `method` is "pushState" or "replaceState". */
function writeAddress(method) {
  try {
    history[method](justSetNames, "", stateAddress());
  } catch {
    // Safari throws after 100 writes in a short time, as from a held key. Others drop them
    // silently.
  }
  clearTimeout(historyTimer);
  if (stateAddress() !== (location.hash || "#")) {
    historyTimer = setTimeout(writeAddress, HISTORY_RETRY_MS, "replaceState");
  }
}

/** Sets values and renders. Returns whether the state has changed. */
function apply(values, method) {
  const before = stateAddress();
  for (const [name, value] of Object.entries(values)) {
    state[name] = String(value);
  }
  justSetNames = Object.keys(values);
  const hasChanged = stateAddress() !== before;
  if (hasChanged) writeAddress(method);
  onChange();
  return hasChanged;
}

/** Sets values as one step, which Back undoes. */
export function change(values) {
  lastGesture = null;
  apply(values, "pushState");
}

/** Sets values as part of a gesture, such as typing or dragging. Back undoes the whole gesture. */
export function adjust(values) {
  const gesture = { names: Object.keys(values).join(), time: performance.now() };
  const goesOn =
    gesture.names === lastGesture?.names && gesture.time - lastGesture.time < GESTURE_PAUSE_MS;
  const hasChanged = apply(values, goesOn ? "replaceState" : "pushState");
  // A gesture that has changed nothing yet has no entry of its own in the history to replace.
  if (goesOn || hasChanged) lastGesture = gesture;
}

/** Renders after a change outside the state: a response has come, or a map has another size. */
export function redraw() {
  onChange();
}

/** Call `render` now, and after every change. */
export function watch(render) {
  onChange = render;
  addEventListener("popstate", () => {
    readAddress();
    render();
  });
  readAddress();
  render();
}
