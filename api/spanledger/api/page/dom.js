// Strings only ever become text nodes, so markup in users' text stays text.

const isPresent = (value) => value != null && value !== false;
const nodesOf = (children) => children.flat(Infinity).filter(isPresent);

/** `el("td.number", { title }, ...children)`. The attributes are optional. Null and false are left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) element.setAttribute(name, value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...nodesOf(children));
  return element;
}

/** Like `fill`, for content that changes under the reader: it keeps the focus, open folds and scroll positions. */
export function refill(element, ...children) {
  const fresh = fill(element.cloneNode(), children);
  const all = (selector) => [...element.querySelectorAll(selector)];
  const unfolded = new Set(all("details[open]").map((details) => details.textContent));
  for (const details of fresh.querySelectorAll("details")) details.open = unfolded.has(details.textContent);
  if (fresh.isEqualNode(element)) return;
  const focused = element.contains(document.activeElement) ? document.activeElement : null;
  const twins = () => all("a, [tabindex]").filter((one) => one.href === focused?.href);
  const position = twins().indexOf(focused);
  const scrolled = all(".scroller").map((scroller) => scroller.scrollLeft);
  element.replaceChildren(...fresh.childNodes);
  all(".scroller").forEach((scroller, index) => (scroller.scrollLeft = scrolled[index] ?? 0));
  twins()[position]?.focus({ preventScroll: true });
}

/** Sets an element's size through the CSSOM, because the content security policy forbids style attributes. */
export function sized(element, share) {
  element.style.setProperty("--share", Number.isFinite(share) ? share : 0);
  return element;
}
