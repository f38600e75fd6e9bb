// Every node on the page is made here. Strings become text nodes, so no text is read as markup.

export const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** Gives a node its attributes and children, but for those that are false or undefined. */
export function fill(node, attributes, children) {
  const isPresent = (value) => value !== false && value !== undefined;
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value === true) node.setAttribute(name, "");
    else if (isPresent(value)) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter(isPresent));
  return node;
}

export function element(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function shape(tag, attributes = {}, ...children) {
  return fill(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

export function button(label, onclick, attributes = {}) {
  return element("button", { type: "button", onclick, ...attributes }, label);
}

export const box = (className, ...content) => element("div", { class: className }, ...content);
export const hint = (...content) => element("p", { class: "hint" }, ...content);

/** A titled section. `heading` is a title, or a list of a title and what stands beside it. */
export function card(heading, ...content) {
  const [title, ...beside] = [heading].flat();
  const top = box("heading", element("h2", {}, title), beside);
  return element("section", { class: "card" }, top, ...content);
}

/** A table in a box that scrolls, so that a wide one never widens the page. */
export function table(label, headings, rows) {
  const cells = headings.map((heading) => element("th", { scope: "col" }, heading));
  const head = element("thead", {}, element("tr", {}, cells));
  const content = element("table", {}, head, element("tbody", {}, rows));
  const attributes = { class: "scroller", tabindex: 0, role: "region", "aria-label": label };
  return element("div", attributes, content);
}

/** Scrolls the box that holds `node`. Not scrollIntoView, which would also move the page. */
export function scrollWithinBox(node) {
  const scroller = node.closest(".scroller");
  const outer = scroller.getBoundingClientRect();
  const inner = node.getBoundingClientRect();
  const isHidden = inner.top < outer.top || inner.bottom > outer.bottom;
  if (isHidden) scroller.scrollTop += inner.top - outer.top - (outer.height - inner.height) / 2;
}

export function download(name, blob) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000); // the browser reads it in its own time
}

/**
 * Wraps `work`, so that it runs only if its arguments differ from the last call's. The whole page
 * is rendered after every change, and this keeps that quick and the focus in place.
 */
export function memoized(work) {
  let last = null;
  return (...values) => {
    const isSame = last?.values.every((value, index) => value === values[index]);
    if (!isSame) last = { values, result: work(...values) };
    return last.result;
  };
}
