// Tasks, largest first: those of a run, or those behind a figure.
import { query } from "./address.js";
import { el } from "./dom.js";
import { costOf, count, duration, tokensOf } from "./format.js";
import { choices, note, section, status, taskLink } from "./layout.js";
import { Paging } from "./paging.js";
import { measured, name, number, table, word } from "./table.js";

const SORTS = [
  [null, "cost"],
  ["total_tokens", "tokens"],
  ["duration_ms", "duration"],
];
const BY_COST = "estimated_cost_usd";
const TITLES = { [BY_COST]: "Most expensive tasks", total_tokens: "Tasks with most tokens", duration_ms: "Slowest tasks" };

export const chosenSort = () => query.get("sort") || BY_COST;

/**
 * The server sorts by what is known of a cost, which puts a task without a price beside the free ones. So tasks whose
 * cost is incomplete come first here, and get a list of their own if there are several pages.
 */
export async function taskSections(fetched, paging, { total, fetchTasks, controls, ...columns }) {
  const [isByCost, hasAll] = [chosenSort() === BY_COST, paging.hasAll(fetched)];
  const tasks = isByCost && hasAll ? fetched.toSorted((a, b) => a.complete - b.complete) : fetched;
  const draw = (shown) => taskTable(shown, columns);
  const sorts = choices("Sort by", "sort", SORTS, { sectionId: "tasks", resets: { page: null } });
  return [
    isByCost && !hasAll && (await incompleteSection(fetchTasks, draw)),
    section("tasks", TITLES[chosenSort()], el("div.controls", sorts, controls), paging.show(tasks, draw, total)),
  ];
}

function taskTable(tasks, { hasTools = true, moreColumns = [] }) {
  const columns = [
    name("Task", taskLink),
    measured("Cost", tasks, "estimated_cost_usd", costOf),
    number("Tokens", tokensOf),
    number("Model calls", (task) => count(task.llm_step_count)),
    hasTools && number("Tool calls", (task) => count(task.tool_call_count)),
    number("Duration", (task) => duration(task.duration_ms)),
    word("Status", (task) => status(task.status)),
  ];
  return table("Tasks", [...columns.filter(Boolean), ...moreColumns], tasks);
}

async function incompleteSection(fetchTasks, draw) {
  const paging = new Paging("incomplete", 5, "incomplete");
  const { items, task_count } = await fetchTasks({ complete: "false", sort: "total_tokens", ...paging.request });
  if (!items.length) return null;
  return section(
    "incomplete",
    "Tasks whose cost is incomplete",
    paging.show(items, draw, task_count),
    note("Those with most tokens come first. They may have cost more than the ones below."),
  );
}
