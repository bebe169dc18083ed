import { query } from "./address.js";
import { get, path } from "./api.js";
import { errorOf, reasonsSection } from "./failure-reasons.js";
import { costOf, count, time, tokensOf } from "./format.js";
import { detail, heading, link, runLink, section, status, taskLink } from "./layout.js";
import { Paging } from "./paging.js";
import { name, number, prose, table, word } from "./table.js";

const RUN_COLUMNS = [
  name("Run", (run) => [runLink(run.run_id), detail(run.error_message)]),
  number("Tasks", (run) => count(run.seen_count)),
  number("OK", (run) => count(run.ok_count)),
  number("Failed", (run) => link({ failures: true, run: run.run_id }, count(run.failed_count))),
  word("Status", (run) => status(run.status)),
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
  const runId = query.get("run");
  const report = await get(runId ? path`runs/${runId}/failures` : "failures", paging.request);
  const facts = runId ? [["Of the run ", runLink(runId)], link({ failures: true }, "All runs")] : [];
  const drawTasks = (tasks) => table("Failed tasks", TASK_COLUMNS, tasks);
  return [
    heading("Failures", { facts }),
    reasonsSection(report),
    section("runs", "Latest runs with failures", table("Runs with failures", RUN_COLUMNS, report.runs)),
    section("tasks", "Failed tasks", paging.show(report.tasks, drawTasks, report.task_count)),
  ];
}
