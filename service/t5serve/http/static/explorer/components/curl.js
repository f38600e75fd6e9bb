// The view's request as a command for a POSIX shell.

import { button, card, download, element, memoized } from "../dom.js";
import { digestOf } from "../format.js";
import { hasKey, urlOf } from "../server/api.js";

// A terminal takes a line of 4,096 bytes, and Linux an argument of 128 KiB.
const MAX_INLINE_BYTES = 4000;

/** Quotes for a POSIX shell, which expands nothing between single quotes. */
const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function curlCommand(request, needsKey, data) {
  const lines = [`curl ${quote(urlOf(request))}`];
  if (needsKey) lines.push('-H "Authorization: Bearer $T5SERVE_API_KEY"');
  if (request.body) lines.push("-H 'Content-Type: application/json'", data);
  return lines.join(" \\\n  ");
}

export function curlCard() {
  const command = element("pre", { class: "curl", tabindex: 0 });
  const outcome = element("span", { class: "hint", role: "status" });
  const saveButton = button("", () => download(file.name, file));
  const node = card(["As a curl command", outcome, saveButton, button("Copy", copy)], command);
  let request;
  let file; // the request's body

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

  const show = memoized((id, needsKey) => {
    const body = JSON.stringify(request.body ?? null);
    // The name follows the content, so that a command cannot send a file that was saved for
    // another.
    file = new File([body], `request-${digestOf(body)}.json`);
    const isLong = new Blob([quote(body)]).size > MAX_INLINE_BYTES;
    const data = isLong ? `--data-binary @${file.name}` : `--data-raw ${quote(body)}`;
    command.textContent = curlCommand(request, needsKey, data);
    outcome.textContent = isLong ? "The body is too long for a command, so it goes in a file." : "";
    saveButton.textContent = `Save ${file.name}`;
    saveButton.hidden = !isLong;
  });

  return {
    node,
    /** Without a request, there is no command. */
    draw(newRequest) {
      request = newRequest;
      node.style.visibility = request ? "" : "hidden"; // it keeps its room, or the page would jump
      if (request) show(request.id, hasKey());
    },
  };
}
