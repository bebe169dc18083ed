import { el } from "./dom.js";
import { costOf, count, tokensOf } from "./format.js";
import { detail, note, section, taskLink } from "./layout.js";
import { name, number, prose, table } from "./table.js";

/** What a failed task, or a group of them, says of itself. */
export function errorOf({ diagnostic_code, error_type, error_message, message = error_message }) {
  const words = [error_type, message].filter(Boolean).join(": ");
  return [diagnostic_code && el("code", diagnostic_code), detail(words)];
}

const COLUMNS = [
  prose("Reason", errorOf),
  name("Examples", (reason) => reason.examples.map((task) => el("div", taskLink(task)))),
  number("Tasks", (reason) => count(reason.count)),
  number("Tokens wasted", (reason) => tokensOf(reason, "wasted_tokens")),
  number("Cost wasted", (reason) => costOf(reason, "wasted_cost_usd")),
];

export function reasonsSection({ reasons, reason_count }) {
  return section(
    "reasons",
    "Failure reasons",
    table("Failure reasons", COLUMNS, reasons, "No task failed."),
    reason_count > reasons.length && note(`The first ${count(reasons.length)} of ${count(reason_count)} reasons.`),
  );
}
