// A question about spend, and the form that asks it. It is `{ group_by, where, since, until, top }`, as in the API.
import { address, query } from "./address.js";
import { get } from "./api.js";
import { el, fill } from "./dom.js";
import { option } from "./layout.js";
import { periodFields, periodIn, withFixedPeriod } from "./period.js";

const MOST_DIMENSIONS = 8;

export const PERIODS = ["hour", "day", "month"];
const OF_MODEL = ["model", "model_family", "provider", "tier"];

export function askedQuestion() {
  const all = (name) => query.getAll(name).filter(Boolean);
  const dimensions = all("group_by");
  return {
    group_by: dimensions.length ? dimensions : ["day"],
    where: all("where"),
    since: query.get("since"),
    until: query.get("until"),
    top: query.get("top"),
  };
}

// How the reader looks at spend. It stays while the question changes, and on the way through a list of tasks.
const CHART_CHOICES = ["measure", "stack"];
export const VIEW_CHOICES = ["group_by", "top", ...CHART_CHOICES];
const kept = (names) => Object.fromEntries(names.map((name) => [name, query.getAll(name)]));

export const exploreAddress = (question) => address({ explore: true, ...kept(VIEW_CHOICES), ...question });

/** Takes a filter such as `user!=ann` apart. An empty value means none. */
function filterOf(term) {
  const [name, ...rest] = term.split("=");
  const value = / !?$/.test(name) ? rest.join("=").trimStart() : rest.join("=");
  const dimension = name.replace(/!$/, "").trim();
  return { dimension, operator: name.endsWith("!") ? "!=" : "=", value };
}

/** Tool calls have no model, so they are left out by a dimension or a filter that concerns models. */
export const hasTools = (terms) => !terms.some((term) => OF_MODEL.includes(filterOf(term).dimension));

/** The address of the tasks behind a figure. Filters on one dimension are alternatives, so `keys` replace those on theirs. */
export function tasksAddress({ where, since, until }, keys = {}, sort = null) {
  const others = where.filter((term) => !Object.hasOwn(keys, filterOf(term).dimension));
  const added = Object.entries(keys).map(([dimension, value]) => `${dimension}=${value ?? ""}`);
  return address({ tasks: true, where: [...others, ...added], since, until, sort, ...kept(VIEW_CHOICES) });
}

export const valueName = (dimension, value) => value ?? `(no ${dimension.replace(/^tag:/, "").replace("_", " ")})`;

export function downloads(route, parameters) {
  const file = (format) => {
    const href = `api/${route}${address({ ...parameters, format, all: "true" })}`;
    return el("a", { href, download: `${route}.${format}` }, format.toUpperCase());
  };
  return el("div.choices", { role: "group", "aria-label": "Download" }, el("span", "Download"), file("csv"), file("json"));
}

let suggestionLists = 0;

/** The form that asks a question in a view, with that view's own `fields`. It only changes the address. */
export function questionForm(question, { view, fields }) {
  const known = new Map(); // each dimension's commonest values
  const groups = question.group_by && growingList("Group by", question.group_by, (name) => groupRow(known, name), MOST_DIMENSIONS);
  const filters = growingList("Where", question.where.map(filterOf), (filter) => filterRow(known, filter));
  const last = el("div.fields", periodFields(question), fields, el("button", "Show"));
  const form = el("form.question", { "aria-busy": "true" }, groups, filters, last);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const own = Object.fromEntries(fields.map(({ control }) => [control.name, control.value]));
    const asked = questionIn(new FormData(form));
    const fixed = await withFixedPeriod(asked, { toShare: true }).catch(() => asked); // the view then says what is wrong
    location.assign(address({ [view]: true, ...fixed, ...own, ...kept(CHART_CHOICES) }));
  });
  // Listing every value can take longer than the answer, which does not wait for it.
  get("dimensions")
    .then(({ items }) => items.forEach(({ name, values }) => known.set(name, values)))
    .catch(() => {}) // the answer's own request reports an outage
    .then(() => {
      for (const menu of form.querySelectorAll("select.dimension")) offer(menu, known);
      form.removeAttribute("aria-busy");
    });
  return form;
}

function questionIn(fields) {
  const [operators, values] = [fields.getAll("operator"), fields.getAll("value")];
  return {
    group_by: fields.getAll("group_by"),
    where: fields.getAll("filter").map((name, index) => (name ? name + operators[index] + values[index] : null)),
    ...periodIn(fields),
  };
}

/** A list that ends in a blank row. Choosing a dimension there adds another row. */
function growingList(label, items, row, most = Infinity) {
  const rows = el("div", items.map(row));
  const grow = () => {
    const menus = [...rows.querySelectorAll("select.dimension")];
    if (menus.length < most && menus.every((menu) => menu.value)) rows.append(row());
  };
  rows.addEventListener("change", grow);
  grow();
  return el("div.list", { role: "group", "aria-label": label }, el("span", label), rows);
}

function groupRow(known, name) {
  return dimensionMenu(known, name, { name: "group_by", "aria-label": "Dimension to group by" });
}

function filterRow(known, { dimension, operator = "=", value } = {}) {
  const menu = dimensionMenu(known, dimension, { name: "filter", "aria-label": "Dimension to filter by" });
  const operators = [option("=", "is", operator), option("!=", "is not", operator)];
  const suggestions = el("datalist", { id: `values-${++suggestionLists}` });
  const field = { name: "value", value, list: suggestions.id, placeholder: "(none)", autocomplete: "off" };
  const rest = [
    el("select", { name: "operator", "aria-label": "Operator" }, operators),
    el("input", { ...field, "aria-label": "Value" }),
  ];
  const showIfChosen = () => rest.forEach((control) => (control.hidden = !menu.value));
  menu.addEventListener("change", showIfChosen);
  showIfChosen();
  rest[1].addEventListener("focus", () => fill(suggestions, (known.get(menu.value) ?? []).map((one) => option(one))));
  return el("div.filter", menu, rest, suggestions);
}

function dimensionMenu(known, chosen = "", attributes) {
  const menu = el("select.dimension", attributes, option(chosen));
  menu.addEventListener("change", () => nameBlank(menu));
  return offer(menu, known);
}

function offer(menu, known) {
  const names = new Set(["", ...known.keys(), menu.value]);
  fill(menu, [...names].map((name) => option(name, name, menu.value)));
  nameBlank(menu);
  return menu;
}

function nameBlank(menu) {
  menu.options[0].text = menu.value ? "(remove)" : "add…";
}
