// The ledger against a provider's bill. The files stay in this tab, and are sent again whenever anything changes.
import { post } from "./api.js";
import { barChart } from "./chart.js";
import { el, fill } from "./dom.js";
import { count, counted, money, notApplicable, percent, signed } from "./format.js";
import { detail, heading, input, link, note, problem, runLink, section, status, warning, withCode } from "./layout.js";
import { name, number, table, word } from "./table.js";
import { figure, figures } from "./totals.js";

const ROWS_AT_ONCE = 100;
const DAY_MS = 86_400_000;
const INVITATION = "Drop a provider's usage and cost exports here, such as OpenAI's or Anthropic's, as CSV or JSON. They are not stored.";

export function reconcileView() {
  const files = new Map();
  const picker = el("input", { type: "file", multiple: true });
  const chosen = el("ul.facts");
  const result = el("div", { id: "result", "aria-live": "polite" });
  const options = el(
    "form",
    input("Project", "project"),
    input("Workspace", "workspace"),
    input("Key's name or id", "key"),
    input("Ledger filter", "where", { placeholder: "tag:app=shop" }),
    input("Since", "since", { type: "date" }),
    input("Until (not included)", "until", { type: "date" }),
    input("Tolerance", "tolerance", { placeholder: "1%" }),
    el("button", "Apply"),
  );
  const zone = el("div.card.drop", el("p", INVITATION), el("label", "Or choose files", picker), chosen);

  // One request at a time, since the server limits them. Of those that wait, only the last is sent.
  let [queue, latest] = [Promise.resolve(), 0];
  function send() {
    const turn = ++latest;
    fill(chosen, [...files.keys()].map((name) => el("li", name, " ", remover(name))));
    fill(result, files.size > 0 && note("Reconciling…"));
    queue = queue.then(async () => {
      if (turn !== latest || !files.size) return;
      const body = new FormData();
      for (const file of files.values()) body.append("files", file);
      const shown = await post("reconcile", Object.fromEntries(new FormData(options)), body).then(reconciliation).catch(problem);
      if (turn === latest) fill(result, shown);
    });
  }

  function add(some) {
    for (const file of some) files.set(file.name, file);
    send();
  }

  function remover(name) {
    const button = el("button.plain", { type: "button", "aria-label": `Remove ${name}` }, "Remove");
    button.addEventListener("click", () => {
      files.delete(name);
      picker.focus();
      send();
    });
    return button;
  }

  picker.addEventListener("change", () => {
    add(picker.files);
    picker.value = ""; // so that the same file can be chosen again
  });
  options.addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  // The whole window takes a drop, since the browser would leave the page to open a file that missed.
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      zone.classList.toggle("over", type === "dragover");
      if (type === "drop") add(event.dataTransfer.files);
    });
  }
  return [heading("Reconcile"), zone, el("details.narrowing", el("summary", "Narrow the export or the ledger"), options), result];
}

const differs = (row) => !["match", "not_traced"].includes(row.verdict);
const stated = (format, value) => (value == null ? notApplicable() : format(value));

function reconciliation(found) {
  const measure = measureOf(found);
  const differing = found.rows.filter(differs);
  const verdict = differing.length
    ? el("p.notice.bad", `The ledger differs from the bill in ${count(differing.length)} of ${counted(found.rows.length, "row")}.`)
    : el("p.notice.good", `The ledger agrees with the bill, within ${found.tolerance_pct}%.`);
  const read = found.files.map((file) => el("li", `${file.name}: ${file.format}, ${period(file)}`));
  return [
    verdict,
    found.notes.map(warning),
    headline(found, measure),
    el("ul.facts", read),
    found.days.length > 0 && section("days", "By day", chart(found.days, measure)),
    differing.length > 0 && section("differences", "Differences", inPortions(differing, (some) => some.map(difference))),
    section("rows", "By day and model", inPortions(found.rows, (some) => table("By day and model", COLUMNS, some))),
  ];
}

/** What the two sides are compared in: money, or tokens if the export has no costs. */
function measureOf(found) {
  const [unit, format, name] = found.billed_usd == null ? ["tokens", count, "Tokens"] : ["usd", money, "Cost"];
  return { format, name, billed: (sums) => sums[`billed_${unit}`], recorded: (sums) => sums[`ledger_${unit}`] };
}

