// Shows the view that the address names. Links are ordinary links, so history and bookmarks work.
import { query } from "./address.js";
import { ApiError } from "./api.js";
import { fill } from "./dom.js";
import { heading, note, problem, warning } from "./layout.js";
import { keepPlace } from "./place.js";
import { VIEW_CHOICES } from "./question.js";
import { budgetsView } from "./view-budgets.js";
import { compareView } from "./view-compare.js";
import { exploreView } from "./view-explore.js";
import { failuresView } from "./view-failures.js";
import { reconcileView } from "./view-reconcile.js";
import { runView } from "./view-run.js";
import { runsView } from "./view-runs.js";
import { savingsView } from "./view-savings.js";
import { sessionView } from "./view-session.js";
import { sessionsView } from "./view-sessions.js";
import { taskView } from "./view-task.js";
import { tasksView } from "./view-tasks.js";

const PATIENCE_MS = 5000;

// The first view whose `key` is in the address wins, and the last has none. `run` is also a parameter of others.
const VIEWS = [
  { key: "failures", view: failuresView, tab: "?failures", parameters: "run reason page" },
  { key: "explore", view: exploreView, tab: "?explore", parameters: `where since until page ${VIEW_CHOICES.join(" ")}` },
  { key: "tasks", view: tasksView, tab: "?explore", parameters: `where since until finding sort page incomplete ${VIEW_CHOICES.join(" ")}` },
  { key: "savings", view: savingsView, tab: "?savings", parameters: "run where since until as_model as_tier" },
  { key: "budgets", view: budgetsView, tab: "?budgets", parameters: "where page" },
  { key: "compare", view: compareView, tab: "?compare", parameters: "a b kind top" },
  { key: "reconcile", view: reconcileView, tab: "?reconcile", parameters: "project workspace key where since until tolerance" },
  { key: "sessions", view: sessionsView, tab: "?sessions", parameters: "page" },
  { key: "session", view: sessionView, tab: "?sessions", parameters: "sort rounds turns calls", needsId: true },
  { key: "task", view: taskView, tab: "./", parameters: "steps calls", needsId: true },
  { key: "run", view: runView, tab: "./", parameters: "sort status page incomplete", needsId: true },
  { view: runsView, tab: "./", parameters: "search kind status page" },
];

const isNamed = ({ key, needsId }) => !key || (needsId ? query.get(key) : query.has(key));
const { key, view, tab, parameters } = VIEWS.find(isNamed);
const main = document.querySelector("main");

/** Draws the view, and points out what it does not know in the address: a misspelt filter would give a plausible wrong answer. */
async function checkedView() {
  const isKnown = (name) => name === key || parameters.split(" ").includes(name) || name.startsWith("_");
  const unknown = [...new Set(query.keys())].filter((name) => !isKnown(name));
  // A name without a value asks for a view, and no other view may stand in for it.
  const missing = unknown.find((name) => !query.get(name) && !VIEWS.some((one) => one.key === name));
  if (missing) throw new ApiError(`There is no view \`${missing}\`. Choose one above: Explore answers questions about spend.`, 404);
  const [title, ...content] = await view(query.get(key));
  return [title, unknown.map((name) => warning(`This view has no parameter \`${name}\`, so it was ignored.`)), content];
}

document.querySelector(`nav a[href="${tab}"]`)?.setAttribute("aria-current", "true");
const watchdog = setTimeout(() => fill(main, note("The server has not answered yet. Still waiting…")), PATIENCE_MS);
try {
  fill(main, await checkedView());
} catch (error) {
  fill(main, heading(error.status === 404 ? "Not found" : "This view could not be shown"), problem(error));
}
clearTimeout(watchdog);
document.title = `${main.querySelector("h1").textContent} · spanledger`;
keepPlace();
main.removeAttribute("aria-busy");

// Going back can bring the page out of the browser's memory, with its figures, after the reader has signed out.
addEventListener("pageshow", ({ persisted }) => persisted && !document.querySelector(".sign-out").hidden && location.reload());
