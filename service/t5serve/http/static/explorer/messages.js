// What the page says about itself: a long wait, an error and its remedy, and notes on the state.

import { element, memoized } from "./dom.js";
import { ServerError, getKeyStatus, hasKey, setKey } from "./server/api.js";
import { checkServer, retry } from "./server/cache.js";

const keyForm = document.getElementById("key");
const keyField = keyForm.querySelector("input");
const errorBox = document.getElementById("error");

const WRONG_KEY = "The server did not accept this API key.";

function tooLongAdvice(subject, info, isTruncating) {
  const overLimit = `The ${subject} is over the server's limit of ${info.limits.max_length} tokens.`;
  const isDecoderInput = subject === "target" || subject.endsWith("answer"); // which is never cut
  if (isDecoderInput) return `${overLimit} Shorten it.`;
  if (isTruncating || info.truncate) {
    return `The ${subject} is too large for the server to cut. Shorten it.`;
  }
  return `${overLimit} Shorten it, or tick “Cut at the length limit”.`;
}

/** An error's message for the page. The API's own messages name fields, and these name controls. */
function advice(error, info, params) {
  const subject = error.subject ?? (error.param === "target" ? "target" : "text");
  if (error.code === "input_too_long") return tooLongAdvice(subject, info, params.flag("truncate"));
  if (error.code === "body_too_large") return `The ${subject} is too large to send. Shorten it.`;
  if (error.code === "response_too_large") {
    return "These maps are larger than the server will send. Shorten the text, or lower the length.";
  }
  if (error.status === 429) return "The server is busy. Try again in a moment.";
  if (error.status > 500 && !error.code) {
    return `The server could not be reached (status ${error.status}).`;
  }
  if (error.subject && error.param) return `In the ${subject}: ${error.message}`;
  return error.message;
}

const showKeyForm = memoized((isNeeded) => {
  keyForm.hidden = !isNeeded;
  const isFocusFree = document.activeElement === document.body;
  if (isNeeded && isFocusFree) keyField.focus();
});

const showError = memoized((message, canRetry) => {
  errorBox.hidden = !message;
  errorBox.querySelector("button").hidden = !canRetry;
  errorBox.querySelector("p").textContent = message;
});

const showNotes = memoized((lines) => {
  const notes = lines.split("\n").filter(Boolean);
  const paragraphs = notes.map((note) => element("p", { class: "note" }, note));
  document.getElementById("notes").replaceChildren(...paragraphs);
});

/**
 * Shows the wait, the key form, the error and the notes. `progress` is from `finishRender`. `drawn`
 * is what the view's `draw` returned.
 */
export function showMessages({ isBusy, isSlow, error }, info, params, drawn) {
  document.querySelector("main").ariaBusy = isBusy;
  document.getElementById("waiting").hidden = !isSlow || drawn.isPartial; // that has a bar

  const needsKey = getKeyStatus() !== "accepted" || error?.status === 401;
  showKeyForm(needsKey);
  if (error && error.status !== 401) showError(advice(error, info, params), true);
  else if (getKeyStatus() === "wrong") showError(WRONG_KEY, false);
  else showError(drawn.inputError ?? "", false);
  if (error && !(error instanceof ServerError)) reportError(error);

  // Most notes depend on a response, so they wait for it unless it is slow.
  if (drawn.isCurrent || error || isSlow) showNotes([...params.notes].join("\n"));
}

/**
 * Retries every failed request, even an invalid one, since the server may have been restarted with
 * other settings.
 */
function tryAgain() {
  if (hasKey() || !keyForm.hidden) checkServer();
  retry();
}

for (const button of document.querySelectorAll(".retry")) {
  button.addEventListener("click", tryAgain);
}
keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(keyField.value.trim());
  tryAgain();
});