function headline(found, { format, name, billed, recorded }) {
  const remark = name === "Tokens" ? "tokens; the export has no costs" : null;
  const causes = [
    found.not_traced_usd > 0 && `no span could carry ${money(found.not_traced_usd)}`,
    found.explained_by_gaps_usd > 0 && `known gaps explain about ${money(found.explained_by_gaps_usd)}`,
  ];
  const why = causes.filter(Boolean).join("; ") || "billed less ledger";
  const share = found.accounted_pct && Math.floor(found.accounted_pct * 10) / 10; // down, since 100% is a promise
  return figures(
    figure("Billed", format(billed(found)), remark),
    figure("Ledger", format(recorded(found)), remark && "tokens"),
    figure("Difference", signed(format, found.difference_usd ?? billed(found) - recorded(found)), why),
    figure("Accounted for", stated(percent, share), "of the bill"),
  );
}

function chart(days, { format, name, billed, recorded }) {
  const bars = days.map((day) => ({
    label: day.running ? `${day.day} (running)` : day.day,
    value: billed(day),
    beside: recorded(day),
    isMarked: !day.agrees,
    href: day.agrees ? null : `#on-${day.day}`,
  }));
  const ends = [bars[0].label, bars.at(-1).label];
  const pair = { value: "billed", beside: "ledger", mark: "differs" };
  return barChart(bars, { format, ends, pair, unit: name, caption: "Billed against the ledger, by UTC day" });
}

function difference(row, index, rows) {
  const isFirstOfDay = rows[index - 1]?.day !== row.day;
  const runs = row.runs.map((run) => el("li", runLink(run.run_id)));
  const calls = row.possible_duplicates.map((call) => el("li", link({ task: call.task_id }, call.span_id)));
  const ids = (kind) => (row.requests?.[kind] ?? []).map((id) => el("li", el("code", id)));
  const evidence = {
    "Runs with gaps": runs,
    "Possible duplicates": calls,
    "Not in the ledger": ids("missing"),
    "Not billed": ids("extra"),
    "With other figures": ids("different"),
  };
  return el(
    "div.notice.bad.difference",
    { id: isFirstOfDay && `on-${row.day}` },
    el("div.notice-head", el("b", `${dayOf(row)} · ${nameOf(row)} (${row.provider})`), status(row.verdict)),
    el("p", row.explanation),
    withCode([row.next_step, ...row.commands].join("\n")),
    Object.entries(evidence).map(([title, items]) => items.length > 0 && el("ul.facts", el("li", `${title}:`), items)),
  );
}

function inPortions(rows, draw) {
  const holder = el("div");
  function show(shown) {
    const more = el("button.plain", { type: "button" }, "Show more");
    more.addEventListener("click", () => show(shown + ROWS_AT_ONCE));
    const pager = shown < rows.length && el("p.pager", `${count(shown)} of ${count(rows.length)}`, more);
    return fill(holder, draw(rows.slice(0, shown)), pager);
  }
  return show(ROWS_AT_ONCE);
}

function period({ since, until }) {
  const [start, end] = [since, until].map((iso) => new Date(iso));
  const minute = (moment) => moment.toISOString().slice(0, 16).replace("T", " ");
  if (start % DAY_MS || end % DAY_MS) return `${minute(start)} to ${minute(end)}`;
  const days = [start, new Date(end - DAY_MS)].map((moment) => minute(moment).slice(0, 10));
  return [...new Set(days)].join(" to ");
}

const dayOf = (row) => period(row) + (row.running ? " (running)" : "");
const nameOf = (row) => row.model ?? row.charge;
const tokens = (side) => stated(count, side.input_tokens == null ? null : side.input_tokens + side.output_tokens);

const COLUMNS = [
  word("Day", (row) => el("time", dayOf(row))),
  name("Model or charge", (row) => [nameOf(row), detail(row.provider)]),
  number("Billed tokens", (row) => tokens(row.billed)),
  number("Ledger tokens", (row) => tokens(row.ledger)),
  number("Billed", (row) => stated(money, row.billed.cost_usd)),
  number("Ledger", (row) => stated(money, row.ledger.cost_usd)),
  word("Verdict", (row) => status(row.verdict)),
];
