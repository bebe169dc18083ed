// The list of runs, or how to send spans if there are none.
import { address, query } from "./address.js";
import { get } from "./api.js";
import { barChart } from "./chart.js";
import { el } from "./dom.js";
import { costOf, count, missingInWords, money, time, tokensOf } from "./format.js";
import { form, heading, input, link, note, problem, runLink, section, select, status, statusName, warning } from "./layout.js";
import { Paging } from "./paging.js";
import { command, exporterSettings } from "./shell.js";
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

const way = (title, code, ...remark) => el("li.card", el("h2", title), code && el("pre", code), note(remark));

async function emptyLedger() {
  const [{ hint }, setup] = await Promise.all([get("_page/arrivals"), get("_page/setup")]);
  const facts = [["Its database is ", el("code", setup.database)], "Send it some spans in one of these ways, then reload."];
  const password = setup.needs_password && [" Its password is not shown, so set ", el("code", "PGPASSWORD"), " first."];
  const direct = ["This writes straight to the database, so run it beside the server.", password];
  return [
    heading("The ledger is empty", { facts }),
    hint && warning(hint),
    el(
      "ul.ways",
      exporterWay(setup),
      way(
        "From Python",
        `from spanledger.instrumentation import instrument\n\ninstrument(database=${JSON.stringify(setup.database)})`,
        "Call it once, before the agent runs. ",
        direct,
      ),
      way("From a file of spans", command("import FILE", setup), direct),
      way("Just to look around", "spanledger demo", "A scripted agent, with no key or network. It keeps a ledger of its own."),
    ),
  ];
}

function exporterWay(setup) {
  const title = "From any OpenTelemetry exporter";
  if (!setup.is_open && !setup.token_variable) {
    return way(title, null, "No token of this server can send. Start it with ", el("code", "SPANLEDGER_INGEST_TOKEN"), " too.");
  }
  const token = setup.token_variable && [" First set ", el("code", setup.token_variable), " there, as it is on the server."];
  return way(title, exporterSettings(setup), "Paste this into the shell that then starts the agent.", token);
}
