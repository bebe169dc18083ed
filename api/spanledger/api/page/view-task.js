// One task: its figures, how its context grew, its messages, its tools and its calls.
import { get, path } from "./api.js";
import { callColumns, SOURCES_COLUMN, subagentsSection } from "./calls.js";
import { el } from "./dom.js";
import { count, duration, time } from "./format.js";
import { failure, heading, note, runLink, section, sessionLink, status, subjectOf } from "./layout.js";
import { Paging } from "./paging.js";
import { backLink } from "./place.js";
import { stepSections } from "./steps.js";
import { table } from "./table.js";
import { toolsSection } from "./tools.js";
import { adviceSection, figure, figures, priceDate, spendFigures } from "./totals.js";

export async function taskView(id) {
  const task = await get(path`tasks/${id}`);
  const facts = [
    backLink(task.run_id),
    status(task.status),
    time(task.created_at),
    ["Run ", runLink(task.run_id)],
    task.session_id && ["Session ", sessionLink(task.session_id)],
    traceLink(task),
    ...Object.entries(task.tags).map(([tag, value]) => el("code", `${tag}=${value}`)),
  ];
  return [
    heading(subjectOf(task), { kind: "Task", facts }),
    failure([task.diagnostic_code, task.error_type, task.error_message].filter(Boolean).join(": ")),
    task.skip_reason && note(`Skipped: ${task.skip_reason}`),
    figures(
      spendFigures(task, task.advice),
      figure("Cached input", count(task.cached_input_tokens), "tokens"),
      figure("Duration", duration(task.duration_ms)),
    ),
    adviceSection(task.advice),
    stepSections(task),
    task.tools.length > 0 && toolsSection(task, { items: task.tools, method: task.tool_cost_method }),
    subagentsSection(task.subagents),
    callsSection(task),
    priceDate(task),
  ];
}

function traceLink({ trace_id, trace_url }) {
  if (/^https?:\/\//i.test(trace_url)) return el("a", { href: trace_url, rel: "noreferrer" }, "Open the trace");
  return el("span", { title: "Start the server with --trace-viewer to get a link" }, "Trace ", el("code", trace_id));
}

function callsSection({ calls, status: taskStatus }) {
  const paging = new Paging("calls", 200, "calls");
  const draw = (shown) => table("Calls", [...callColumns(() => taskStatus === "open"), SOURCES_COLUMN], shown);
  return section("calls", "Calls", paging.show(paging.cut(calls), draw, calls.length));
}
