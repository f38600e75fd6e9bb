// The explorer. `render` draws the whole page from the state and the responses, after every change.
//
// A view is {controls, results, draw(params)}. `draw` requests the responses that it needs, and
// keeps the last ones on show until those come. It returns:
//
//   input       all that the user gave and that the results depend on
//   isCurrent   whether the results are those of the state
//   isPartial   whether current results still come in parts
//   request     for the curl command, if there is one
//   inputError  why the input allows no results, if so

import { curlCard } from "./components/curl.js";
import { box, button, element, memoized, scrollWithinBox } from "./dom.js";
import { darkMode } from "./drawing/colours.js";
import { keepFocus } from "./focus.js";
import { pluralize } from "./format.js";
import { showMessages } from "./messages.js";
import { Params } from "./params.js";
import { hasKey } from "./server/api.js";
import { checkServer, finishRender, useResponse } from "./server/cache.js";
import { INFO } from "./server/requests.js";
import { change, redraw, stateAddress, watch } from "./state.js";
import { attentionView } from "./views/attention.js";
import { biasView } from "./views/bias.js";
import { decoderView } from "./views/decoder.js";
import { headsOffView } from "./views/heads-off.js";
import { patchingView } from "./views/patching.js";

const VIEWS = [
  { name: "attention", title: "Attention", create: attentionView },
  { name: "bias", title: "Position bias", create: biasView, needs: "relative_bias" },
  { name: "mask", title: "Heads off", create: headsOffView },
  { name: "patching", title: "Patching", create: patchingView },
  { name: "decoder", title: "Decoder", create: decoderView, needs: "decoder" },
];

const byId = (id) => document.getElementById(id);

let servedInfo = null;
let revealed = new WeakSet();
let serverChange = null; // {note, address}, with the state's address at that moment

function withName(info) {
  const name = info.model.split(/[/\\]/).filter(Boolean).at(-1);
  return { ...info, name };
}

/** Everything that belongs to one model. Another model, or another theme, gets a new page. */
const buildPage = memoized((info) => {
  const sizes = `${pluralize(info.num_layers, "layer")} of ${pluralize(info.num_heads, "head")}`;
  const model = info.adapter ? `${info.model} with ${info.adapter}` : info.model;
  byId("model").textContent = `${model} · ${sizes} · ${info.precision}`;
  document.title = `${info.name} · t5serve explorer`;
  if (hasKey()) checkServer(); // this server may not need it

  const views = new Map();
  const tabs = element("nav", { "aria-label": "Views" });
  for (const { name, title, create, needs } of VIEWS) {
    if (needs && !info[needs]) continue;
    const view = create(info);
    const tab = button(title, () => change({ view: name }));
    tabs.append(tab);
    views.set(name, {
      ...view,
      tab,
      results: box("results empty", view.results),
      shownInput: null,
    });
  }
  const viewControls = element("div");
  const curl = curlCard();
  byId("controls").replaceChildren(tabs, viewControls);

  const open = memoized((view) => {
    for (const other of views.values()) other.tab.ariaCurrent = other === view;
    viewControls.replaceChildren(...view.controls);
    byId("results").replaceChildren(view.results, curl.node);
    revealed = new WeakSet();
  });

  return (params) => {
    const view = views.get(params.option("view", [...views.keys()]));
    open(view);
    const drawn = view.draw(params);
    curl.draw(drawn.request);
    return { ...drawn, view };
  };
});

function changeBetween(before, after) {
  if (before.bundle_fingerprint === after.bundle_fingerprint) {
    return "The server's settings have changed. Everything is drawn afresh.";
  }
  const model = `${after.model} in ${after.precision}`;
  return `The server's model has changed. Everything is drawn afresh, from ${model}.`;
}

/** Adds a note if the server has changed. It lasts until the user's next step. */
function noteServerChange(info, params) {
  if (servedInfo && servedInfo.fingerprint !== info.fingerprint) {
    serverChange = { note: changeBetween(servedInfo, info), address: stateAddress() };
  }
  servedInfo = info;
  if (serverChange?.address !== stateAddress()) serverChange = null;
  if (serverChange) params.notes.add(serverChange.note);
}

/** Old results are dimmed while new ones load. If those fail, the results of another input go. */
function markResults({ view, input, isCurrent, isPartial }, error) {
  byId("results").classList.toggle("stale", !isCurrent);
  byId("results").classList.toggle("failed", Boolean(error));
  for (const saveButton of document.querySelectorAll(".results .save")) {
    saveButton.disabled = !isCurrent || isPartial;
  }
  if (!view) return;
  if (isCurrent) {
    view.shownInput = JSON.stringify(input);
    view.results.classList.remove("empty");
  } else if (error && view.shownInput !== JSON.stringify(input)) {
    view.results.classList.add("empty");
  }
}

/**
 * Scrolls to each row or token that a sentence points to, once, so that the user can scroll away.
 */
function reveal() {
  for (const node of document.querySelectorAll("[data-reveal]")) {
    if (!revealed.has(node)) scrollWithinBox(node);
    revealed.add(node);
  }
}

/** Draws the page. Returns whether every response has come, with no error. */
function render() {
  const params = new Params();
  const info = useResponse(INFO, withName);
  let drawn = { isCurrent: false };
  if (info) {
    noteServerChange(info, params);
    const drawPage = buildPage(info, darkMode.matches);
    drawn = drawPage(params);
  }
  const progress = finishRender();
  markResults(drawn, progress.error);
  reveal();
  showMessages(progress, info, params, drawn);
  return !progress.isBusy && !progress.error;
}

darkMode.addEventListener("change", redraw);
addEventListener("focus", checkServer); // the user may be back from restarting the server
watch(() => keepFocus(render));
