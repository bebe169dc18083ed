// Tables of calls and of sub-agents, for a task and for a session.
import { el } from "./dom.js";
import { costInBrief, count, duration, latency, money, notApplicable, text } from "./format.js";
import { detail, foldedError, section, status } from "./layout.js";
import { name, number, table, word } from "./table.js";

const FLAG_LABELS = {
  calls_without_usage: "no usage reported",
  unpriced_calls: "no known price",
  cut_off_calls: "may have been billed",
  calls_without_parent: "its parent span is missing",
  calls_without_cache_detail: "no cache detail",
  calls_priced_by_name: "priced by name alone",
};

const isModel = (call) => call.type === "model";
// A tool has no tokens or price, which is neither 0 nor unknown.
const ofModel = (cell) => (call) => (isModel(call) ? cell(call) : notApplicable());
// A request that the provider refused has no tokens or price either.
const isUnbilled = (call) => call.status !== "answered" && call.missing_cost_usd === 0;
const hasNo = (call, field) => call[field] == null || (call.status === "failed" && call[field] === 0);
const billed = (format, field) =>
  ofModel((call) => (hasNo(call, field) && isUnbilled(call) ? notApplicable() : format(call[field], call)));

/** A figure that only an answer has. `call` may be left out if it was answered. */
export const ofAnswer = (format, value, call) => (value == null && call && isUnbilled(call) ? notApplicable() : format(value));

export const outcome = (call) => [status(call.status), foldedError(call.error_type, call.error_message)];

function called(call, isInProgress) {
  const lacks = call.lacks.filter((lack) => !(isInProgress && lack === "calls_without_parent"));
  return [
    text(isModel(call) ? call.model_name : call.tool_name),
    call.status !== "answered" && [" ", status(call.status)],
    call.event_name && detail(`event: ${call.event_name}`),
    call.used_fallback && call.call_kind !== "argument_fallback" && detail("used the fallback"),
    foldedError(call.error_type, call.error_message),
    lacks.map((lack) => el("div.detail.lack", FLAG_LABELS[lack] ?? lack.replaceAll("_", " "))),
  ];
}

/** `isInProgress` tells whether a call's task is open. Such a call's parent is yet to be sent, and is not missing. */
export const callColumns = (isInProgress) => [
  name("Model or tool", (call) => called(call, isInProgress(call))),
  word("Agent", (call) => call.agent),
  word("Kind", (call) => el("code", call.call_kind)),
  number("Input", billed(count, "input_tokens")),
  number("Output", billed(count, "output_tokens")),
  number("Cost", billed((usd, call) => costInBrief(usd, call.missing_cost_usd, true), "estimated_cost_usd")),
  number("First item", ofModel((call) => ofAnswer(duration, call.ttft_ms, call))),
  number("Duration", (call) => latency(isModel(call) ? call.elapsed_ms : call.tool_latency_ms, call.inferred)),
];

/** The column that says where a call's figures came from. */
export const SOURCES_COLUMN = name("Spans and rates", ({ spans, price }) =>
  el(
    "details",
    el("summary", spans.length === 1 ? "1 span" : `${spans.length} spans merged`),
    spans.map((span) => detail(el("code", span.span_id), " ", span.scope)),
    price && rates(price),
  ),
);

function rates(price) {
  const tier = price.above_input_tokens && `above ${count(price.above_input_tokens)} input tokens`;
  const rate = ([key, usd]) =>
    key === "requests_kcount"
      ? detail(`$${usd} per thousand requests`)
      : detail(`${key.replace(/_mtok$/, "").replaceAll("_", " ")}: $${usd} per million`);
  const discount = price.discount_pct && `${price.discount_pct}% off the list`;
  const basis = [price.provider, price.model, price.service_tier, tier, discount].filter(Boolean).join(", ");
  return el("div.rates", detail(`From ${price.source}: ${basis}`), Object.entries(price.rates).map(rate));
}

const SUBAGENT_COLUMNS = [
  name("Sub-agent", (one) => [text(one.name), !one.calls_seen && el("div.detail.lack", "calls not seen: in no total")]),
  word("Model", (one) => text(one.model)),
  number("Tokens", (one) => count(one.total_tokens)),
  number("Cost", (one) => money(one.estimated_cost_usd)),
  number("Tool calls", (one) => count(one.tool_use_count)),
  number("Duration", (one) => duration(one.duration_ms)),
  word("Tool status", (one) => text(one.tool_status)),
  word("Agent status", (one) => text(one.agent_status)),
];

export function subagentsSection(subagents, firstColumns = []) {
  const columns = [...firstColumns, ...SUBAGENT_COLUMNS];
  return subagents.length > 0 && section("subagents", "Sub-agents", table("Sub-agents", columns, subagents));
}
