// A request is {method, path, body}. The path is relative, so that the pages work behind a path prefix.

import { button, element } from "./dom.js";

const KEY_NAME = `t5serve key for ${new URL(".", location.href).pathname}`;
let key = withStorage((storage) => storage.getItem(KEY_NAME));

/** Where a browser's privacy settings forbid storage, the key lasts only as long as the page. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

export class ServerError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => Boolean(key);
export const urlOf = (request) => new URL(request.path, location.href).href;

export async function send(request, { accept = "application/json", signal } = {}) {
  const headers = { Accept: accept };
  if (request.body !== undefined) headers["Content-Type"] = "application/json";
  if (key) headers.Authorization = `Bearer ${key}`;
  try {
    return await fetch(urlOf(request), { method: request.method, body: request.body, headers, signal });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new ServerError("The server does not answer. Is it still running?");
  }
}

/** The response if it is a success, else an error with the server's own message. */
export async function sendOrThrow(request, options) {
  const response = await send(request, options);
  if (response.ok) return response;
  const reply = await response.json().catch(() => null); // a proxy's error page is not JSON
  throw new ServerError(reply?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

export function keyForm(onKey) {
  // A header cannot carry other characters.
  const input = element("input", { type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" });
  function submit() {
    if (!input.reportValidity()) return;
    key = input.value.trim();
    withStorage((storage) => storage.setItem(KEY_NAME, key));
    onKey();
  }
  input.addEventListener("keydown", (event) => event.key === "Enter" && submit());
  const form = element(
    "section",
    { class: "card" },
    element("h2", {}, "This server needs an API key"),
    element("p", { class: "hint" }, "The key stays in this tab. It is never put in a link or in a curl command."),
    element("div", { class: "controls" }, element("label", {}, "API key", input), button("Use key", submit)),
  );
  queueMicrotask(() => input.focus());
  return form;
}
