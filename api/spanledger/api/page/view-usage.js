import { query } from "./address.js";
import { get } from "./api.js";
import { barChart } from "./chart.js";
import { form, input, select } from "./form.js";
import { costOf, count, money, notApplicable, text, tokensOf } from "./format.js";
import { heading, note, problem, runLink, section } from "./layout.js";
import { measured, name, number, table } from "./table.js";
import { adviceSection, figures, spendFigures } from "./totals.js";

const GROUPS = ["day", "model", "provider", "agent", "service", "run", "tag"];

export async function usageView() {
  const group = query.get("group") || "day";
  const request = {
    group_by: group === "tag" ? `tag:${query.get("tag") ?? ""}` : group,
    since: query.get("since"),
    until: query.get("until"),
    run_id: query.get("run"),
  };
  return [heading("Usage"), usageForm(), await get("usage", request).then(report, problem)];
}

function usageForm() {
  const group = select("Group by", "group", GROUPS.map((one) => [one, one]));
  const tag = input("Tag name", "tag", { required: true });
  const showTagIfChosen = () => (tag.hidden = tag.control.disabled = group.control.value !== "tag");
  group.addEventListener("change", showTagIfChosen);
  showTagIfChosen();
  const range = [dateInput("From (UTC)", "since"), dateInput("Before (UTC)", "until")];
  return form("usage", "Show", group, tag, range, input("Run", "run", { placeholder: "all" }));
}

/** An address may hold more than a day, which a date field would show as empty. */
function dateInput(label, parameter) {
  const isDay = /^(\d{4}-\d\d-\d\d)?$/.test(query.get(parameter) ?? "");
  return input(label, parameter, { type: isDay ? "date" : "text" });
}

// An agent that only runs tools has no spend, which is not the same as an unknown one.
const hasNoSpend = (group) => group.complete && !group.llm_step_count && group.estimated_cost_usd == null;
const ofModels = (cell) => (group) => (hasNoSpend(group) ? notApplicable() : cell(group));

function report({ group_by, items, total, group_count, advice }) {
  if (!items.length) return [note("Nothing was spent in this range."), adviceSection(advice)];
  const columns = [
    name(group_by[0].toUpperCase() + group_by.slice(1), ({ key }) => groupName(group_by, key)),
    measured("Cost", items, "estimated_cost_usd", ofModels(costOf)),
    number("Input", ofModels((group) => tokensOf(group, "total_input_tokens"))),
    number("Of it cached", ofModels((group) => count(group.cached_input_tokens))),
    number("Output", ofModels((group) => tokensOf(group, "total_output_tokens"))),
    number("Model calls", (group) => count(group.llm_step_count)),
    number("Tool calls", (group) => count(group.tool_call_count)),
    number("Tasks", (group) => count(group.task_count)),
  ];
  return [
    figures(spendFigures(total)),
    adviceSection(advice),
    group_by === "day" && items.length > 1 && section("cost", "Cost over time", dayChart(items)),
    section(
      "groups",
      `By ${group_by}`,
      table("Usage", columns, items),
      group_count > items.length && note(`${count(items.length)} of ${count(group_count)} groups. The totals cover all.`),
    ),
  ];
}

function groupName(groupBy, key) {
  if (groupBy === "run") return runLink(key);
  return key == null && groupBy.startsWith("tag") ? "(without this tag)" : text(key);
}

function dayChart(days) {
  const bars = days.map((day) => ({ label: day.key, value: day.estimated_cost_usd, isBound: !day.complete }));
  const ends = [days[0].key, days.at(-1).key];
  return barChart(bars, { format: money, ends, caption: "One bar for each day that has calls." });
}
