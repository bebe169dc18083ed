// A task's messages, and how its context grew.
import { barChart } from "./chart.js";
import { el } from "./dom.js";
import { count, text } from "./format.js";
import { note, section } from "./layout.js";
import { Paging } from "./paging.js";

const ROLES = { system: "System", human: "User", ai: "Model", tool: "Tool" };
const PREVIEW_LENGTH = 400;
const PREVIEW_LINES = 6;
const STORED_RESULT_LENGTH = 2000;

export function contextSection(steps) {
  const bars = steps
    .map((step, index) => ({ step, label: `Step ${index + 1}` }))
    .filter(({ step }) => step.role === "ai")
    .map(({ step, label }) => ({ label, value: step.input_tokens, part: step.cached_input_tokens }));
  if (!bars.length) return null;
  const ends = [bars[0].label, bars.at(-1).label];
  const options = { format: count, ends, caption: "Input tokens of each model step.", partName: "read from the cache" };
  return section("context", "Context growth", barChart(bars, options));
}

export function stepsSection(steps) {
  const paging = new Paging("steps", 200, "steps");
  const item = (step, index) => stepItem(step, paging.offset + index + 1);
  const draw = (shown) => (shown.length ? el("ol.steps", shown.map(item)) : note("No step was recorded."));
  return section("steps", "Steps", paging.show(paging.cut(steps), draw, steps.length));
}

function stepItem(step, position) {
  const content = step.content ?? step.content_preview;
  const requests = (step.tool_calls ?? []).map(toolRequest);
  const head = el(
    "div.step-head",
    el("span.position", count(position)),
    el("strong", ROLES[step.role]),
    el("span.detail", step.model_name ?? step.name),
    step.role === "ai" && stepTokens(step),
  );
  const hasNoText = content == null && !requests.length;
  const mayBeCut = step.content_preview?.length >= STORED_RESULT_LENGTH;
  const body = [hasNoText && note("No text was recorded."), content && folded(content, mayBeCut), requests];
  return el("li", { "data-role": step.role }, head, el("div.step-body", body));
}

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

/** Long text shows its beginning until it is opened. */
function folded(content, mayBeCut = false) {
  const preview = content.slice(0, PREVIEW_LENGTH).split("\n", PREVIEW_LINES).join("\n");
  if (preview === content) return el("pre", content);
  const summary = el("summary", `${mayBeCut ? "The first" : "All"} ${count([...content].length)} characters`);
  return el("div.folded", el("pre.preview", `${preview}…`), el("details", summary, el("pre", content)));
}
