// The table of an answer's groups. With several dimensions, each value of the first has a block under its subtotal.
import { el } from "./dom.js";
import { costOf, count, counted, notApplicable, tokensOf } from "./format.js";
import { note, runLink, section, sessionLink } from "./layout.js";
import { Paging } from "./paging.js";
import { downloads, hasTools, PERIODS, tasksAddress, valueName } from "./question.js";
import { measured, name, number, table } from "./table.js";

const ROWS_A_PAGE = 100;
const LINKS = { run: runLink, session: sessionLink };

export function groupsSection(question, report) {
  const { dimensions, items, group_count } = report;
  const period = !question.top && PERIODS.find((one) => dimensions.includes(one));
  const blocks = blocksOf(report, period);
  // A page holds whole blocks, so no day or customer goes on unseen on the next one.
  const paging = new Paging("page", Math.ceil((ROWS_A_PAGE * blocks.length) / blocks.flat().length), "groups");
  const last = restRow(report.subtotals.length ? report.beyond_subtotals : report.rest);
  const draw = (shown) => {
    const rows = [...shown.flat(), ...(shown.at(-1) === blocks.at(-1) ? last : [])];
    return table("Spend", columns(question, dimensions, rows), rows);
  };
  const listed = period
    ? `The latest whole ${period}s, with ${count(items.length)} of ${count(group_count)} groups.`
    : `The ${count(items.length)} most expensive of ${count(group_count)} groups.`;
  const { group_by, where, since, until, top } = question;
  const files = downloads("usage", { group_by, where, since, until, top });
  return section(
    "groups",
    `By ${dimensions.join(", ")}`,
    el("div.controls", el("a", { href: tasksAddress(question) }, "All these tasks"), files),
    paging.show(paging.cut(blocks), draw, blocks.length),
    report.rest && note(listed, ` The totals and the chart cover all of them${top ? "" : ", and so does a download"}.`),
  );
}

// An agent that only runs tools has no spend, which is not the same as an unknown one.
const hasNoSpend = (group) => group.complete && !group.llm_step_count && group.estimated_cost_usd == null;
const isUnpriced = (group) => group.estimated_cost_usd == null && !hasNoSpend(group);

/** The server's order, but the latest first. What has no price may have cost most of all, so it does not go last. */
function inOrder(groups, period) {
  const laterFirst = (a, b) => (b.keys[period] ?? "").localeCompare(a.keys[period] ?? "");
  return groups.toSorted((a, b) => laterFirst(a, b) || isUnpriced(b) - isUnpriced(a));
}

/** Lists of rows that belong together. */
function blocksOf({ dimensions: [first], items, subtotals }, period) {
  if (!subtotals.length) return inOrder(items, period).map((group) => [group]);
  const byFirst = Map.groupBy(inOrder(items, period), (group) => group.keys[first]);
  return inOrder(subtotals, period).map((subtotal) => {
    const rows = [...byFirst.get(subtotal.keys[first]), ...restRow(subtotal.rest, subtotal.keys)];
    return rows.length > 1 ? [{ ...subtotal, rowKind: "subtotal", label: "Subtotal" }, ...rows] : rows;
  });
}

const restRow = (rest, keys = {}) =>
  rest ? [{ ...rest, keys, rowKind: "rest", label: `The rest: ${counted(rest.group_count, "group")}` }] : [];

function columns(question, dimensions, rows) {
  const ofModels = (cell) => (row) => (hasNoSpend(row) ? notApplicable() : cell(row));
  // A task can be in several groups, so their counts do not add up to one for a subtotal.
  const tasksLink = (row) => el("a", { href: tasksAddress(question, row.keys) }, row.rowKind ? "list" : count(row.task_count));
  return [
    ...dimensions.map((one, index) => name(titleOf(one), (row) => keyCell(row, one, index))),
    measured("Cost", rows, "estimated_cost_usd", ofModels(costOf)),
    number("Input", ofModels((row) => tokensOf(row, "total_input_tokens"))),
    number("Of it cached", ofModels((row) => count(row.cached_input_tokens))),
    number("Output", ofModels((row) => tokensOf(row, "total_output_tokens"))),
    number("Model calls", (row) => count(row.llm_step_count)),
    hasTools([...dimensions, ...question.where]) && number("Tool calls", (row) => count(row.tool_call_count)),
    number("Tasks", (row) => (row.rowKind === "rest" ? notApplicable() : tasksLink(row))),
  ].filter(Boolean);
}

function titleOf(dimension) {
  const words = dimension.startsWith("tag:") ? dimension.replace(":", ": ") : dimension.replace("_", " ");
  return words[0].toUpperCase() + words.slice(1);
}

/** A subtotal or a rest has its label in place of the first key that it lacks. */
function keyCell({ keys, label }, dimension, index) {
  if (!Object.hasOwn(keys, dimension)) return index === Object.keys(keys).length ? label : null;
  const value = keys[dimension];
  if (value == null) return el("span.unknown", valueName(dimension, value));
  return LINKS[dimension]?.(value) ?? value;
}
