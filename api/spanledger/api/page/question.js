// A question about spend: `{ group_by, where, since, until, top }`, in the address as in the API.
import { address, query } from "./address.js";
import { el } from "./dom.js";

export const PERIODS = ["hour", "day", "month"];
export const OF_MODEL = ["model", "model_family", "provider"];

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

/** An empty value means none. */
export function filterOf(term) {
  const [name, ...rest] = term.split("=");
  const value = / !?$/.test(name) ? rest.join("=").trimStart() : rest.join("=");
  const dimension = name.replace(/!$/, "").trim();
  return { dimension, operator: name.endsWith("!") ? "!=" : "=", value };
}

/** The tasks behind a figure. Filters on one dimension are alternatives, so `keys` replace those on theirs. */
export function tasksAddress({ where, since, until }, keys = {}) {
  const kept = where.filter((term) => !Object.hasOwn(keys, filterOf(term).dimension));
  const added = Object.entries(keys).map(([dimension, value]) => `${dimension}=${value ?? ""}`);
  return address({ tasks: true, where: [...kept, ...added], since, until });
}

export const valueName = (dimension, value) => value ?? `(no ${dimension.replace(/^tag:/, "").replace("_", " ")})`;

export function downloads(route, parameters) {
  const file = (format) => {
    const href = `api/${route}${address({ ...parameters, format })}`;
    return el("a", { href, download: `${route}.${format}` }, format.toUpperCase());
  };
  return el("div.choices", { role: "group", "aria-label": "Download" }, el("span", "Download"), file("csv"), file("json"));
}
