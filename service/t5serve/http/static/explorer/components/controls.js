// Controls that each change one value of the state. A control is {node, draw}.

import { box, button, element, hint, memoized } from "../dom.js";
import { debounceRequests } from "../server/cache.js";
import { MAX_BIAS_SCALE, defaultMaxNewTokens } from "../server/requests.js";
import { adjust, change } from "../state.js";

const TYPING_PAUSE_MS = 250;

/**
 * A drop-down list. Its `draw` takes the options as {value: text}, and returns the chosen value.
 */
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
    draw(params, options) {
      const value = params.option(name, Object.keys(options));
      show(options, value);
      return value;
    },
  };
}

/**
 * A few options, given as {value: text}, side by side. Choosing one also sets the values of
 * `reset`. `draw` returns the chosen value.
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
    draw(params) {
      const value = params.option(name, Object.keys(options));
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
    draw(params) {
      input.checked = params.flag(name);
      return input.checked;
    },
  };
}

export function numberField(label, name, attributes) {
  const onchange = () => change({ [name]: input.value });
  const input = element("input", { type: "number", min: 1, onchange, ...attributes });
  // Only when the state has changed, or a response would wipe out a number that is half typed.
  const show = memoized((typed, value) => (input.value = value));
  return {
    node: element("label", {}, label, input),
    draw: (params, value) => show(params.text(name), value),
  };
}

/** A labelled text area. Typing in it also sets the values of `reset`. */
export function textBox(label, name, { beside, placeholder, reset } = {}) {
  function oninput() {
    debounceRequests(TYPING_PAUSE_MS);
    adjust({ [name]: field.value, ...reset });
  }
  const attributes = { id: name, rows: 1, spellcheck: "false", dir: "auto", placeholder, oninput };
  const field = element("textarea", attributes);
  return {
    node: box("input", element("label", { for: name }, label), box("controls", beside), field),
    draw(params) {
      if (field.value !== params.text(name)) field.value = params.text(name);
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
    draw(params) {
      const factor = params.number("bias_scale", 0, MAX_BIAS_SCALE);
      input.value = factor;
      const isRound = Number(factor.toFixed(2)) === factor; // a link can give any digits
      value.textContent = `× ${isRound ? factor.toFixed(2) : factor}`;
    },
  };
}

/** The controls for the bias scale and for truncation. */
export function encoderControls(info) {
  const slider = biasSlider();
  const truncate = checkbox("Cut at the length limit", "truncate");
  slider.node.hidden = !info.relative_bias;
  truncate.node.hidden = info.truncate; // such a server always cuts
  return {
    nodes: [slider.node, truncate.node],
    draw(params) {
      slider.draw(params);
      truncate.draw(params);
    },
  };
}

/** The text box, with the encoder's controls beside it. */
export function sourceControls(info) {
  const encoder = encoderControls(info);
  const text = textBox("Text", "text", { beside: encoder.nodes });
  return {
    node: text.node,
    draw(params) {
      text.draw(params);
      encoder.draw(params);
    },
  };
}

/** The controls for the target to score, and for the most tokens to predict. */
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
    draw(params, input) {
      target.draw(params);
      limit.draw(params, input.max_new_tokens ?? "");
      limit.node.hidden = Boolean(input.target);
    },
  };
}
