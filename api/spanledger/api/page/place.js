// The reader's place in a view, and the way back from a task to its list.
// The browser cannot restore a place, because it looks before the view exists.
import { address, query } from "./address.js";
import { el } from "./dom.js";

const LAST_LIST = "spanledger.list";

const all = (selector) => [...document.querySelectorAll(`main ${selector}`)];
const isTask = (parameters) => parameters.has("task");

/** On a task's view, the list that led to it: its `href`, and if it is in this tab its `place` and its history `key`. */
const list = isTask(query) ? (history.state?.list ?? listBehindReferrer()) : null;

function listBehindReferrer() {
  const from = document.referrer && new URL(document.referrer);
  if (!from || from.origin + from.pathname !== location.origin + location.pathname) return null;
  const last = lastList();
  if (isTask(from.searchParams) || last?.href.split("#")[0] === from.href) return last;
  return { href: from.href };
}

// A browser may refuse storage, and the way back then has only the list's address.
function lastList() {
  try {
    return JSON.parse(sessionStorage.getItem(LAST_LIST));
  } catch {
    return null;
  }
}

/** Tells the tab's next view which list the reader was in, and whether this click returns to it. */
function handOver({ target }) {
  const here = { href: location.href, place: currentPlace(), key: window.navigation?.currentEntry?.key };
  const last = isTask(query) ? list && { ...list, isReturning: target.matches(".back") } : here;
  try {
    sessionStorage.setItem(LAST_LIST, JSON.stringify(last));
  } catch {
    // see lastList
  }
}

function currentPlace() {
  return {
    top: scrollY,
    sideways: all(".scroller").map((scroller) => scroller.scrollLeft),
    focus: all("a").indexOf(document.activeElement),
  };
}

const remember = () => history.replaceState({ place: currentPlace(), list }, "");

/** Goes to where the reader left this view, or else to the address's fragment. Call it once the view is drawn. */
export function keepPlace() {
  const last = lastList();
  const place = history.state?.place ?? (last?.isReturning && last.href === location.href && last.place);
  if (location.hash) location.replace(location.hash); // this time it finds its target, and scrolls to it, marks it and focuses it
  if (place) {
    all(".scroller").forEach((scroller, index) => (scroller.scrollLeft = place.sideways[index] ?? 0));
    all("a")[place.focus]?.focus({ preventScroll: true });
    scrollTo(0, place.top);
  }
  remember();
  for (const event of ["click", "submit", "scrollend", "hashchange"]) addEventListener(event, remember);
  addEventListener("click", handOver);
}

/** A link to the list that led to this task, with its page, its order and its filters, or else to its run's tasks. */
export function backLink(runId) {
  if (!list) return el("a", { href: `${address({ run: runId })}#tasks` }, "← All tasks of the run");
  const link = el("a.back", { href: list.href }, "← Back to the list");
  // The history may still hold what no address can, such as open folds and chosen files. It keeps only some 50 entries.
  link.addEventListener("click", (event) => {
    const isInHistory = window.navigation?.entries().some(({ key }) => key === list.key);
    if (!isInHistory || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    navigation.traverseTo(list.key);
  });
  return link;
}
