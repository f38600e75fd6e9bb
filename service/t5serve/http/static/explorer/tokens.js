// A text as its tokens, each shaded by a weight.

import { button, element } from "../common/dom.js";
import { WEIGHTS, shade } from "./colours.js";
import { counted, weight } from "./format.js";
import { arrowsMoveFocus, tabStop } from "./keys.js";

export const isUnknown = (token) => token === "<unk>" || token === "[UNK]";
export const named = (tokens, index) => `${tokens[index]} (${index})`;

export function tokenCount({ tokens, truncated }) {
  const unknown = tokens.filter(isUnknown).length;
  const notes = [unknown && `${unknown} unknown to the model`, truncated && "cut at the length limit"];
  return [counted(tokens.length, "token"), ...notes.filter(Boolean)].join(", ");
}

export function tokenStrip(label, onChoose) {
  const node = element("div", { class: "tokens", role: "group", "aria-label": label });
  let buttons = [];
  let shown;

  return {
    node,
    show(tokens) {
      // The same text comes back with every head, and new buttons would lose the focus.
      if (shown === JSON.stringify(tokens)) return;
      shown = JSON.stringify(tokens);
      buttons = tokens.map((token, index) =>
        button(token, () => onChoose(index), { class: isUnknown(token) && "unknown" }),
      );
      arrowsMoveFocus(buttons, buttons.length, onChoose);
      node.replaceChildren(...buttons);
    },
    choose(chosen, weights, meaning = "weight") {
      tabStop(buttons, chosen);
      buttons.forEach((token, index) => {
        const unknown = token.classList.contains("unknown") ? "unknown to the model, " : "";
        token.title = `${index}: ${unknown}${meaning} ${weight(weights[index])}`;
        token.setAttribute("aria-pressed", index === chosen);
        shade(token, WEIGHTS, weights[index]);
      });
      // Not scrollIntoView, which would also pull the page away from the map in use.
      const top = buttons[chosen].offsetTop - node.scrollTop;
      if (top < 0 || top + buttons[chosen].offsetHeight > node.clientHeight)
        node.scrollTop += top - node.clientHeight / 2;
    },
  };
}
