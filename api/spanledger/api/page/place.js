// The reader's place in a view. The browser cannot restore it, because it looks before the view exists.
import { el } from "./dom.js";

const all = (selector) => [...document.querySelectorAll(`main ${selector}`)];

function remember() {
  const place = {
    top: scrollY,
    sideways: all(".scroller").map((scroller) => scroller.scrollLeft),
    focus: all("a").indexOf(document.activeElement),
  };
  history.replaceState(place, "");
}

/** Goes to where the reader left this view, or else to the address's fragment. Call it once the view is drawn. */
export function keepPlace() {
  const place = history.state;
  if (place) {
    all(".scroller").forEach((scroller, index) => (scroller.scrollLeft = place.sideways[index] ?? 0));
    all("a")[place.focus]?.focus({ preventScroll: true });
    scrollTo(0, place.top);
  } else if (location.hash) {
    location.replace(location.hash); // this time it finds its target, and scrolls to it, marks it and focuses it
  }
  for (const event of ["click", "submit", "scrollend"]) addEventListener(event, remember);
}

/** A link to the list that led to this task, with its page, its order and its filters. */
export function backLink() {
  const from = document.referrer && new URL(document.referrer);
  if (!from || from.origin !== location.origin || from.searchParams.has("task")) return null;
  const link = el("a", { href: from.href }, "← Back to the list");
  link.addEventListener("click", (event) => {
    const isOneStepBack = history.length > 1 && !location.hash;
    if (!isOneStepBack || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    history.back();
  });
  return link;
}
