// The headline figures of a run, a task or a session, and what they lack.
import { el } from "./dom.js";
import { bounded, count, counted, missingInWords, money, percent, tokensOf } from "./format.js";
import { note, section, withCode } from "./layout.js";

const EFFECTS = { gap: "Gap: spend may be missing", caveat: "Caveat: the cost may be off" };

export const figure = (label, value, ...remark) => el("div", el("dt", label), el("dd", value), el("dd.detail", remark));
export const figures = (...items) => el("dl.figures", items);

export function spendFigures(totals, advice, costRemark = "estimated") {
  const split = [tokensOf(totals, "total_input_tokens"), " in, ", tokensOf(totals, "total_output_tokens"), " out"];
  const failed = totals.failed_llm_step_count > 0 && `${count(totals.failed_llm_step_count)} more failed${whyFailed(totals)}; `;
  const { estimated_cost_usd: usd, missing_cost_usd: missing, complete } = totals;
  const lack = advice.some((one) => one.kind === "gap" && !one.in_progress) ? "incomplete: see the gaps" : "so far";
  return [
    figure("Cost", bounded(money, usd, complete), complete ? costRemark : (missingInWords(usd, missing) ?? lack)),
    figure("Tokens", tokensOf(totals), split),
    figure("Model calls", count(totals.llm_step_count), failed, counted(totals.tool_call_count, "tool call")),
  ];
}

function whyFailed({ failed_calls: [commonest] = [] }) {
  return commonest?.reason ? ` (${count(commonest.count)} with ${commonest.reason})` : "";
}

export function cacheFigure({ cache_hit_pct, cache_savings_usd }) {
  return figure("Cache hit rate", percent(cache_hit_pct), "saving: ", money(cache_savings_usd));
}

export function wasteFigure(totals) {
  const { wasted_cost_usd, wasted_tokens, wasted_gaps: gaps } = totals;
  const waste = { wasted_tokens, gaps, complete: !Object.values(gaps).some(Boolean) };
  const [cost, tokens] = [bounded(money, wasted_cost_usd, waste.complete), tokensOf(waste, "wasted_tokens")];
  const missing = missingInWords(wasted_cost_usd, totals.wasted_missing_cost_usd);
  return figure("Spent on failures", cost, missing && `${missing}; `, tokens, " tokens; includes cancelled work");
}

export const priceDate = ({ prices_as_of }) => prices_as_of && note(`List prices are as of ${prices_as_of}.`);

export function adviceSection(advice) {
  const lasting = advice.filter((one) => !one.in_progress);
  return [
    progressNotice(advice),
    lasting.length > 0 && section("gaps", "Gaps and caveats", adviceList(lasting)),
  ];
}

/** Spans are sent as they end, so those that unfinished work still lacks are no cause for alarm. */
function progressNotice(advice) {
  const waiting = advice.filter((one) => one.in_progress);
  if (!waiting.length) return null;
  const reasons = waiting.filter((one) => one.name !== "calls_without_parent");
  return el("div.notice.progress", el("strong", "In progress"), reasons.map((one) => withCode(one.message)));
}

export const adviceList = (advice) => el("ul.advice", advice.map(adviceItem));

function adviceItem({ kind, name, count: number, message }) {
  const title = el("strong", `${name.replaceAll("_", " ")}: ${count(number)}`);
  return el(`li.notice.${kind}`, el("div.notice-head", title, el("span.detail", EFFECTS[kind])), withCode(message));
}
