// Shows the view that the address names. Links are ordinary links, so history and bookmarks need no code.
import { query } from "./address.js";
import { fill } from "./dom.js";
import { heading, problem } from "./layout.js";
import { compareView } from "./view-compare.js";
import { failuresView } from "./view-failures.js";
import { runView } from "./view-run.js";
import { runsView } from "./view-runs.js";
import { sessionView } from "./view-session.js";
import { sessionsView } from "./view-sessions.js";
import { taskView } from "./view-task.js";
import { usageView } from "./view-usage.js";

// The first match wins: `run` is also a filter of the views above it.
const VIEWS = [
  { key: "failures", view: failuresView, tab: "?failures" },
  { key: "usage", view: usageView, tab: "?usage" },
  { key: "compare", view: compareView, tab: "?compare" },
  { key: "sessions", view: sessionsView, tab: "?sessions" },
  { key: "session", view: sessionView, tab: "?sessions", needsId: true },
  { key: "task", view: taskView, tab: "./", needsId: true },
  { key: "run", view: runView, tab: "./", needsId: true },
];

const isNamed = ({ key, needsId }) => (needsId ? query.get(key) : query.has(key));
const { key, view, tab } = VIEWS.find(isNamed) ?? { view: runsView, tab: "./" };
const main = document.querySelector("main");

document.querySelector(`nav a[href="${tab}"]`).setAttribute("aria-current", "true");
try {
  fill(main, await view(query.get(key)));
} catch (error) {
  fill(main, heading(error.status === 404 ? "Not found" : "This view could not be shown"), problem(error));
}
document.title = `${main.querySelector("h1").textContent} · spanledger`;
main.removeAttribute("aria-busy");

// The browser looked for the fragment before the view existed.
const target = document.getElementById(location.hash.slice(1));
target?.scrollIntoView();
target?.focus();
