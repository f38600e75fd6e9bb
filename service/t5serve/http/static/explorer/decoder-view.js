// The decoder's masked attention to its own past, and its cross attention to the text.

import { element } from "../common/dom.js";
import { counted, fixed } from "./format.js";
import { heatmap } from "./heatmap.js";
import { rowOf } from "./matrix.js";
import { overview } from "./overview.js";
import { bindText, card, columns, hint, menu, weightsPlot } from "./parts.js";
import { decodeRequest, latest, mapSource } from "./requests.js";
import { matrixOf } from "./safetensors.js";
import { change, state, within } from "./state.js";
import { named, tokenCount, tokenStrip } from "./tokens.js";

export function decoderView(info) {
  const placeholder = "Leave this empty, and the model predicts one";
  const field = element("textarea", { id: "target", rows: 1, spellcheck: "false", dir: "auto", placeholder });
  const showTarget = bindText(field, "target");
  const chooseCell = (query, key) => change({ query, key });
  const sourceStrip = tokenStrip("Source tokens", (key) => change({ key }));
  const targetStrip = tokenStrip("Target tokens", (query) => change({ query }));
  const heads = overview(info.decoder, info.limits, (layer, head) => change({ layer, head }));
  const [crossMap, maskedMap] = [heatmap("Cross attention", chooseCell), heatmap("Masked attention", chooseCell)];
  const kindMenu = menu("Show", "maps", [
    ["cross", "Cross attention"],
    ["masked", "Masked attention"],
  ]);
  const [outcome, crossTitle, maskedTitle] = [element("span"), element("span"), element("span")];
  const [output, step, source] = [element("p", { class: "output", dir: "auto" }), hint(), hint()];
  const load = latest();
  const chosen = () => [within(state.layer, info.decoder.num_layers), within(state.head, info.decoder.num_heads)];
  let shown;

  function request() {
    const [layer, head] = chosen();
    return decodeRequest({ output_attentions: true, layers: [layer], heads: [head] });
  }

  function showHead(reply, whose) {
    const targets = reply.target_tokens;
    // Each step reads the token that the step before it predicted.
    const inputs = ["(start)", ...targets.slice(0, -1)];
    const stopped = !state.target && reply.finish_reason === "length" ? ", stopped at the limit" : "";
    outcome.textContent = `${state.target ? "Your target" : "Predicted"}: ${counted(targets.length, "token")}${stopped}`;
    output.textContent = reply.text;
    crossTitle.textContent = `Cross attention, ${whose}`;
    maskedTitle.textContent = `Masked attention, ${whose}`;
    sourceStrip.show(reply.tokens);
    targetStrip.show(targets);
    crossMap.show({
      ...weightsPlot(matrixOf(reply.cross_attentions), targets, reply.tokens),
      rowTitle: "step that predicts",
      columnTitle: "source token",
      caption: `${info.name}, cross attention, ${whose}`,
    });
    maskedMap.show({
      ...weightsPlot(matrixOf(reply.attentions), targets, inputs),
      rowTitle: "step that predicts",
      columnTitle: "token read so far",
      caption: `${info.name}, masked attention, ${whose}`,
      causal: true,
    });
  }

  async function update() {
    const [layer, head] = chosen();
    const masked = state.maps === "masked";
    showTarget(state.target);
    kindMenu.show(masked ? "masked" : "cross");
    heads.press((...other) => other[0] === layer && other[1] === head);
    const reply = await load(request());
    if (reply !== shown) showHead(reply, `layer ${layer}, head ${head}`);
    shown = reply;

    const [m, n] = [reply.target_tokens.length, reply.tokens.length];
    heads.show(mapSource(decodeRequest, masked ? "attentions" : "cross_attentions", m * (m + n)));
    const query = within(state.query, m);
    const logprobs = Array.from(reply.logprobs.values);
    step.textContent = `Shaded by probability. ${named(reply.target_tokens, query)} has log-probability ${fixed(logprobs[query])}.`;
    source.textContent = `The source, ${tokenCount(reply)}, shaded by the cross attention of that step.`;
    targetStrip.choose(query, logprobs.map(Math.exp), "probability");
    sourceStrip.choose(within(state.key, n), rowOf(matrixOf(reply.cross_attentions), query));
    for (const map of [crossMap, maskedMap]) map.choose(query, state.key);
  }

  const prefix =
    info.positions === "relative" && hint("T5 is told its task in the text, as in “translate English to German: …”.");
  const controls = element("div", { class: "input" }, element("label", { for: "target" }, "Target"), prefix, field);
  const headsHeading = ["Every head of the decoder", element("div", { class: "controls" }, kindMenu.node)];
  const results = [
    columns(
      card(outcome, output, step, targetStrip.node, source, sourceStrip.node),
      card(headsHeading, hint("Layers down, heads across. Choose one."), heads.node),
    ),
    columns(
      card([crossTitle, crossMap.saveButton()], crossMap.node),
      card([maskedTitle, maskedMap.saveButton()], maskedMap.node),
    ),
  ];
  return { controls, results, request, update };
}
