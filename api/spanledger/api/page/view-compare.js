// Two runs or two sessions side by side.
import { addressWith, query } from "./address.js";
import { get } from "./api.js";
import { el } from "./dom.js";
import { bounded, count, duration, estimate, incompleteInWords, money, notApplicable, percent, signed, unknown } from "./format.js";
import { form, heading, input, link, note, problem, runLink, section, select, sessionLink, warning } from "./layout.js";
import { name, number, table } from "./table.js";
import { adviceList } from "./totals.js";

const KINDS = [
  ["", "runs or sessions"],
  ["runs", "runs"],
  ["sessions", "sessions"],
];
const FIGURES = {
  estimated_cost_usd: ["Cost", money],
  total_tokens: ["Tokens", count],
  total_input_tokens: ["Input tokens", count],
  total_output_tokens: ["Output tokens", count],
  cached_input_tokens: ["Cached input tokens", count],
  llm_step_count: ["Model calls", count],
  tool_call_count: ["Tool calls", count],
  task_count: ["Tasks", count],
  failed_count: ["Failed tasks", count],
  cache_hit_pct: ["Cache hit rate", percent],
  wasted_cost_usd: ["Spent on failures", money],
  avg_cost_per_task_usd: ["Cost per task", money],
  avg_tokens_per_task: ["Tokens per task", count],
  avg_duration_ms: ["Duration per task", duration],
  fallback_count: ["Fallbacks", count],
  wall_time_ms: ["Wall time", duration],
  elapsed_ms: ["Model time", duration],
};
const PARTS = {
  changed: "Changed subjects",
  unchanged: "Unchanged subjects",
  added: "New subjects",
  removed: "Removed subjects",
  without_subject: "Tasks without a subject",
};
const BOUNDS = {
  at_least: ["≥", "B is incomplete, so the change may be higher"],
  at_most: ["≤", "A is incomplete, so the change may be lower"],
  approximate: ["≈", "The change in what is known. A and B are both incomplete"],
};
const MORE_SUBJECTS = 200;
const IDS_OF_A_KIND = 30;

export async function compareView() {
  const [a, b, kind, top] = ["a", "b", "kind", "top"].map((parameter) => query.get(parameter));
  const side = { required: true, list: "ids" };
  const fields = [input("Baseline (A)", "a", side), input("Compared (B)", "b", side), select("Kind", "kind", KINDS)];
  const [ids, result] = await Promise.all([
    latestIds(),
    a && b ? get("compare", { a, b, kind, top }).then(comparison, problem) : note("Choose two runs or two sessions."),
  ]);
  const suggestions = el("datalist", { id: "ids" }, ids.map((value) => el("option", { value })));
  return [heading("Compare"), form("compare", "Compare", fields, suggestions), result];
}

/** Named runs are asked for apart, or a day's chats would push them all out. */
async function latestIds() {
  const latest = (route, kind) => get(route, { kind, limit: IDS_OF_A_KIND });
  const pages = await Promise.all([latest("runs", "batch"), latest("sessions"), latest("runs", "chat")]);
  return [...new Set(pages.flatMap((page) => page.items).map((one) => one.run_id ?? one.session_id))];
}

function comparison(found) {
  const sideLink = found.kind === "runs" ? runLink : sessionLink;
  const named = Object.entries({ A: found.a, B: found.b });
  const sides = el("ul.facts", named.map(([letter, side]) => el("li", `${letter}: `, sideLink(side.id), gapsLink(letter, side))));
  const figures = found.changes.map((change) => {
    const [label, format] = FIGURES[change.name] ?? [change.name, count];
    return { ...change, label, format };
  });
  const verdict = el("p.verdict", found.verdict);
  return [
    found.warnings.map(warning),
    section("totals", "Side by side", sides, verdict, table("Side by side", FIGURE_COLUMNS, figures)),
    named.map(([letter, side]) => gapsSection(letter, side)),
    section("parts", "Where the change comes from", table("Parts", PART_COLUMNS, found.parts)),
    subjectsSection("subjects", "Subjects that moved most", found.subjects, found.changed_count),
    subjectsSection("added", "New subjects, only in B", found.added_subjects, found.only_in_b_count),
    subjectsSection("removed", "Removed subjects, only in A", found.removed_subjects, found.only_in_a_count),
  ];
}

