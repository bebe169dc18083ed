// The stored budgets, and where each balance stands.
import { query } from "./address.js";
import { get } from "./api.js";
import { el, sized } from "./dom.js";
import { count, money, notApplicable, percent, time } from "./format.js";
import { form, heading, input, link, note, problem, section, warning } from "./layout.js";
import { Paging } from "./paging.js";
import { command } from "./shell.js";
import { name, number, table, word } from "./table.js";

const NEARLY_SPENT_PCT = 80;
const SET_ONE = "budgets set --each tag:customer --max-cost 50 --per month";

const BALANCE_COLUMNS = [
  name("For", (one) => link(spendOf(one), one.name)),
  word("Per", (one) => one.per),
  number("Limit", (one) => money(one.max_cost_usd)),
  number("Spent", (one) => money(one.spent_usd)),
  number("Remaining", (one) => money(one.remaining_usd)),
  { title: "Used", cell: used, kind: "number.measured" },
  number("Stopped", (one) => count(one.stopped_requests)),
  word("Resets", (one) => time(one.resets_at)),
];

export async function budgetsView() {
  const search = form("budgets", "Show", input("Only for", "where", { placeholder: "tag:customer=acme" }));
  return [heading("Budgets", { facts: ["The fullest first."] }), search, await answer().catch(problem)];
}

async function answer() {
  const paging = new Paging("page", 50);
  const { budgets, items, total, hints } = await get("budgets", { where: query.getAll("where").filter(Boolean), ...paging.request });
  if (!budgets.length) {
    return note("No budget applies. To cap each customer, run ", el("code", command(SET_ONE, await get("_page/setup"))), ".");
  }
  const rules = budgets.filter((one) => one.dimension && one.value == null);
  const draw = (rows) => table("Balances", BALANCE_COLUMNS, rows, "Nothing has been spent under it in the current period.");
  return [
    hints.map(warning),
    rules.map((one) => note(`The budget for ${one.name} is `, money(one.max_cost_usd), ` a ${one.per}.`)),
    section("balances", "Balances", paging.show(items, draw, total)),
    note("What is spent includes open tasks, estimates of missing cost, and stand-in rates for models without a price."),
  ];
}

function used({ used_pct, remaining_usd }) {
  if (used_pct == null) return notApplicable();
  const state = remaining_usd === 0 ? "spent" : used_pct >= NEARLY_SPENT_PCT ? "nearly-spent" : null;
  const bar = el("span.meter.of-whole", { "aria-hidden": "true", "data-state": state }, sized(el("span"), Math.min(used_pct / 100, 1)));
  return [percent(used_pct), bar];
}

/** The question whose answer is this balance's spend. A budget knows a model under all its spellings, and a filter does not. */
function spendOf({ dimension, value, per, resets_at }) {
  const lastDay = new Date(Date.parse(resets_at) - 1).toISOString().slice(0, 10);
  const where = dimension && dimension !== "model" ? [`${dimension}=${value}`] : [];
  return { explore: true, group_by: "model", where, since: per === "day" ? lastDay : `${lastDay.slice(0, 8)}01` };
}
