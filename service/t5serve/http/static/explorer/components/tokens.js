// A text as its tokens, each shaded by a weight.

import { button, element, memoized, scrollWithinBox } from "../dom.js";
import { WEIGHTS, shade } from "../drawing/colours.js";
import { percent, pluralize, weight } from "../format.js";
import { isUnknown } from "../labels.js";
import { adjust, change } from "../state.js";
import { arrowsMoveFocus, setTabStop } from "./keyboard.js";

export function tokenCount({ tokens, unknown_tokens: numUnknown, truncated }) {
  const parts = [pluralize(tokens.length, "token")];
  if (numUnknown) parts.push(`${numUnknown} unknown to the model`);
  if (truncated) parts.push("cut at the length limit");
  return parts.join(", ");
}

/** Adds a note if the text was truncated. `response` must be about the present text. */
export function noteTruncation(response, params, subject = "text") {
  if (response.truncated) {
    params.notes.add(`The ${subject} was cut to ${response.tokens.length} tokens.`);
  }
}

/**
 * A row of token buttons. `choose(index, withShift)` gives the change of state for a token. A strip
 * whose `meaning` is "probability" writes each value under its token.
 */
export function tokenStrip(name, choose, meaning = "weight") {
  const node = element("div", { class: "tokens scroller", role: "group", "aria-label": name });

  // The same tokens come back with every head, and new buttons would lose the focus.
  const buildButtons = memoized((description) => {
    const { tokens, labels } = JSON.parse(description);
    const buttons = labels.map((label, index) => {
      const onclick = (event) => change(choose(index, event.shiftKey));
      return button(label, onclick, { class: isUnknown(tokens[index]) && "unknown", dir: "auto" });
    });
    arrowsMoveFocus(buttons, { onMove: (index) => adjust(choose(index, false)) });
    node.replaceChildren(...buttons);
    return buttons;
  });

  const showTabStop = memoized((buttons, index) => {
    setTabStop(buttons, index);
    scrollWithinBox(buttons[index]);
  });

  return {
    node,
    /**
     * `values` shade the tokens. `marked` is the index of a second token to point out, and
     * `tabStop` that of the token from which the arrow keys start.
     */
    draw({ tokens, labels, values, chosen, marked, tabStop = chosen }) {
      const buttons = buildButtons(JSON.stringify({ tokens, labels }));
      buttons.forEach((token, index) => {
        const unknown = isUnknown(tokens[index]) ? `${tokens[index]}, unknown to the model, ` : "";
        token.title = `${index}: ${unknown}${meaning} ${weight(values[index])}`;
        token.ariaPressed = index === chosen;
        token.ariaCurrent = index === marked;
        if (meaning === "probability") token.dataset.value = percent(values[index]);
        shade(token, WEIGHTS, values[index]);
      });
      showTabStop(buttons, tabStop);
    },
  };
}