function gapsLink(letter, { advice }) {
  const gaps = advice.filter((one) => one.kind === "gap").map((one) => [one.name, one.count]);
  return gaps.length > 0 && [" (", el("a.lack", { href: `#gaps-${letter}` }, incompleteInWords(gaps)), ")"];
}

function gapsSection(letter, { advice, complete }) {
  const title = complete ? `Why the cost of ${letter} may be off` : `Why ${letter} is incomplete`;
  return advice.length > 0 && section(`gaps-${letter}`, title, adviceList(advice));
}

function subjectsSection(id, title, subjects, whole) {
  if (!whole) return null;
  const more = el("a", { href: addressWith({ top: subjects.length + MORE_SUBJECTS }, id) }, "Show more");
  const cut = subjects.length < whole && el("p.pager", `${count(subjects.length)} of ${count(whole)}`, more);
  return section(id, title, table(title, SUBJECT_COLUMNS, subjects), cut);
}

const inA = (format, value, bound) => bounded(format, value, bound === "exact" || bound === "at_least");
const inB = (format, value, bound) => bounded(format, value, bound === "exact" || bound === "at_most");

function changeOf(format, value, bound, margin) {
  if (value == null || bound === "unknown") return unknown();
  if (bound === "exact") return signed(format, value);
  const [sign, title] = BOUNDS[bound];
  const [low, high] = format === percent ? [margin?.low_pct, margin?.high_pct] : [margin?.low_usd, margin?.high_usd];
  const range = low != null && el("div.detail", { title: "With what is missing" }, signed(format, low), " to ", signed(format, high));
  return [el("span.bound", { title }, `${sign} `, signed(format, value)), range];
}

const withMissing = (figure, missing) => [figure, missing > 0 && el("div.detail", estimate(missing, "+\u00a0"))];

const FIGURE_COLUMNS = [
  name("Figure", (row) => row.label),
  number("A", (row) => withMissing(inA(row.format, row.a, row.bound), row.a_missing_cost_usd)),
  number("B", (row) => withMissing(inB(row.format, row.b, row.bound), row.b_missing_cost_usd)),
  number("Change", (row) => changeOf(row.format, row.change, row.bound, row.margin)),
  number("Relative", (row) =>
    row.a === 0 || (row.margin && !row.a) ? notApplicable() : changeOf(percent, row.change_pct, row.bound, row.margin),
  ),
];
const COST_COLUMNS = [
  number("Cost in A", (one) =>
    one.a_task_count ? withMissing(inA(money, one.a_cost_usd, one.cost_bound), one.a_missing_cost_usd) : notApplicable(),
  ),
  number("Cost in B", (one) =>
    one.b_task_count ? withMissing(inB(money, one.b_cost_usd, one.cost_bound), one.b_missing_cost_usd) : notApplicable(),
  ),
  number("Change", (one) => changeOf(money, one.cost_change_usd, one.cost_bound, one.margin)),
];
const TOKEN_CHANGE = number("Change in tokens", (one) => changeOf(count, one.token_change, one.token_bound));
const PART_COLUMNS = [
  name("Part", (part) => [PARTS[part.name], part.subject_count > 0 && ` (${count(part.subject_count)})`]),
  ...COST_COLUMNS,
  number("Tasks in A", (part) => count(part.a_task_count)),
  number("Tasks in B", (part) => count(part.b_task_count)),
  TOKEN_CHANGE,
];

/** Links to a subject's tasks on one side. Of several attempts, the server names the most expensive. */
function taskLinks(letter, ids, whole) {
  if (whole <= 1) return ids.map((task) => el("div", link({ task }, `in ${letter}`)));
  const links = ids.map((task, index) => [index > 0 && ", ", link({ task }, count(index + 1))]);
  return el("div", `in ${letter}: `, links, whole > ids.length && ` and ${count(whole - ids.length)} more`);
}

const SUBJECT_COLUMNS = [
  name("Subject", (one) => link({ task: one.b_task_ids[0] ?? one.a_task_ids[0] }, one.subject)),
  name("Tasks", (one) => [taskLinks("A", one.a_task_ids, one.a_task_count), taskLinks("B", one.b_task_ids, one.b_task_count)]),
  ...COST_COLUMNS,
  number("Tokens in A", (one) => (one.a_task_count ? inA(count, one.a_tokens, one.token_bound) : notApplicable())),
  number("Tokens in B", (one) => (one.b_task_count ? inB(count, one.b_tokens, one.token_bound) : notApplicable())),
  TOKEN_CHANGE,
];
