import { hasKey, urlOf } from "./api.js";
import { button, element } from "./dom.js";

/** A POSIX shell expands nothing between single quotes; a quote itself has to step outside them. */
const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function curlCommand(request) {
  const parts = [`curl ${quote(urlOf(request))}`];
  if (hasKey()) parts.push('-H "Authorization: Bearer $T5SERVE_API_KEY"');
  if (request.body !== undefined)
    parts.push("-H 'Content-Type: application/json'", `--data-raw ${quote(request.body)}`);
  return parts.join(" \\\n  ");
}

export function curlBox() {
  const command = element("pre", { class: "curl", tabindex: 0 });
  const outcome = element("span", { class: "hint", role: "status" });

  async function copy() {
    try {
      await navigator.clipboard.writeText(command.textContent);
      outcome.textContent = "Copied";
    } catch {
      // Browsers offer the clipboard only to HTTPS and localhost.
      getSelection().selectAllChildren(command);
      outcome.textContent = "Selected: press Ctrl+C or ⌘C";
    }
  }

  const heading = element(
    "div",
    { class: "heading" },
    element("h3", {}, "As a curl command"),
    outcome,
    button("Copy", copy),
  );
  return {
    node: element("div", {}, heading, command),
    show(request) {
      command.textContent = curlCommand(request);
      outcome.textContent = "";
    },
  };
}
