// The ledger against a provider's bill. The files stay in this tab, and are sent again whenever anything changes.
import { query } from "./address.js";
import { ApiError, post } from "./api.js";
import { barChart } from "./chart.js";
import { el, fill } from "./dom.js";
import { count, counted, money, notApplicable, percent } from "./format.js";
import { detail, heading, input, link, note, problem, runLink, section, status, warning, withCode } from "./layout.js";
import { name, number, table, word } from "./table.js";
import { figure, figures } from "./totals.js";

const ROWS_AT_ONCE = 100;
const ROWS_EXPLAINED = 3;
const MODELS_NAMED = 4;
const DAY_MS = 86_400_000;
const INVITATION = "Drop a provider's usage and cost exports here, such as OpenAI's or Anthropic's, as CSV or JSON. They are not stored.";

/** Each field has the name of the command's option. */
const FIELDS = {
  project: { label: "Project", repeats: true },
  workspace: { label: "Workspace", repeats: true },
  key: { label: "Key's name or id", repeats: true },
  where: { label: "Ledger filter", repeats: true, placeholder: "tag:app=shop" },
  since: { label: "Since", type: "date" },
  until: { label: "Until (not included)", type: "date" },
  tolerance: { label: "Tolerance", placeholder: "1%" },
};

export function reconcileView() {
  const files = new Map(); // by the name that each is shown and sent under
  const picker = el("input", { type: "file", multiple: true });
  const chosen = el("ul.facts");
  const again = el("button", { type: "button" }, "Reconcile again");
  const actions = el("p", { hidden: true }, again);
  const result = el("div", { id: "result", "aria-live": "polite" });
  const options = el("form", Object.keys(FIELDS).map(field), el("button", "Apply"));
  const zone = el("div.card.drop", el("p", INVITATION), el("label", "Or choose files", picker), chosen, actions);

  // One request at a time, since the server limits them. Of those that wait, only the last is sent.
  let [queue, latest] = [Promise.resolve(), 0];
  function send() {
    const turn = ++latest;
    fill(chosen, [...files.keys()].map((name) => el("li", name, " ", remover(name))));
    fill(result, files.size > 0 && note("Reconciling…"));
    actions.hidden = !files.size;
    queue = queue.then(async () => {
      if (turn !== latest || !files.size) return;
      const shown = await upload([...files], new FormData(options)).then(reconciliation).catch(problem);
      if (turn === latest) fill(result, shown);
    });
  }

  let adding = Promise.resolve();
  function add(some) {
    adding = adding.then(async () => {
      for (const one of some) files.set(await nameAmong(files, one), one);
      send();
    });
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

  again.addEventListener("click", send);
  picker.addEventListener("change", () => {
    add([...picker.files].map((file) => ({ file })));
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
      if (type === "drop") add(droppedIn(event.dataTransfer));
    });
  }
  return [heading("Reconcile"), zone, el("details.narrowing", el("summary", "Narrow the export or the ledger"), options), result];
}

/** A field that repeats always ends in a blank one, for a further value. */
function field(name) {
  const { label, repeats, ...attributes } = FIELDS[name];
  if (!repeats) return input(label, name, attributes);
  function blank() {
    const last = input(label, name, { ...attributes, value: "" });
    last.addEventListener("input", () => last.after(blank()), { once: true });
    return last;
  }
  return [query.getAll(name).map((value) => value !== "" && input(label, name, { ...attributes, value })), blank()];
}

function droppedIn({ items }) {
  const some = [...items].filter((item) => item.kind === "file");
  return some.map((item) => ({ file: item.getAsFile(), isFolder: item.webkitGetAsEntry()?.isDirectory }));
}

/** A second file of one name gets a number. It takes the place of one that has the same content or cannot be read. */
async function nameAmong(files, added) {
  for (const [name, other] of files) {
    if (other.file.name !== added.file.name) continue;
    if ((await whyUnreadable(other)) || (await haveSameContent(other.file, added.file))) return name;
  }
  let name = added.file.name;
  for (let number = 2; files.has(name); number++) name = `${added.file.name} (${number})`;
  return name;
}

async function haveSameContent(...pair) {
  if (pair[0].size !== pair[1].size) return false;
  const [one, other] = await Promise.all(pair.map((file) => file.text().catch(() => null)));
  return one != null && one === other;
}

/** A browser reports an upload that it cannot read just as it does an outage, so each file is tried first. */
async function whyUnreadable({ file, isFolder }) {
  if (isFolder) return "is a folder. Remove it, and drop the files that are in it.";
  const reader = file.stream().getReader();
  try {
    await reader.read();
    await reader.cancel();
    return null;
  } catch {
    return "cannot be read. If it was changed, moved or deleted after you chose it, choose it again or remove it.";
  }
}

async function upload(files, fields) {
  const body = new FormData();
  for (const [name, one] of files) {
    const reason = await whyUnreadable(one);
    if (reason) throw new ApiError(`${name} ${reason}`);
    body.append("files", one.file, name);
  }
  return post("reconcile", Object.fromEntries(Object.keys(FIELDS).map((name) => [name, fields.getAll(name)])), body);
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
    found.days.length > 0 && section("days", "By day", chart(found, measure)),
    found.causes.length > 0 && section("differences", "Differences", found.causes.map((cause, index) => card(cause, index, found))),
    section("rows", "By day and model", inPortions(found.rows, (some) => table("By day and model", COLUMNS, some))),
  ];
}

