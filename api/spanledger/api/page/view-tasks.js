// The tasks behind a figure of the Explore view, or behind a finding.
import { query } from "./address.js";
import { get } from "./api.js";
import { el } from "./dom.js";
import { counted, time } from "./format.js";
import { heading, link, note, runLink, warning } from "./layout.js";
import { Paging } from "./paging.js";
import { askedQuestion, downloads } from "./question.js";
import { name, word } from "./table.js";
import { chosenSort, taskSections } from "./task-table.js";

const MOST_IN_A_FILE = 500;
const ON_IDLE_TASKS = "Tasks that made no call are listed too, though Explore does not count them.";
const MORE_COLUMNS = [name("Run", (task) => runLink(task.run_id)), word("Started", (task) => time(task.created_at))];

export async function tasksView() {
  const { where, since, until } = askedQuestion();
  const paging = new Paging("page", 50, "tasks");
  const finding = query.get("finding");
  const request = { where, since, until, finding, sort: chosenSort() };
  const fetchTasks = (more) => get("tasks", { ...request, ...more });
  const { items, task_count, hints } = await fetchTasks(paging.request);
  const facts = [
    ...where.map((term) => el("code", term)),
    since && `since ${since}`,
    until && `before ${until}`,
    finding
      ? ["They show a finding of ", link({ savings: true, where, since, until }, "Savings")]
      : link({ explore: true, where, since, until }, "Explore this spend"),
  ];
  const controls = downloads("tasks", { ...request, limit: MOST_IN_A_FILE });
  const cut = task_count > MOST_IN_A_FILE && ` A download holds the first ${MOST_IN_A_FILE}.`;
  return [
    heading(counted(task_count, "task"), { facts }),
    hints.map(warning),
    await taskSections(items, paging, { total: task_count, fetchTasks, controls, moreColumns: MORE_COLUMNS }),
    note("Each row has the whole task's totals, even if only some of its calls match. ", !finding && ON_IDLE_TASKS, cut),
  ];
}
