// What the page says about itself: a long wait, a failure and its remedy, and notes on the choice.

import { element, memoized } from "./dom.js";
import { ServerError, getKeyStatus, hasKey, setKey } from "./server/api.js";
import { checkServer, retry } from "./server/replies.js";

const keyForm = document.getElementById("key");
const keyField = keyForm.querySelector("input");
const errorBox = document.getElementById("error");

const WRONG_KEY = "The server did not accept this API key.";

function tooLongAdvice(subject, info, isCut) {
  const overLimit = `The ${subject} is over the server's limit of ${info.limits.max_length} tokens.`;
  const isDecoderInput = subject === "target" || subject.endsWith("answer"); // which is never cut
  if (isDecoderInput) return `${overLimit} Shorten it.`;
  if (isCut || info.truncate)
    return `The ${subject} is too large for the server to cut. Shorten it.`;
  return `${overLimit} Shorten it, or tick “Cut at the length limit”.`;
}

/** The API's own messages advise programs. These name the page's controls. */
function advice(failure, info, choice) {
  const subject = failure.subject ?? (failure.param === "target" ? "target" : "text");
  if (failure.code === "input_too_long")
    return tooLongAdvice(subject, info, choice.flag("truncate"));
  if (failure.code === "body_too_large") return `The ${subject} is too large to send. Shorten it.`;
  if (failure.code === "response_too_large") {
    return "These maps are larger than the server will send. Shorten the text, or lower the length.";
  }
  if (failure.status === 429) return "The server is busy. Try again in a moment.";
  if (failure.status > 500 && !failure.code) {
    return `The server could not be reached (status ${failure.status}).`;
  }
  if (failure.subject && failure.param) return `In the ${subject}: ${failure.message}`;
  return failure.message;
}

const showKeyForm = memoized((isNeeded) => {
  keyForm.hidden = !isNeeded;
  const isFocusFree = document.activeElement === document.body;
  if (isNeeded && isFocusFree) keyField.focus();
});

const showFailure = memoized((message, canRetry) => {
  errorBox.hidden = !message;
  errorBox.querySelector("button").hidden = !canRetry;
  errorBox.querySelector("p").textContent = message;
});

const showNotes = memoized((lines) => {
  const notes = lines.split("\n").filter(Boolean);
  const paragraphs = notes.map((note) => element("p", { class: "note" }, note));
  document.getElementById("notes").replaceChildren(...paragraphs);
});

/** `progress` is from `finishAsking`. `drawn` is what the view's `draw` returned. */
export function showMessages({ isBusy, isSlow, failure }, info, choice, drawn) {
  document.querySelector("main").ariaBusy = isBusy;
  document.getElementById("waiting").hidden = !isSlow || drawn.isPartial; // that has a bar

  const needsKey = getKeyStatus() !== "accepted" || failure?.status === 401;
  showKeyForm(needsKey);
  if (failure && failure.status !== 401) showFailure(advice(failure, info, choice), true);
  else if (getKeyStatus() === "wrong") showFailure(WRONG_KEY, false);
  else showFailure(drawn.problem ?? "", false);
  if (failure && !(failure instanceof ServerError)) reportError(failure);

  // Notes come from fitting the choice to a reply, so they wait for it, unless it is long in coming.
  if (drawn.isCurrent || failure || isSlow) showNotes([...choice.notes].join("\n"));
}

/** Even a refusal can be tried again, since the server may have been restarted with other settings. */
function tryAgain() {
  if (hasKey() || !keyForm.hidden) checkServer();
  retry();
}

for (const button of document.querySelectorAll(".retry"))
  button.addEventListener("click", tryAgain);
keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(keyField.value.trim());
  tryAgain();
});
