// Edit a request, send it to this server, and read the reply.

import { keyForm, send } from "../common/api.js";
import { curlBox } from "../common/curl.js";
import { button, element } from "../common/dom.js";

const MAX_ITEMS = 8;
const MAX_CHARACTERS = 20000;

/** Indented JSON with each innermost list on one line, and long lists cut short. */
function abridge(value, indent = "") {
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  const inner = `${indent}  `;
  const lines = (items) => `\n${inner}${items.join(`,\n${inner}`)}\n${indent}`;
  if (!Array.isArray(value)) {
    return `{${lines(Object.entries(value).map(([name, item]) => `${JSON.stringify(name)}: ${abridge(item, inner)}`))}}`;
  }
  const items = value.slice(0, MAX_ITEMS).map((item) => abridge(item, inner));
  if (value.length > MAX_ITEMS) items.push(`… ${value.length - MAX_ITEMS} more`);
  return `[${value[0] && typeof value[0] === "object" ? lines(items) : items.join(", ")}]`;
}

async function textOf(response) {
  const isJson = response.headers.get("Content-Type")?.startsWith("application/json");
  const text = isJson ? abridge(await response.json()) : await response.text();
  return text.length > MAX_CHARACTERS ? `${text.slice(0, MAX_CHARACTERS)}…` : text;
}

/** `examples` are bodies, for a route that takes one. */
export function tryIt(method, path, parameters, examples) {
  const inputs = parameters.map(({ schema }) =>
    element("input", {
      value: schema.examples?.[0],
      placeholder: schema.type === "array" ? "0, 1" : schema.default,
      size: 8,
    }),
  );
  const body = examples && element("textarea", { rows: 3, spellcheck: "false", "aria-label": `Body for ${path}` });
  const status = element("span", { role: "status" });
  const reply = element("pre", { class: "reply", tabindex: 0, hidden: true });
  const [key, curl] = [element("div", { hidden: true }), curlBox()];
  const sendButton = button("Send", run, { class: "send" });
  let controller;

  function request() {
    const query = new URLSearchParams();
    parameters.forEach(({ name, schema }, index) => {
      const values = schema.type === "array" ? inputs[index].value.split(",") : [inputs[index].value];
      for (const value of values) if (value.trim()) query.append(name, value.trim());
    });
    return { method, path: `.${path}${query.size ? `?${query}` : ""}`, body: body?.value };
  }

  async function run() {
    controller?.abort();
    controller = new AbortController();
    status.textContent = "Waiting…";
    curl.show(request());
    try {
      const response = await send(request(), { signal: controller.signal });
      reply.textContent = await textOf(response);
      reply.hidden = false;
      status.textContent = `${response.status} ${response.statusText}`;
      key.hidden = response.status !== 401;
      key.replaceChildren(key.hidden ? "" : keyForm(run));
    } catch (error) {
      if (error.name === "AbortError") return;
      status.textContent = error.message;
      reply.hidden = true;
    }
  }

  function fillIn(example) {
    if (body) body.value = JSON.stringify(example);
    curl.show(request());
  }

  fillIn(examples?.[0]);
  const fields = parameters.map(({ name }, index) => element("label", {}, element("code", {}, name), inputs[index]));
  const choices =
    examples?.length > 1 ? examples.map((example, index) => button(`Example ${index + 1}`, () => fillIn(example))) : [];
  return element(
    "div",
    { class: "try-it", oninput: () => curl.show(request()) },
    element("div", { class: "heading" }, element("h3", {}, "Try it"), choices),
    fields.length > 0 && element("div", { class: "controls" }, fields),
    body,
    element("div", { class: "controls" }, sendButton, status),
    key,
    reply,
    curl.node,
  );
}
