// Asks the server what it serves, and keeps the page in step with the state.
//
// A view is {controls, results, request(), update()}. Its controls stay when an update fails; its results do not.

import { ServerError, hasKey, keyForm, sendOrThrow } from "../common/api.js";
import { curlBox } from "../common/curl.js";
import { button, element } from "../common/dom.js";
import { attentionView } from "./attention-view.js";
import { biasView } from "./bias-view.js";
import { darkMode } from "./colours.js";
import { decoderView } from "./decoder-view.js";
import { counted } from "./format.js";
import { maskView } from "./mask-view.js";
import { bindText } from "./parts.js";
import { change, state, watch } from "./state.js";

const byId = (id) => document.getElementById(id);
const curl = curlBox();
const showText = bindText(byId("text"), "text");
let views;
let newest = 0;

async function start() {
  const served = await (await sendOrThrow({ method: "GET", path: "info" })).json();
  if (views) return; // another render got here first
  const info = { ...served, name: served.model.split(/[/\\]/).filter(Boolean).at(-1) };
  const sizes = `${counted(info.num_layers, "layer")} of ${counted(info.num_heads, "head")}`;
  byId("model").textContent = `${info.model} · ${sizes} · ${info.precision}`;
  byId("truncate").parentElement.hidden = info.truncate; // such a server always cuts
  document.title = `${info.name} · t5serve explorer`;
  const offered = [
    ["attention", "Attention", attentionView],
    info.relative_bias && ["bias", "Position bias", biasView],
    ["mask", "Heads off", maskView],
    info.decoder && ["decoder", "Decoder", decoderView],
  ];
  views = offered.filter(Boolean).map(([name, title, create]) => {
    const view = create(info);
    const results = element("div", { class: "results", hidden: true }, view.results);
    const tab = button(title, () => change({ view: name }));
    return { ...view, name, tab, results, node: element("div", {}, view.controls, results) };
  });
  byId("views").replaceChildren(...views.map((view) => view.tab));
  byId("explorer").hidden = byId("request").hidden = false;
}

function switchView() {
  const view = views.find(({ name }) => name === state.view) ?? views[0];
  views.forEach((other) => other.tab.setAttribute("aria-current", other === view));
  if (!view.node.isConnected) byId("view").replaceChildren(view.node);
  byId("input").hidden = Boolean(view.ignoresText);
  byId("truncate").checked = state.truncate;
  showText(state.text);
  return view;
}

function report(failure) {
  const needsKey = failure?.status === 401;
  byId("key").replaceChildren(needsKey ? keyForm(render) : "");
  byId("error").textContent = failure?.message ?? "";
  byId("error").hidden = !failure || (needsKey && !hasKey());
}

async function render() {
  const turn = ++newest;
  let view, failure;
  document.querySelector("main").ariaBusy = true;
  try {
    if (!views) await start();
    view = switchView();
    await view.update();
  } catch (error) {
    failure = error;
  }
  if (turn !== newest) return;
  report(failure);
  if (view) {
    view.results.hidden = Boolean(failure);
    curl.show(view.request());
  }
  // New results are laid out in the next frame, and their maps painted in the one after.
  requestAnimationFrame(() => requestAnimationFrame(() => (document.querySelector("main").ariaBusy = turn !== newest)));
  if (failure && !(failure instanceof ServerError)) throw failure;
}

byId("request").append(curl.node);
byId("truncate").addEventListener("change", (event) => change({ truncate: event.target.checked }));
darkMode.addEventListener("change", render);
watch(render);
render();
