// A task's messages, and the chart of how its context grew.
import { outcome } from "./calls.js";
import { barChart, COLOURS } from "./chart.js";
import { el } from "./dom.js";
import { count, counted, signed, text, unknown } from "./format.js";
import { detail, folded, note, section, statusName, withCode } from "./layout.js";
import { Paging } from "./paging.js";

const ROLES = { system: "System", human: "User", ai: "Model", tool: "Tool" };
const paging = new Paging("steps", 200, "steps");

export function stepSections(task) {
  const steps = describedSteps(task);
  const draw = (shown) => (shown.length ? el("ol.steps", shown.map(stepItem)) : note("No step was recorded."));
  const whyNoText = task.hints.map((hint) => el("div.notice", withCode(hint)));
  return [contextSection(steps), section("steps", "Steps", whyNoText, paging.show(paging.cut(steps), draw, steps.length))];
}

/** Each step with what the task's other fields say of it. `swelled` is the model step whose growth it likeliest caused. */
function describedSteps({ steps, calls, step_chars, step_findings, step_owners, step_growth }) {
  const callAt = new Map(calls.map((call) => [call.call_index, call]));
  const agentOf = agentSeries(Object.values(step_owners));
  const described = steps.map((step, index) => ({
    ...step,
    position: index + 1,
    href: paging.addressOf(index, `step-${index + 1}`),
    length: step_chars[step.step_index],
    findings: step_findings[step.step_index] ?? [],
    call: callAt.get(step_owners[step.step_index].call_index),
    agent: agentOf(step_owners[step.step_index]),
  }));
  const stepAt = new Map(described.map((step) => [step.step_index, step]));
  for (const [index, { since_step, added_tokens, source_step }] of Object.entries(step_growth)) {
    const [step, cause] = [stepAt.get(Number(index)), stepAt.get(source_step)];
    Object.assign(step, { since: stepAt.get(since_step), added: added_tokens, cause });
    if (cause) cause.swelled = step;
  }
  return described;
}

/** Gives an owner's `{ name, colour }`, or nothing if the task has only one agent. */
function agentSeries(owners) {
  const nameOf = ({ agent, inside_tool }) => (inside_tool ? `${agent} (in ${inside_tool})` : agent);
  const names = [...new Set(owners.map(nameOf))];
  const series = new Map(names.map((name, index) => [name, { name, colour: index < COLOURS ? index : "other" }]));
  return (owner) => (names.length > 1 ? series.get(nameOf(owner)) : null);
}

function contextSection(steps) {
  const bars = steps.filter((step) => step.role === "ai").map(barOf);
  if (!bars.length) return null;
  const chart = barChart(bars, {
    format: count,
    unit: "Input tokens",
    ends: [bars[0].label, bars.at(-1).label],
    caption: "One bar for each model step. A bar opens the likeliest source of its growth.",
    partName: "read from the cache",
    markName: "failed or cut off",
  });
  return section("context", "Context growth", chart);
}

function barOf(step) {
  const { position, input_tokens, cached_input_tokens, agent, call, since, added, cause } = step;
  const remarks = [
    agent?.name,
    call && call.status !== "answered" && statusName(call.status),
    since && `${signed(count, added)} since step ${since.position}`,
  ];
  return {
    label: `Step ${position}`,
    value: input_tokens,
    part: cached_input_tokens,
    series: agent?.colour === "other" ? { ...agent, name: "other agents" } : agent,
    isMarked: call?.status === "failed" || call?.status === "cut_off",
    remark: remarks.filter(Boolean).join(", "),
    href: (cause ?? step).href,
  };
}

function stepItem(step) {
  const { position, role, length, agent, call } = step;
  const content = step.content ?? step.content_preview;
  const requests = (step.tool_calls ?? []).map(toolRequest);
  const head = el(
    "div.step-head",
    el("span.position", count(position)),
    el("strong", ROLES[role]),
    el("span.detail", step.model_name ?? step.name),
    agent && el("span.key.detail", { "data-colour": agent.colour, title: agent.name }, agent.name),
    role === "ai" && stepTokens(step),
    role === "tool" && el("span.step-tokens", textSize(length)),
  );
  const hasNoText = content == null && !requests.length;
  const isCut = role === "tool" && content != null && (length ?? Infinity) > [...content].length;
  const missing = length && role !== "tool" ? [textSize(length), ", not shown."] : "No text.";
  const body = [
    step.swelled && effectNote(step.swelled),
    call && call.status !== "answered" && el("div.step-outcome", outcome(call)),
    step.since && growthNote(step),
    step.findings.map(stepFinding),
    hasNoText && note(missing),
    content && folded(content, { isCut }),
    requests,
  ];
  return el("li", { id: `step-${position}`, "data-role": role }, head, el("div.step-body", body));
}

const stepLink = ({ href, position }) => el("a", { href }, `step ${position}`);

function growthNote({ since, added, cause }) {
  return detail(signed(count, added), " input tokens since ", stepLink(since), cause && [". Likeliest source: ", stepLink(cause)], ".");
}

/** Shown only on the step that a bar has opened, to tie it to that bar. */
function effectNote(step) {
  const change = step.since && `, which grew by ${counted(step.added, "token")} to ${count(step.input_tokens)}`;
  return el("p.step-effect", "This went into the input of ", stepLink(step), change, ".");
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