/** What the two sides are compared in: money, or tokens if the export has no costs. */
function measureOf(found) {
  const [unit, format, name] = found.billed_usd == null ? ["tokens", count, "Tokens"] : ["usd", money, "Cost"];
  return { unit, format, name, billed: (sums) => sums[`billed_${unit}`], recorded: (sums) => sums[`ledger_${unit}`] };
}

/** Beside tokens whose cost nothing tells, a size is only a lower bound. */
function size(format, value, unvaluedTokens) {
  if (!unvaluedTokens) return format(value);
  return value ? `at least ${format(value)}` : "unknown";
}

function headline(found, { unit, format, billed, recorded }) {
  const inTokens = unit === "tokens";
  const untraced = found.not_traced_usd > 0 && `no span could carry ${money(found.not_traced_usd)}`;
  const gaps = found.explained_by_gaps_usd > 0 && `; known gaps explain about ${money(found.explained_by_gaps_usd)}`;
  const share = found.accounted_pct && Math.floor(found.accounted_pct * 10) / 10; // down, since 100% is a promise
  return figures(
    figure("Billed", format(billed(found)), inTokens ? "tokens; the export has no costs" : untraced),
    figure("Ledger", format(recorded(found)), inTokens && "tokens"),
    figure("Shortfall", size(format, found[`shortfall_${unit}`], found.unvalued_tokens), "billed, and not in the ledger", gaps),
    figure("Excess", size(format, found[`excess_${unit}`], found.unvalued_tokens), "in the ledger, and not billed"),
    figure("Accounted for", found.unvalued_tokens ? "unknown" : stated(percent, share), "of the bill"),
  );
}

function chart({ days, rows, causes }, { format, name, billed, recorded }) {
  const cardOf = (day) => causes.findIndex((cause) => differs(cause) && cause.rows.some((at) => rows[at].day === day));
  const bars = days.map((day) => ({
    label: day.running ? `${day.day} (running)` : day.day,
    value: billed(day),
    beside: recorded(day),
    isMarked: !day.agrees,
    href: day.agrees ? null : `#cause-${cardOf(day.day) + 1}`,
  }));
  const ends = [bars[0].label, bars.at(-1).label];
  const pair = { value: "billed", beside: "ledger", mark: "differs" };
  return barChart(bars, { format, ends, pair, unit: name, caption: "Billed against the ledger, by UTC day" });
}

function card(cause, index, found) {
  const rows = cause.rows.map((at) => found.rows[at]);
  const names = [...new Set(rows.map(nameOf))];
  const about = [...names.slice(0, MODELS_NAMED), ...(names.length > MODELS_NAMED ? ["…"] : [])].join(", ");
  const shortfall = (cause.shortfall_usd || cause.unvalued_tokens) && `shortfall ${size(money, cause.shortfall_usd, cause.unvalued_tokens)}`;
  const sides = [shortfall, cause.excess_usd && `excess ${money(cause.excess_usd)}`].filter(Boolean);
  const sizes = [counted(new Set(rows.map((row) => row.day)).size, "day"), ...sides];
  const explained = (some) => some.map((row) => explanation(row, names.length > 1));
  const rest = rows.slice(ROWS_EXPLAINED);
  return el(
    differs(cause) ? "div.notice.bad.difference" : "div.notice.difference",
    { id: `cause-${index + 1}` },
    el("div.notice-head", el("b", `${about} (${cause.provider}) · ${sizes.join(", ")}`), status(cause.verdict)),
    explained(rows.slice(0, ROWS_EXPLAINED)),
    rest.length > 0 && el("details", el("summary", counted(rest.length, "more row")), inPortions(rest, explained)),
    advice(cause),
  );
}

function explanation(row, isNamed) {
  const ids = (kind) => (row.requests?.[kind] ?? []).map((id) => el("li", el("code", id)));
  const evidence = {
    "Runs with gaps": row.runs.map((run) => el("li", runLink(run.run_id))),
    "Possible duplicates": row.possible_duplicates.map((call) => el("li", link({ task: call.task_id }, call.span_id))),
    "Not in the ledger": ids("missing"),
    "Not billed": ids("extra"),
    "With other figures": ids("different"),
  };
  return [
    el("p", el("time", dayOf(row)), isNamed && `, ${nameOf(row)}`, `: ${row.explanation}`),
    Object.entries(evidence).map(([title, items]) => items.length > 0 && el("ul.facts", el("li", `${title}:`), items)),
  ];
}

/** The server names the command's options. Here each becomes the name of its field, and leads to it. */
function advice({ next_step, commands }) {
  const [prose, lines] = withCode([next_step, ...commands].join("\n"));
  for (const code of prose.querySelectorAll("code")) {
    const name = Object.keys(FIELDS).find((one) => code.textContent === `--${one}`);
    if (name) code.replaceWith(fieldLink(name));
  }
  return [prose, lines];
}

function fieldLink(name) {
  const button = el("button.plain", { type: "button" }, FIELDS[name].label);
  button.addEventListener("click", () => {
    const narrowing = document.querySelector("details.narrowing");
    narrowing.open = true;
    narrowing.querySelector(`[name=${name}]`).focus();
  });
  return button;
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
