// The answer to a question about spend: its totals, a chart over time, and a table of its groups.
import { query } from "./address.js";
import { get } from "./api.js";
import { barChart } from "./chart.js";
import { el } from "./dom.js";
import { count, hasAllTokens, missingInWords, money } from "./format.js";
import { groupsSection } from "./groups.js";
import { choices, heading, input, note, problem, section, warning } from "./layout.js";
import { periodNote, withFixedPeriod } from "./period.js";
import { askedQuestion, PERIODS, questionForm, tasksAddress, valueName } from "./question.js";
import { adviceSection, figures, priceDate, spendFigures } from "./totals.js";

export async function exploreView() {
  const question = askedQuestion();
  const top = input("Top", "top", { type: "number", min: 1, placeholder: "all" });
  const form = questionForm(question, { view: "explore", fields: [top] });
  return [heading("Explore"), form, await withFixedPeriod(question).then(answer).catch(problem)];
}

async function answer(question) {
  const report = await get("usage", question);
  const lag = `ClickHouse gave this answer, which may lack the last ${count(Math.ceil(report.lag_seconds))} s of changes.`;
  const hints = [periodNote(question), report.hints.map(warning), report.lag_seconds > 0 && warning(lag)];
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

const MEASURES = {
  cost: { title: "Cost", field: "estimated_cost_usd", format: money, isWhole: (totals) => totals.complete },
  tokens: { title: "Tokens", field: "total_tokens", format: count, isWhole: hasAllTokens, sort: "total_tokens" },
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

function chart({ period, series, bars, is_cut }, question, stacked, { field, format, isWhole, sort }) {
  const layers = layersOf(question, stacked, series);
  const drawn = bars.map(({ period: label, totals, parts }) => {
    if (!totals) return { label, value: 0 };
    const remark = format === money && missingInWords(totals.estimated_cost_usd, totals.missing_cost_usd);
    const bar = { label, value: totals[field], isBound: !isWhole(totals), remark };
    if (!stacked || !bar.value) return { ...bar, href: tasksAddress(question, { [period]: label }, sort) };
    const segments = layers.map(({ name, colour, asked, keys }, index) => {
      return { name, colour, value: parts[index], href: tasksAddress(asked, { [period]: label, ...keys }, sort) };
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
