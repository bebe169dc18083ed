import { query } from "./address.js";
import { get } from "./api.js";
import { el } from "./dom.js";
import { form, input, select } from "./form.js";
import { bounded, count, duration, hasAllTokens, money, percent, signed } from "./format.js";
import { heading, note, problem, runLink, section, sessionLink } from "./layout.js";
import { name, number, table } from "./table.js";

const KINDS = [
  ["", "runs or sessions"],
  ["runs", "runs"],
  ["sessions", "sessions"],
];
const hasAllCost = (side) => side.complete;
// Each figure's label, its format, and the test for whether it is more than a lower bound.
const FIGURES = {
  estimated_cost_usd: ["Cost", money, hasAllCost],
  total_tokens: ["Tokens", count, hasAllTokens],
  total_input_tokens: ["Input tokens", count, hasAllTokens],
  total_output_tokens: ["Output tokens", count, hasAllTokens],
  cached_input_tokens: ["Cached input tokens", count, hasAllTokens],
  llm_step_count: ["Model calls", count],
  tool_call_count: ["Tool calls", count],
  task_count: ["Tasks", count],
  failed_count: ["Failed tasks", count],
  cache_hit_pct: ["Cache hit rate", percent],
  wasted_cost_usd: ["Spent on failures", money, hasAllCost],
  avg_cost_per_task_usd: ["Cost per task", money, hasAllCost],
  avg_tokens_per_task: ["Tokens per task", count, hasAllTokens],
  avg_duration_ms: ["Duration per task", duration],
  fallback_count: ["Fallbacks", count],
  wall_time_ms: ["Wall time", duration],
  elapsed_ms: ["Model time", duration],
};

export async function compareView() {
  const [a, b, kind] = ["a", "b", "kind"].map((parameter) => query.get(parameter));
  const side = { required: true, list: "ids" };
  const fields = [input("Baseline (A)", "a", side), input("Compared (B)", "b", side), select("Kind", "kind", KINDS)];
  const [ids, result] = await Promise.all([
    latestIds(),
    a && b ? get("compare", { a, b, kind }).then(comparison, problem) : note("Choose two runs or two sessions."),
  ]);
  const suggestions = el("datalist", { id: "ids" }, ids.map((value) => el("option", { value })));
  return [heading("Compare"), form("compare", "Compare", fields, suggestions), result];
}

async function latestIds() {
  const [runs, sessions] = await Promise.all(["runs", "sessions"].map((route) => get(route, { limit: 30 })));
  return [...new Set([...runs.items.map((run) => run.run_id), ...sessions.items.map((one) => one.session_id)])];
}

function comparison({ kind, a, b, changes, subjects, warnings }) {
  const sideLink = kind === "runs" ? runLink : sessionLink;
  const rows = changes.map((change) => {
    const [label, format, isWhole = () => true] = FIGURES[change.name] ?? [change.name, count];
    return { ...change, label, format, isWhole };
  });
  const columns = [
    name("Figure", (row) => row.label),
    number("A", (row) => bounded(row.format, row.a, row.isWhole(a))),
    number("B", (row) => bounded(row.format, row.b, row.isWhole(b))),
    number("Change", (row) => signed(row.format, row.change)),
    number("Relative", (row) => (row.a === 0 ? "–" : signed(percent, row.change_pct))),
  ];
  const sides = el("ul.facts", el("li", "A: ", sideLink(a.id)), el("li", "B: ", sideLink(b.id)));
  return [
    warnings.map((warning) => el("p.notice.gap", warning)),
    section("totals", "Side by side", sides, table("Side by side", columns, rows)),
    section("subjects", "Subjects that moved most", table("Subjects", SUBJECT_COLUMNS, subjects, "No shared subject moved.")),
  ];
}

const SUBJECT_COLUMNS = [
  name("Subject", (one) => one.subject),
  number("Cost in A", (one) => money(one.a_cost_usd)),
  number("Cost in B", (one) => money(one.b_cost_usd)),
  number("Change", (one) => signed(money, one.cost_change_usd)),
  number("Tokens in A", (one) => count(one.a_tokens)),
  number("Tokens in B", (one) => count(one.b_tokens)),
  number("Change", (one) => signed(count, one.token_change)),
];
