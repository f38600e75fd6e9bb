import { element } from "../common/dom.js";
import { heatmap } from "./heatmap.js";
import { rowOf } from "./matrix.js";
import { overview } from "./overview.js";
import { card, columns, hint, weightsPlot } from "./parts.js";
import { attentionRequest, biasRequest, latest, mapSource } from "./requests.js";
import { withScores } from "./scores.js";
import { change, state, within } from "./state.js";
import { steps } from "./steps.js";
import { tokenCount, tokenStrip } from "./tokens.js";

export function attentionView(info) {
  const chooseCell = (query, key) => change({ query, key });
  const strip = tokenStrip("Tokens", (query) => change({ query }));
  const heads = overview(info, info.limits, (layer, head) => change({ layer, head }));
  const map = heatmap("Attention weights", chooseCell);
  const panel = steps(info, chooseCell);
  const [count, title] = [element("span"), element("span")];
  const loadHead = latest((reply, signal) => withScores(reply, info.attention_scale, signal));
  const loadBuckets = latest();
  const chosen = () => [within(state.layer, info.num_layers), within(state.head, info.num_heads)];
  let shown;

  function request() {
    const [layer, head] = chosen();
    const bias = info.relative_bias || undefined;
    return attentionRequest({ output_qkv: true, output_position_bias: bias, layers: [layer], heads: [head] });
  }

  async function update() {
    const [layer, head] = chosen();
    heads.press((...other) => other[0] === layer && other[1] === head);
    const [buckets, reply] = await Promise.all([
      info.relative_bias && loadBuckets(biasRequest({ stack: "encoder" })),
      loadHead(request()),
    ]);
    const { tokens, weights } = reply;
    if (reply !== shown) {
      shown = reply;
      count.textContent = tokenCount(reply);
      title.textContent = `Layer ${layer}, head ${head}`;
      strip.show(tokens);
      const caption = `${info.name}, layer ${layer}, head ${head}`;
      map.show({ ...weightsPlot(weights, tokens, tokens), rowTitle: "query", columnTitle: "key", caption });
      panel.show(reply, buckets.ranges);
    }
    heads.show(mapSource(attentionRequest, "attentions", tokens.length ** 2));
    const [query, key] = [within(state.query, tokens.length), within(state.key, tokens.length)];
    strip.choose(query, rowOf(weights, query));
    map.choose(query, key);
    panel.choose(query, key);
  }

  const results = [
    columns(
      element(
        "div",
        { class: "stack" },
        card([count, hint("Choose one to shade the text by its attention.")], strip.node),
        card(["Every head", hint("Layers down, heads across. Choose one.")], heads.node),
      ),
      card([title, map.saveButton()], map.node),
    ),
    panel.node,
  ];
  return { results, request, update };
}
