// What to change and what that would save, with what-ifs and the costs that are no part of the saving.
import { query } from "./address.js";
import { get } from "./api.js";
import { el } from "./dom.js";
import { findingList } from "./findings.js";
import { bounded, costInBrief, count, counted, money, percent, signed } from "./format.js";
import { detail, heading, input, link, note, problem, section, select, warning } from "./layout.js";
import { periodNote, withFixedPeriod } from "./period.js";
import { askedQuestion, questionForm } from "./question.js";
import { name, number, table, word } from "./table.js";
import { figure, figures, priceDate } from "./totals.js";

const NOT_IN_THE_SAVING = "These costs are not counted in the saving.";
const TIERS = [["", "the same"], ...["batch", "flex", "priority", "standard"].map((tier) => [tier, tier])];

export async function savingsView() {
  const { where, since, until } = askedQuestion();
  const question = { where: query.get("run") ? [`run=${query.get("run")}`, ...where] : where, since, until };
  const whatIf = [input("At model", "as_model", { placeholder: "the same" }), select("At tier", "as_tier", TIERS)];
  const form = questionForm(question, { view: "savings", fields: whatIf });
  return [heading("Savings"), form, await withFixedPeriod(question).then(datedAnswer).catch(problem)];
}

const datedAnswer = async (question) => [periodNote(question), await answer(question)];

async function answer(question) {
  const all = (parameter) => query.getAll(parameter).filter(Boolean);
  const report = await get("savings", { ...question, as_model: all("as_model"), as_tier: all("as_tier") });
  const verdict = el("p.verdict", report.verdict.replaceAll("`", ""));
  if (!report.cost_usd) return [report.hints.map(warning), verdict, alternativesSection(report), failuresOf(report, question)];
  return [
    report.hints.map(warning),
    figures(
      figure("Could be saved", report.examined_pct ? money(report.saving_usd) : money(null), share(report.saving_pct, report)),
      figure("Cost", bounded(money, report.cost_usd, report.complete), report.complete ? "estimated" : "incomplete"),
      figure("Examined", money(report.examined_cost_usd), percent(report.examined_pct), " of the cost"),
    ),
    section("findings", "Findings", (!report.findings.length || report.examined_pct < 99.95) && verdict, findingsOf(report, question)),
    alternativesSection(report),
    toolsSection(report),
    failuresOf(report, question),
    priceDate(report),
  ];
}

const share = (pct, { examined_pct }) => (examined_pct ? [percent(pct), " of the cost"] : "nothing was examined");

function findingsOf({ findings, finding_count }, question) {
  const cut = `The ${count(findings.length)} largest of ${count(finding_count)} findings.`;
  return findings.length > 0 && [findingList(findings, question), finding_count > findings.length && note(cut)];
}

function alternativesSection({ alternatives, caution }) {
  const remarks = ({ assumptions, unchanged_calls, unpriced_calls }) => [
    ...assumptions.map((assumed) => `The price assumes ${assumed}.`),
    unchanged_calls > 0 && `The cost stays the same for ${counted(unchanged_calls, "call")}.`,
    unpriced_calls > 0 && `There is no price for ${counted(unpriced_calls, "call")}.`,
  ];
  const columns = [
    name("Model", (one) => [one.model ?? "the same", remarks(one).map((remark) => remark && detail(remark))]),
    word("Tier", (one) => one.tier ?? "the same"),
    number("Cost", (one) => money(one.cost_usd)),
    number("Change", (one) => signed(percent, one.change_pct)),
  ];
  const title = "The same calls at other prices";
  return alternatives.length > 0 && section("alternatives", title, table(title, columns, alternatives), note(caution));
}

function toolsSection({ tools, tools_sample_pct: sample }) {
  const columns = [
    name("Tool", (tool) => tool.name ?? "(no name)"),
    number("Calls", (tool) => count(tool.call_count)),
    number("Result cost (estimate)", (tool) => money(tool.cost_usd)),
  ];
  const scaled = sample && ` The figures are scaled up from a sample with ${percent(sample)} of the cost.`;
  const title = "Tools whose results cost most";
  return tools.length > 0 && section("tools", title, table(title, columns, tools), note(NOT_IN_THE_SAVING, scaled));
}

function failuresOf({ failed_calls, failed_tasks }, { where, since, until }) {
  const ofTasks = { tasks: true, where: [...where, "status=failed", "status=cancelled"], since, until };
  const rows = failed_calls.map((one) => ({ ...one, what: `Failed calls: ${one.reason ?? "reason unknown until a rebuild"}` }));
  if (failed_tasks.count) rows.push({ ...failed_tasks, what: link(ofTasks, "Failed and cancelled tasks") });
  const columns = [
    name("What", (row) => row.what),
    number("Count", (row) => count(row.count)),
    number("Cost", (row) => costInBrief(row.cost_usd, row.missing_cost_usd, row.missing_cost_usd === 0)),
  ];
  const title = "Retries and failures";
  return rows.length > 0 && section("failures", title, table(title, columns, rows), note(NOT_IN_THE_SAVING));
}
