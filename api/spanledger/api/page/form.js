// Forms that only change the address.
import { query } from "./address.js";
import { el } from "./dom.js";

export function form(viewKey, action, ...fields) {
  return el("form", el("input", { type: "hidden", name: viewKey }), fields, el("button", action));
}

export function input(label, name, attributes = {}) {
  return el("label", label, el("input", { name, value: query.get(name), autocomplete: "off", ...attributes }));
}

/** `options` pairs values with labels. */
export function select(label, name, options) {
  const items = options.map(([value, text]) => el("option", { value, selected: query.get(name) === value }, text));
  return el("label", label, el("select", { name }, items));
}
