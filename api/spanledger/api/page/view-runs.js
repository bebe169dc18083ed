import { address } from "./address.js";
import { get } from "./api.js";
import { barChart } from "./chart.js";
import { emptyLedger } from "./empty-ledger.js";
import { costOf, count, money, time, tokensOf } from "./format.js";
import { heading, runLink, section, status } from "./layout.js";
import { Paging } from "./paging.js";
import { name, number, table, word } from "./table.js";

const COLUMNS = [
  name("Run", (run) => runLink(run.run_id)),
  number("Cost", costOf),
  number("Tokens", tokensOf),
  number("Tasks", (run) => count(run.task_count)),
  number("Failed", (run) => count(run.failed_count)),
  word("Status", (run) => status(run.status)),
  word("Started", (run) => time(run.started_at)),
];

export async function runsView() {
  const paging = new Paging("page", 50);
  const { items } = await get("runs", paging.request);
  if (!items.length && paging.page === 1) return emptyLedger();
  const draw = (runs) => [
    section("cost", "Cost over time", costChart(runs.toReversed())),
    section("runs", "Newest first", table("Runs", COLUMNS, runs)),
  ];
  return [heading("Runs"), paging.show(items, draw)];
}

function costChart(runs) {
  const bars = runs.map((run) => ({
    label: run.run_id,
    value: run.estimated_cost_usd,
    isBound: !run.complete,
    href: address({ run: run.run_id }),
  }));
  const ends = [runs[0], runs.at(-1)].map((run) => time(run.started_at));
  return barChart(bars, { format: money, ends, caption: "One bar for each run below, in the order they began." });
}
