// Keeps the keyboard's focus when a render removes or hides the control that has it. That happens
// when the page is built for another model, and when a message with a button goes away.

const CONTROLS = "main :is(textarea, input, select, button, [tabindex]):not([tabindex='-1'])";

let lastControl = null; // that had the focus, outside the messages
let lastName = null;
let isLost = false;

const isVisible = (node) => node.checkVisibility({ visibilityProperty: true });

/** What a screen reader would call the control, or the group of buttons that it is in. */
function nameOf(control) {
  const named = control.closest("[role=group]") ?? control.labels?.[0] ?? control;
  return control.tagName + (named.ariaLabel ?? named.textContent);
}

/** The last control, or the one of its name on a new page. At first, it is the text box. */
function successor() {
  if (!lastControl) return document.querySelector("textarea");
  if (isVisible(lastControl)) return lastControl;
  return [...document.querySelectorAll(CONTROLS)].find(
    (control) => nameOf(control) === lastName && isVisible(control),
  );
}

function moveFocusTo(control) {
  if (control.tagName === "TEXTAREA") {
    const end = control.value.length;
    control.setSelectionRange(lastControl?.selectionStart ?? end, lastControl?.selectionEnd ?? end);
  }
  control.focus({ preventScroll: true });
}

/**
 * Runs `render`, and gives back any focus that was lost. `render` returns whether the page is
 * complete. Until it is, the control may still appear.
 */
export function keepFocus(render) {
  const focused = document.activeElement;
  const isComplete = render();
  const hasMoved = document.activeElement !== focused && document.activeElement !== document.body;
  if (!hasMoved && !isVisible(focused)) isLost = true;
  if (!isLost) return;
  const openTab = document.querySelector("nav [aria-current=true]");
  const control = successor() ?? (isComplete ? openTab : null);
  if (control) moveFocusTo(control);
}

addEventListener("focusin", ({ target }) => {
  isLost = false;
  if (target.closest(".messages")) return;
  lastControl = target;
  lastName = nameOf(target); // a control that has been removed has no labels
});
