// The tasks behind a figure of the Explore view, or behind a finding.
import { query } from "./address.js";
import { get } from "./api.js";
import { el } from "./dom.js";
import { costOf, count, counted, time, tokensOf } from "./format.js";
import { heading, link, note, runLink, warning } from "./layout.js";
import { Paging } from "./paging.js";
import { periodInWords, withFixedPeriod } from "./period.js";
import { askedQuestion, downloads, exploreAddress, hasTools } from "./question.js";
import { name, number, word } from "./table.js";
import { chosenSort, taskSections } from "./task-table.js";
import { figure, figures } from "./totals.js";

const ON_PARTS = "Each row has only the task's calls that match the filters and the period, and so does a download.";
const WHOLE_COST = number("Whole task", (task) => costOf(task.whole));
const MORE_COLUMNS = [name("Run", (task) => runLink(task.run_id)), word("Started", (task) => time(task.created_at))];

export async function tasksView() {
  const { where, since, until } = await withFixedPeriod(askedQuestion());
  const paging = new Paging("page", 50, "tasks");
  const finding = query.get("finding");
  const request = { where, since, until, finding, sort: chosenSort(), matching: "true" };
  const fetchTasks = (more) => get("tasks", { ...request, ...more });
  const { items, task_count, total, hints } = await fetchTasks(paging.request);
  const facts = [
    ...where.map((term) => el("code", term)),
    periodInWords({ since, until }),
    finding
      ? ["They show a finding of ", link({ savings: true, where, since, until }, "Savings")]
      : el("a", { href: exploreAddress({ where, since, until }) }, "Explore this spend"),
  ];
  const hasParts = items.some((task) => task.estimated_cost_usd !== task.whole.estimated_cost_usd);
  const columns = { hasTools: hasTools(where), moreColumns: hasParts ? [WHOLE_COST, ...MORE_COLUMNS] : MORE_COLUMNS };
  return [
    heading(counted(task_count, "task"), { facts }),
    hints.map(warning),
    total && task_count > 0 && totalFigures(total),
    await taskSections(items, paging, { total: task_count, fetchTasks, controls: downloads("tasks", request), ...columns }),
    note(ON_PARTS),
  ];
}

function totalFigures(total) {
  return figures(
    figure("Cost", costOf(total), "of the calls that match"),
    figure("Tokens", tokensOf(total)),
    figure("Model calls", count(total.llm_step_count)),
  );
}
