// Controls that each change one value of the state. A control is {node, draw}.

import { box, button, element, hint, memoized } from "../dom.js";
import { holdRequests } from "../server/replies.js";
import { MAX_BIAS_SCALE, defaultMaxNewTokens } from "../server/requests.js";
import { adjust, change } from "../state.js";

const TYPING_PAUSE_MS = 250;

/** `draw` takes the options as {value: text}, and returns the chosen value. */
export function menu(label, name) {
  const select = element("select", { onchange: () => change({ [name]: select.value }) });
  function show(options, value) {
    const entries = Object.entries(options);
    if (select.length !== entries.length) {
      select.replaceChildren(...entries.map(([option, text]) => new Option(text, option)));
    }
    if (select.value !== String(value)) select.value = value;
  }
  return {
    node: element("label", {}, label, select),
    show,
    draw(choice, options) {
      const value = choice.option(name, Object.keys(options));
      show(options, value);
      return value;
    },
  };
}

/**
 * A few options, given as {value: text}, side by side. Choosing one also sets the values of `reset`.
 * `draw` returns the chosen value.
 */
export function radios(label, name, options, reset = {}) {
  const node = element("div", { class: "radios", role: "radiogroup", "aria-label": label }, label);
  const inputs = Object.entries(options).map(([value, text]) => {
    const onchange = () => change({ [name]: value, ...reset });
    const input = element("input", { type: "radio", name, value, onchange });
    node.append(element("label", {}, input, text));
    return input;
  });
  return {
    node,
    draw(choice) {
      const value = choice.option(name, Object.keys(options));
      for (const input of inputs) input.checked = input.value === value;
      return value;
    },
  };
}

export function checkbox(label, name) {
  const onchange = () => change({ [name]: input.checked });
  const input = element("input", { type: "checkbox", onchange });
  return {
    node: element("label", {}, input, label),
    draw(choice) {
      input.checked = choice.flag(name);
      return input.checked;
    },
  };
}

export function numberField(label, name, attributes) {
  const onchange = () => change({ [name]: input.value });
  const input = element("input", { type: "number", min: 1, onchange, ...attributes });
  // Only when the state has changed, or a reply would wipe out a number that is half typed.
  const show = memoized((asked, value) => (input.value = value));
  return {
    node: element("label", {}, label, input),
    draw: (choice, value) => show(choice.text(name), value),
  };
}

/** Typing also sets the values of `reset`. */
export function textBox(label, name, { beside, placeholder, reset } = {}) {
  function oninput() {
    holdRequests(TYPING_PAUSE_MS);
    adjust({ [name]: field.value, ...reset });
  }
  const attributes = { id: name, rows: 1, spellcheck: "false", dir: "auto", placeholder, oninput };
  const field = element("textarea", attributes);
  return {
    node: box("input", element("label", { for: name }, label), box("controls", beside), field),
    draw(choice) {
      if (field.value !== choice.text(name)) field.value = choice.text(name);
    },
  };
}

function biasSlider() {
  const input = element("input", {
    type: "range",
    min: 0,
    max: MAX_BIAS_SCALE,
    step: 0.05,
    oninput: () => adjust({ bias_scale: input.value }),
  });
  const value = element("span", { class: "factor" });
  const reset = button("Reset", () => change({ bias_scale: 1 }));
  const title = "A factor on the encoder's position bias, in every head. At 0 it adds nothing.";
  return {
    node: box("slider", element("label", { title }, "Bias scale", input), value, reset),
    draw(choice) {
      const factor = choice.number("bias_scale", 0, MAX_BIAS_SCALE);
      input.value = factor;
      const isRound = Number(factor.toFixed(2)) === factor; // a link can give any digits
      value.textContent = `× ${isRound ? factor.toFixed(2) : factor}`;
    },
  };
}

/** How the encoder reads a text. */
export function readingControls(info) {
  const slider = biasSlider();
  const cut = checkbox("Cut at the length limit", "truncate");
  slider.node.hidden = !info.relative_bias;
  cut.node.hidden = info.truncate; // such a server always cuts
  return {
    nodes: [slider.node, cut.node],
    draw(choice) {
      slider.draw(choice);
      cut.draw(choice);
    },
  };
}

/** The text, and how the encoder reads it. */
export function sourceControls(info) {
  const reading = readingControls(info);
  const text = textBox("Text", "text", { beside: reading.nodes });
  return {
    node: text.node,
    draw(choice) {
      text.draw(choice);
      reading.draw(choice);
    },
  };
}

/** What the decoder is to score, or how much it may predict. */
export function targetControls(info) {
  const isT5 = info.positions === "relative";
  const task = isT5 && hint("T5 is told its task in the text: “translate English to German: …”");
  const attributes = { max: info.limits.max_length, placeholder: defaultMaxNewTokens(info) };
  const limit = numberField("Most tokens", "max_new_tokens", attributes);
  const placeholder = "Leave this empty, and the model predicts one";
  const beside = [task, limit.node];
  const target = textBox("Target", "target", { beside, placeholder });
  return {
    node: target.node,
    draw(choice, input) {
      target.draw(choice);
      limit.draw(choice, input.max_new_tokens ?? "");
      limit.node.hidden = Boolean(input.target);
    },
  };
}
