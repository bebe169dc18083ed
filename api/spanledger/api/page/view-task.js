// One task: its figures, how its context grew, its messages, its tools and its calls.
import { get, path } from "./api.js";
import { callColumns, SOURCES_COLUMN, subagentsSection } from "./calls.js";
import { barChart } from "./chart.js";
import { el } from "./dom.js";
import { count, counted, duration, text, time, unknown } from "./format.js";
import { failure, folded, heading, note, runLink, section, sessionLink, status, subjectOf, withCode } from "./layout.js";
import { Paging } from "./paging.js";
import { backLink } from "./place.js";
import { table } from "./table.js";
import { toolsSection } from "./tools.js";
import { adviceSection, figure, figures, priceDate, spendFigures } from "./totals.js";

const ROLES = { system: "System", human: "User", ai: "Model", tool: "Tool" };

export async function taskView(id) {
  const task = await get(path`tasks/${id}`);
  const facts = [
    backLink(),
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
    contextSection(task.steps),
    stepsSection(task),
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

const stepPaging = () => new Paging("steps", 200, "steps");

function contextSection(steps) {
  const paging = stepPaging();
  const bar = (step, index) => ({
    label: `Step ${index + 1}`,
    value: step.input_tokens,
    part: step.cached_input_tokens,
    href: paging.addressOf(index, `step-${index + 1}`),
  });
  const bars = steps.flatMap((step, index) => (step.role === "ai" ? [bar(step, index)] : []));
  if (!bars.length) return null;
  const chart = barChart(bars, {
    format: count,
    unit: "Input tokens",
    ends: [bars[0].label, bars.at(-1).label],
    caption: "One bar for each model step. A bar opens its step.",
    partName: "read from the cache",
  });
  return section("context", "Context growth", chart);
}

/** `step_chars` has the whole length of each step's text, by its index. `hints` say why there is no text. */
function stepsSection({ steps, step_chars, step_findings, hints }) {
  const paging = stepPaging();
  const item = (step, index) => stepItem(step, paging.offset + index + 1, step_chars[step.step_index], step_findings[step.step_index]);
  const draw = (shown) => (shown.length ? el("ol.steps", shown.map(item)) : note("No step was recorded."));
  const why = hints.map((hint) => el("div.notice", withCode(hint)));
  return section("steps", "Steps", why, paging.show(paging.cut(steps), draw, steps.length));
}

function stepItem(step, position, length, findings = []) {
  const content = step.content ?? step.content_preview;
  const requests = (step.tool_calls ?? []).map(toolRequest);
  const head = el(
    "div.step-head",
    el("span.position", count(position)),
    el("strong", ROLES[step.role]),
    el("span.detail", step.model_name ?? step.name),
    step.role === "ai" && stepTokens(step),
    step.role === "tool" && el("span.step-tokens", textSize(length)),
  );
  const hasNoText = content == null && !requests.length;
  const isCut = step.role === "tool" && content != null && (length ?? Infinity) > [...content].length;
  const missing = length && step.role !== "tool" ? [textSize(length), ", not shown."] : "No text.";
  const body = [findings.map(stepFinding), hasNoText && note(missing), content && folded(content, { isCut }), requests];
  return el("li", { id: `step-${position}`, "data-role": step.role }, head, el("div.step-body", body));
}

function stepFinding({ description, missed_tokens }) {
  return el("p.step-finding", description, missed_tokens && ` It could have read ${counted(missed_tokens, "more token")} from the cache.`);
}

const textSize = (length) => (length == null ? ["size ", unknown()] : counted(length, "character"));

function stepTokens(step) {
  const portion = (tokens, kind) => (tokens ? ` (${count(tokens)} ${kind})` : null);
  return el(
    "span.step-tokens",
    [count(step.input_tokens), " in", portion(step.cached_input_tokens, "cached"), ", "],
    [count(step.output_tokens), " out", portion(step.reasoning_tokens, "reasoning")],
  );
}

function toolRequest({ name, arguments: values }) {
  const written = typeof values === "string" || values == null ? values : JSON.stringify(values);
  return el("div.request", el("span.detail", "Calls ", el("code", text(name))), written && folded(written));
}
