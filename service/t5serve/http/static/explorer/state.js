// All that the visitor has asked for. The URL's fragment mirrors it, so a link, a reload and Back
// each restore it. Browsers never send the fragment to a server.
//
// Values are strings, just as they were typed or linked. choice.js fits them to the model.

const DEFAULTS = {
  view: "attention",
  text: "The ferry stopped in port because the river had frozen.",
  truncate: "false",
  bias_scale: "1",
  layer: "0",
  head: "0",
  query: "0",
  key: "", // the query's strongest key
  masked_key: "", // the same in the decoder's masked attention
  rank: "pair",
  reverse: "false",
  stack: "encoder",
  length: "16",
  target: "",
  max_new_tokens: "", // the server's default
  maps: "cross", // which of the decoder's attentions the small maps show
  switches: "encoder", // whose heads Heads off shows
  off: "", // the heads that are off, as layer.head_layer.head
  masked_off: "",
  cross_off: "",
};

const GESTURE_PAUSE_MS = 1000;
const HISTORY_RETRY_MS = 10_000;

export const state = { ...DEFAULTS };

let onChange;
let lastGesture = null;
let historyTimer;

function readAddress() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  for (const [name, fallback] of Object.entries(DEFAULTS)) {
    state[name] = fragment.get(name) ?? fallback;
  }
  lastGesture = null;
}

export function stateAddress() {
  const changed = Object.entries(state).filter(([name, value]) => value !== DEFAULTS[name]);
  return `#${new URLSearchParams(changed)}`;
}

/** `method` is "pushState" or "replaceState". */
function writeAddress(method) {
  try {
    history[method](null, "", stateAddress());
  } catch {
    // Safari throws after 100 writes in a short time, as from a held key. Others drop them silently.
  }
  clearTimeout(historyTimer);
  if (stateAddress() !== (location.hash || "#")) {
    historyTimer = setTimeout(writeAddress, HISTORY_RETRY_MS, "replaceState");
  }
}

function apply(values, method) {
  const before = stateAddress();
  for (const [name, value] of Object.entries(values)) {
    state[name] = String(value);
  }
  if (stateAddress() !== before) writeAddress(method);
  onChange();
}

/** One step, which Back undoes. */
export function change(values) {
  lastGesture = null;
  apply(values, "pushState");
}

/** A part of a gesture, such as typing or dragging. Back undoes the whole gesture. */
export function adjust(values) {
  const gesture = { names: Object.keys(values).join(), time: performance.now() };
  const goesOn =
    gesture.names === lastGesture?.names && gesture.time - lastGesture.time < GESTURE_PAUSE_MS;
  lastGesture = gesture;
  apply(values, goesOn ? "replaceState" : "pushState");
}

/** For what changes outside the state: a reply has come, or a map has another size. */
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
