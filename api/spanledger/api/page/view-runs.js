// The list of runs, or how to send spans if there are none.
import { address, query } from "./address.js";
import { get } from "./api.js";
import { barChart } from "./chart.js";
import { el } from "./dom.js";
import { costOf, count, missingInWords, money, time, tokensOf } from "./format.js";
import { form, heading, input, link, note, problem, runLink, section, select, status, statusName, warning } from "./layout.js";
import { Paging } from "./paging.js";
import { name, number, table, word } from "./table.js";

const COLUMNS = [
  name("Run", (run) => runLink(run.run_id)),
  number("Cost", costOf),
  number("Tokens", tokensOf),
  number("Tasks", (run) => count(run.task_count)),
  number("Failed", (run) => count(run.failed_count)),
  word("Status", (run) => status(run.outcome)),
  word("Started", (run) => time(run.started_at)),
];
const KINDS = [
  ["", "all"],
  ["batch", "batches"],
  ["chat", "chat and unnamed work"],
];
const STATUSES = ["completed", "failed", "cancelled", "interrupted", "open", "incomplete"];

export async function runsView() {
  const paging = new Paging("page", 50);
  const filters = Object.fromEntries(["search", "kind", "status"].map((name) => [name, query.get(name)]));
  const isFiltered = Object.values(filters).some(Boolean);
  const listed = (content) => [heading("Runs"), filterForm(isFiltered), content];
  const draw = (runs) => [
    section("cost", "Cost by run", costChart(runs.toReversed())),
    section("runs", "Newest first", table("Runs", COLUMNS, runs)),
  ];
  const answer = ({ items }) => {
    if (items.length || paging.page > 1) return listed(paging.show(items, draw));
    return isFiltered ? listed(note("No run matches.")) : emptyLedger();
  };
  return get("runs", { ...filters, ...paging.request }).then(answer, (error) => listed(problem(error)));
}

function filterForm(isFiltered) {
  const statuses = [["", "any"], ...STATUSES.map((one) => [one, statusName(one)])];
  const fields = [
    input("Search", "search", { type: "search", placeholder: "part of a run's id" }),
    select("Kind", "kind", KINDS),
    select("Status", "status", statuses),
  ];
  const element = form(null, "Filter", fields);
  if (isFiltered) element.append(link({}, "All runs"));
  return element;
}

function costChart(runs) {
  const bars = runs.map((run) => ({
    label: run.run_id,
    value: run.estimated_cost_usd,
    isBound: !run.complete,
    remark: missingInWords(run.estimated_cost_usd, run.missing_cost_usd),
    href: address({ run: run.run_id }),
  }));
  const ends = [runs[0], runs.at(-1)].map((run) => time(run.started_at));
  return barChart(bars, { format: money, ends, caption: "One bar for each run below, in the order they began." });
}

async function emptyLedger() {
  const { hint } = await get("_page/arrivals");
  const endpoint = new URL(".", location.href).href.replace(/\/$/, "");
  const way = (title, code, ...remark) => el("li.card", el("h2", title), el("pre", code), note(remark));
  return [
    heading("The ledger is empty", { facts: ["Send it some spans in one of these ways, then reload."] }),
    hint && warning(hint),
    el(
      "ul.ways",
      way(
        "From any OpenTelemetry exporter",
        `OTEL_EXPORTER_OTLP_ENDPOINT=${endpoint}\nOTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf`,
        "If the server has a token, add ",
        el("code", "OTEL_EXPORTER_OTLP_HEADERS=Authorization=Bearer%20TOKEN"),
        ".",
      ),
      way(
        "From Python",
        "from spanledger.instrumentation import instrument\n\ninstrument()",
        "Call it once, before the agent runs, with ",
        el("code", "SPANLEDGER_DATABASE"),
        " set to this server's database.",
      ),
      way("From a file of spans", "spanledger import FILE", "Give it this server's ", el("code", "--db"), "."),
      way("Just to look around", "spanledger demo", "A scripted agent, with no key or network. It keeps a ledger of its own."),
    ),
  ];
}
