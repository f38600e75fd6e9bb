// All that decides what is on view. The URL's fragment mirrors it, and browsers never send that to a server.

const DEFAULTS = {
  view: "attention",
  text: "The ferry stopped in port because the river had frozen.",
  truncate: false,
  layer: 0,
  head: 0,
  query: 0,
  key: 0,
  off: "", // heads that are switched off, as layer.head_layer.head
  stack: "encoder",
  length: 16,
  target: "",
  maps: "cross", // which of the decoder's attentions its overview shows
};

// Safari throws if the history is rewritten more than 100 times in 30 seconds, as a held arrow key would do.
const WRITE_DELAY_MS = 300;

export const state = { ...DEFAULTS };
let notify = () => {};
let timer;

function read() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  for (const [name, fallback] of Object.entries(DEFAULTS)) {
    const given = fragment.get(name);
    if (given === null) state[name] = fallback;
    else if (typeof fallback === "number") state[name] = /^\d{1,6}$/.test(given) ? Number(given) : fallback;
    else state[name] = typeof fallback === "boolean" ? given === "true" : given;
  }
}

function write() {
  const changed = Object.entries(state).filter(([name, value]) => value !== DEFAULTS[name]);
  history.replaceState(null, "", `#${new URLSearchParams(changed)}`);
}

export function change(values) {
  Object.assign(state, values);
  clearTimeout(timer);
  timer = setTimeout(write, WRITE_DELAY_MS);
  notify();
}

export function watch(onChange) {
  notify = onChange;
  read();
  addEventListener("hashchange", () => {
    read();
    notify();
  });
}

/** A link may have been made for a longer text or a larger model. */
export const within = (index, count) => Math.max(0, Math.min(index, count - 1));
