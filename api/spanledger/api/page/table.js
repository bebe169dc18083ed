// A column is `{ title, cell(row), kind }`. The kind says how it is aligned and wrapped. A row may have a `rowKind`.
import { el, sized } from "./dom.js";
import { note } from "./layout.js";

export const name = (title, cell) => ({ title, cell, kind: "name" });
export const prose = (title, cell) => ({ title, cell, kind: "name.prose" });
export const word = (title, cell) => ({ title, cell, kind: "word" });
export const number = (title, cell) => ({ title, cell, kind: "number" });

/** A figure, with a bar for its size against the largest of `rows`. */
export function measured(title, rows, field, cell) {
  const largest = Math.max(...rows.map((row) => row[field] ?? 0));
  const bar = (row) => el("span.meter", { "aria-hidden": "true" }, sized(el("span"), row[field] / largest));
  return { title, cell: (row) => [cell(row), bar(row)], kind: "number.measured" };
}

// At a phone's width each row is a card, whose cells show their own titles.
const cellOf = ({ title, cell, kind }, row) => el(`td.${kind}`, { "data-title": title }, cell(row));

export function table(label, columns, rows, whenEmpty = "None.") {
  if (!rows.length) return note(whenEmpty);
  const head = el("tr", columns.map(({ title, kind }) => el(`th.${kind}`, { scope: "col" }, title)));
  const body = rows.map((row) => el("tr", { class: row.rowKind }, columns.map((column) => cellOf(column, row))));
  // In a narrow window the table scrolls by itself, and the keyboard must be able to reach it.
  const region = { tabindex: 0, role: "region", "aria-label": label };
  return el("div.scroller", region, el("table", el("thead", head), el("tbody", body)));
}
