// Why tasks failed. A run's view shows the table of reasons too.
import { address, query } from "./address.js";
import { get, path } from "./api.js";
import { el } from "./dom.js";
import { bounded, costInBrief, costOf, count, counted, incompleteInWords, missingInWords, money, time, tokensOf } from "./format.js";
import { foldedError, heading, link, note, runLink, section, status, taskLink } from "./layout.js";
import { Paging } from "./paging.js";
import { name, number, prose, table, word } from "./table.js";
import { figure, figures } from "./totals.js";

const ON_CANCELLED = "Cancelled tasks are not listed or counted here. A run's “Spent on failures” includes them.";
const RUN_COLUMNS = [
  name("Run", (run) => [runLink(run.run_id), foldedError(run.error_message)]),
  number("Tasks", (run) => count(run.seen_count)),
  number("OK", (run) => count(run.ok_count)),
  number("Failed", (run) => link({ failures: true, run: run.run_id }, count(run.failed_count))),
  number("Cancelled", (run) => count(run.cancelled_count)),
  word("Status", (run) => status(run.outcome)),
  word("Started", (run) => time(run.started_at)),
];
const TASK_COLUMNS = [
  name("Task", taskLink),
  prose("Error", errorOf),
  name("Run", (task) => runLink(task.run_id)),
  number("Tokens", tokensOf),
  number("Cost", costOf),
];

export async function failuresView() {
  const paging = new Paging("page", 50, "tasks");
  const [runId, reason] = [query.get("run"), query.get("reason")];
  const report = await get(runId ? path`runs/${runId}/failures` : "failures", { reason, ...paging.request });
  const facts = [
    runId && ["Of the run ", runLink(runId)],
    runId && link({ failures: true, reason }, "All runs"),
    reason && link({ failures: true, run: runId }, "All reasons"),
  ];
  const cancelled = report.runs.some((run) => run.cancelled_count) && note(ON_CANCELLED);
  const drawTasks = (tasks) => table("Failed tasks", TASK_COLUMNS, tasks);
  return [
    heading(reason ? "Failures for one reason" : "Failures", { facts }),
    totalFigures(report),
    reasonsSection(report),
    section("runs", "Latest runs with failures", table("Runs with failures", RUN_COLUMNS, report.runs), cancelled),
    section("tasks", "Failed tasks", paging.show(report.tasks, drawTasks, report.task_count)),
  ];
}

function totalFigures(report) {
  const { wasted_cost_usd: usd, missing_cost_usd: missing, complete, gaps } = report;
  const lack = missingInWords(usd, missing) ?? incompleteInWords(Object.entries(gaps).filter(([, times]) => times));
  return figures(
    figure("Cost", bounded(money, usd, complete), complete ? "estimated, of all these tasks" : lack),
    figure("Tokens", tokensOf(report, "wasted_tokens")),
    figure("Failed tasks", count(report.task_count), counted(report.reason_count, "reason")),
  );
}

/** The code and the error of a failed task, or of a reason. */
function errorOf({ diagnostic_code, error_type, error_message, message = error_message }) {
  return [diagnostic_code && el("code", diagnostic_code), foldedError(error_type, message)];
}

/** Links to all of a reason's tasks, within the run that the view shows, if it shows one. */
function allTasksLink({ reason_id, count: tasks }) {
  const href = `${address({ failures: true, run: query.get("run"), reason: reason_id })}#tasks`;
  return el("a", { href, title: "All tasks that failed for this reason" }, count(tasks));
}

const REASON_COLUMNS = [
  prose("Reason", errorOf),
  name("Examples", (reason) => reason.examples.map((task) => el("div", taskLink(task)))),
  number("Tasks", allTasksLink),
  number("Tokens", (reason) => tokensOf(reason, "wasted_tokens")),
  number("Cost", (one) => costInBrief(one.wasted_cost_usd, one.missing_cost_usd, one.complete)),
];

export function reasonsSection({ reasons, reason_count }) {
  return section(
    "reasons",
    "Failure reasons",
    table("Failure reasons", REASON_COLUMNS, reasons, "No task failed."),
    reason_count > reasons.length && note(`The first ${count(reasons.length)} of ${count(reason_count)} reasons.`),
  );
}
