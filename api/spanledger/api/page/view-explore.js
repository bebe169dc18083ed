// The answer to a question about spend: its totals, a chart over time, and a table of its groups.
import { query } from "./address.js";
import { get } from "./api.js";
import { barChart } from "./chart.js";
import { el } from "./dom.js";
import { costOf, count, hasAllTokens, missingInWords, money, notApplicable, tokensOf } from "./format.js";
import { choices, heading, input, note, problem, runLink, section, sessionLink, warning } from "./layout.js";
import { Paging } from "./paging.js";
import { askedQuestion, downloads, OF_MODEL, PERIODS, questionForm, tasksAddress, valueName } from "./question.js";
import { measured, name, number, table } from "./table.js";
import { adviceSection, figures, priceDate, spendFigures } from "./totals.js";

const LINKS = { run: runLink, session: sessionLink };

export async function exploreView() {
  const question = askedQuestion();
  const top = input("Top", "top", { type: "number", min: 1, placeholder: "all" });
  const form = questionForm(question, { view: "explore", fields: [top] });
  return [heading("Explore"), form, await answer(question).catch(problem)];
}

async function answer(question) {
  const report = await get("usage", question);
  const lag = `ClickHouse gave this answer, which may lack the last ${count(Math.ceil(report.lag_seconds))} s of changes.`;
  const hints = [report.hints.map(warning), report.lag_seconds > 0 && warning(lag)];
  if (!report.items.length) return [hints, note("No spend matches this question."), adviceSection(report.advice)];
  return [
    hints,
    figures(spendFigures(report.total, report.advice)),
    adviceSection(report.advice),
    await timelineSection(question, report.dimensions),
    groupsSection(question, report),
    priceDate(report),
  ];
}

function groupsSection(question, { dimensions, items, group_count }) {
  const paging = new Paging("page", 100, "groups");
  const isByTime = !question.top && dimensions.some((one) => PERIODS.includes(one));
  // What has no price may have cost most of all, so it does not go last.
  const groups = isByTime ? items : items.toSorted((a, b) => isUnpriced(b) - isUnpriced(a));
  const draw = (shown) => table("Spend", columns(question, dimensions, items), shown);
  const shown = `The ${count(items.length)} ${isByTime ? "latest" : "most expensive"} of ${count(group_count)} groups.`;
  return section(
    "groups",
    `By ${dimensions.join(", ")}`,
    el("div.controls", el("a", { href: tasksAddress(question) }, "All these tasks"), downloads("usage", question)),
    paging.show(paging.cut(groups), draw, groups.length),
    group_count > items.length && note(shown, " The totals and the chart cover all of them."),
  );
}

// An agent that only runs tools has no spend, which is not the same as an unknown one.
const hasNoSpend = (group) => group.complete && !group.llm_step_count && group.estimated_cost_usd == null;
const ofModels = (cell) => (group) => (hasNoSpend(group) ? notApplicable() : cell(group));
const isUnpriced = (group) => group.estimated_cost_usd == null && !hasNoSpend(group);

function columns(question, dimensions, groups) {
  const hasTools = !dimensions.some((one) => OF_MODEL.includes(one));
  return [
    ...dimensions.map((one) => name(titleOf(one), ({ keys }) => keyCell(one, keys[one]))),
    measured("Cost", groups, "estimated_cost_usd", ofModels(costOf)),
    number("Input", ofModels((group) => tokensOf(group, "total_input_tokens"))),
    number("Of it cached", ofModels((group) => count(group.cached_input_tokens))),
    number("Output", ofModels((group) => tokensOf(group, "total_output_tokens"))),
    number("Model calls", (group) => count(group.llm_step_count)),
    hasTools && number("Tool calls", (group) => count(group.tool_call_count)),
    number("Tasks", (group) => el("a", { href: tasksAddress(question, group.keys) }, count(group.task_count))),
  ].filter(Boolean);
}

function titleOf(dimension) {
  const words = dimension.startsWith("tag:") ? dimension.replace(":", ": ") : dimension.replace("_", " ");
  return words[0].toUpperCase() + words.slice(1);
}

function keyCell(dimension, value) {
  if (value == null) return el("span.unknown", valueName(dimension, value));
  return LINKS[dimension]?.(value) ?? value;
}

const MEASURES = {
  cost: { title: "Cost", field: "estimated_cost_usd", format: money, isWhole: (totals) => totals.complete },
  tokens: { title: "Tokens", field: "total_tokens", format: count, isWhole: hasAllTokens },
};

async function timelineSection(question, dimensions) {
  const stackable = dimensions.filter((name) => !PERIODS.includes(name));
  const stacked = stackable.find((name) => name === query.get("stack")) ?? stackable[0];
  const measure = query.get("measure") === "tokens" ? "tokens" : "cost";
  const { where, since, until } = question;
  const group_by = [...dimensions.filter((name) => PERIODS.includes(name)), stacked];
  const timeline = await get("_page/timeline", { group_by, where, since, until, measure });
  if (!timeline.bars.length) return null;
  const stacks = stackable.map((name, index) => [index ? name : null, name]);
  const controls = el(
    "div.controls",
    choices("Show", "measure", [[null, "cost"], ["tokens", "tokens"]], { sectionId: "cost" }),
    stacks.length > 1 && choices("Stack by", "stack", stacks, { sectionId: "cost" }),
  );
  const title = `${MEASURES[measure].title} by ${timeline.period}`;
  return section("cost", title, controls, chart(timeline, question, stacked, MEASURES[measure]));
}

function chart({ period, series, bars, is_cut }, question, stacked, { field, format, isWhole }) {
  const layers = layersOf(question, stacked, series);
  const drawn = bars.map(({ period: label, totals, parts }) => {
    if (!totals) return { label, value: 0 };
    const remark = format === money && missingInWords(totals.estimated_cost_usd, totals.missing_cost_usd);
    const bar = { label, value: totals[field], isBound: !isWhole(totals), remark };
    if (!stacked || !bar.value) return { ...bar, href: tasksAddress(question, { [period]: label }) };
    const segments = layers.map(({ name, colour, asked, keys }, index) => {
      return { name, colour, value: parts[index], href: tasksAddress(asked, { [period]: label, ...keys }) };
    });
    return { ...bar, segments };
  });
  const caption = is_cut ? `The last ${count(bars.length)} ${period}s only, in UTC.` : "In UTC. A bar opens its tasks.";
  return barChart(drawn, { format, ends: [bars[0].period, bars.at(-1).period], caption });
}

/** The chart's layers: one for each large value, and one for the rest. `asked` and `keys` lead to a layer's tasks. */
function layersOf(question, stacked, series) {
  const layer = (value, colour) => ({ name: valueName(stacked, value), colour, asked: question, keys: { [stacked]: value } });
  const where = [...question.where, ...series.map((value) => `${stacked}!=${value ?? ""}`)];
  return [...series.map(layer), { name: "all others", colour: "other", asked: { ...question, where } }];
}
