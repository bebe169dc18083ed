// The headline figures of a run, a task or a session, and what they lack.
import { el } from "./dom.js";
import { bounded, costOf, count, counted, money, percent, tokensOf } from "./format.js";
import { section } from "./layout.js";

export const figure = (label, value, ...remark) => el("div", el("dt", label), el("dd", value), el("dd.detail", remark));
export const figures = (...items) => el("dl.figures", items);

export function spendFigures(totals, costRemark = "estimated") {
  const split = [tokensOf(totals, "total_input_tokens"), " in, ", tokensOf(totals, "total_output_tokens"), " out"];
  const failed = totals.failed_llm_step_count > 0 && `${count(totals.failed_llm_step_count)} more failed; `;
  return [
    figure("Cost", costOf(totals), totals.complete ? costRemark : "incomplete: see the gaps"),
    figure("Tokens", tokensOf(totals), split),
    figure("Model calls", count(totals.llm_step_count), failed, counted(totals.tool_call_count, "tool call")),
  ];
}

export function cacheFigure({ cache_hit_pct, cache_savings_usd }) {
  return figure("Cache hit rate", percent(cache_hit_pct), "saving: ", money(cache_savings_usd));
}

export function wasteFigure(totals) {
  const isWhole = totals.complete || totals.failed_count + totals.cancelled_count + totals.open_count === 0;
  const tokens = bounded(count, totals.wasted_tokens, isWhole);
  return figure("Spent on failures", bounded(money, totals.wasted_cost_usd, isWhole), tokens, " tokens");
}

export function adviceSection(advice) {
  if (!advice.length) return null;
  const effects = { gap: "Gap: spend may be missing", caveat: "Caveat: the cost may be off" };
  const items = advice.map(({ kind, name, count: number, message }) => {
    const title = el("strong", `${name.replaceAll("_", " ")}: ${count(number)}`);
    return el(`li.notice.${kind}`, el("div.notice-head", title, el("span.detail", effects[kind])), withCode(message));
  });
  return section("gaps", "Gaps and caveats", el("ul.advice", items));
}

/** Advice quotes commands in backticks, and may end with lines for a price file. */
function withCode(message) {
  const [prose, ...lines] = message.split("\n");
  const parts = prose.split("`").map((part, index) => (index % 2 ? el("code", part) : part));
  return [el("p", parts), lines.length > 0 && el("pre", lines.join("\n"))];
}
