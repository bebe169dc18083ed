// Findings of `savings`, each with a bar that leads to its tasks. A run's view shows its largest too.
import { address } from "./address.js";
import { el, sized } from "./dom.js";
import { counted, money, percent } from "./format.js";
import { detail, taskLink } from "./layout.js";

export const findingList = (findings, question) => el("ol.findings.card", findings.map((one) => item(one, question)));

function item(finding, { where, since, until }) {
  const href = address({ tasks: true, finding: finding.finding_id, where, since, until });
  const title = el("strong", finding.cause.replaceAll("_", " "));
  const size = el("span", el("strong", money(finding.saving_usd)), " ", el("span.detail", percent(finding.saving_pct)));
  // The whole track stands for the whole cost, so that a small finding looks small.
  const bar = el("span.track", sized(el("span"), finding.saving_pct / 100));
  const examples = finding.examples.map((task, index) => [index > 0 && ", ", taskLink(task)]);
  return el(
    "li",
    el("a.finding", { href, title: "All the tasks that show this" }, el("span.notice-head", title, size), bar),
    el("p", finding.description),
    el("p", el("strong", "What to do: "), finding.advice),
    detail(`${counted(finding.calls, "call")} to ${finding.model ?? "an unknown model"}, by ${finding.agent}. Examples: `, examples),
  );
}
