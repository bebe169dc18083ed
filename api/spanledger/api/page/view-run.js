// One run: its figures, models, tasks, failure reasons and tools.
import { query } from "./address.js";
import { get, path } from "./api.js";
import { findingList } from "./findings.js";
import { costOf, count, duration, money, text, time, tokensOf } from "./format.js";
import { choices, failure, heading, link, section, status, statusName } from "./layout.js";
import { Paging } from "./paging.js";
import { measured, name, number, table, word } from "./table.js";
import { chosenSort, taskSections } from "./task-table.js";
import { toolsSection } from "./tools.js";
import { adviceSection, cacheFigure, figure, figures, priceDate, spendFigures, wasteFigure } from "./totals.js";
import { reasonsSection } from "./view-failures.js";

const STATUSES = ["completed", "failed", "skipped", "cancelled", "interrupted", "open"];

export async function runView(id) {
  const paging = new Paging("page", 10, "tasks");
  const chosen = { sort: chosenSort(), status: query.get("status"), steps: "false" };
  const fetchTasks = (more) => get(path`runs/${id}/usage`, { ...chosen, ...more });
  const [run, tasks, failures] = await Promise.all([
    get(path`runs/${id}/usage/summary`),
    fetchTasks(paging.request),
    get(path`runs/${id}/failures`, { limit: 1 }),
  ]);
  const total = run[`${chosen.status || "task"}_count`];
  const facts = [
    [status(run.outcome), run.outcome !== run.status && ": it ran to its end, but no task succeeded"],
    time(run.started_at),
    run.ended_at && `took ${duration(new Date(run.ended_at) - new Date(run.started_at))}`,
    link({ compare: true, b: id }, "Compare"),
    link({ explore: true, group_by: "agent", where: `run=${id}` }, "Usage by agent"),
    link({ savings: true, run: id }, "Savings"),
  ];
  return [
    heading(run.run_id, { kind: "Run", facts }),
    failure(run.error_message),
    runFigures(run),
    adviceSection(run.advice),
    modelsSection(run.models),
    await taskSections(tasks.items, paging, { total, fetchTasks, controls: statusChoices(run) }),
    reasonsSection(failures),
    toolsSection(run, await get(path`runs/${id}/tools`)),
    run.largest_finding && section("saving", "The largest saving", findingList([run.largest_finding], { where: `run=${id}` })),
    priceDate(run),
  ];
}

const statusesOf = (run) => STATUSES.filter((one) => run[`${one}_count`]);

function runFigures(run) {
  const outcomes = statusesOf(run).map((one) => `${count(run[`${one}_count`])} ${statusName(one)}`);
  return figures(
    spendFigures(run, run.advice, [money(run.avg_cost_per_task_usd), " a task"]),
    figure("Tasks", count(run.task_count), outcomes.join(", ")),
    cacheFigure(run),
    wasteFigure(run),
  );
}

function modelsSection(models) {
  const columns = [
    name("Model", (model) => text(model.model_name)),
    measured("Cost", models, "estimated_cost_usd", costOf),
    number("Calls", (model) => count(model.llm_step_count)),
    number("Input", (model) => tokensOf(model, "total_input_tokens")),
    number("Of it cached", (model) => count(model.cached_input_tokens)),
    number("Output", (model) => tokensOf(model, "total_output_tokens")),
    word("Provider", (model) => text(model.model_provider)),
  ];
  return section("models", "Cost by model", table("Cost by model", columns, models, "No model was called."));
}

function statusChoices(run) {
  const filters = [[null, "all"], ...statusesOf(run).map((one) => [one, statusName(one)])];
  return choices("Show", "status", filters, { sectionId: "tasks", resets: { page: null, incomplete: null } });
}
