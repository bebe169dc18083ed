// The pieces that every view is made of: links, headings, notices, folded text and forms.
import { address, addressWith, query } from "./address.js";
import { ApiError } from "./api.js";
import { el } from "./dom.js";
import { count } from "./format.js";

const PREVIEW_LENGTH = 400;
const PREVIEW_LINES = 6;
const ERROR_PREVIEW_LENGTH = 160;

export const link = (parameters, label) => el("a", { href: address(parameters) }, label);
export const runLink = (id) => link({ run: id }, id);
export const sessionLink = (id) => link({ session: id }, id);
export const subjectOf = (task) => task.subject_path ?? task.subject_id ?? task.task_id;
export const taskLink = (task) => link({ task: task.task_id }, subjectOf(task));

export const note = (...content) => el("p.note", content);
export const detail = (...content) => el("div.detail", content);
export const statusName = (name) => (name === "open" ? "in progress" : name.replaceAll("_", " "));
export const status = (name) => el("span.status", { "data-status": name }, statusName(name));
export const failure = (message) => (message ? el("div.notice.bad", folded(message)) : null);

/** The server's messages quote commands in backticks, and may end with lines to copy. */
export function withCode(message) {
  const [prose, ...lines] = message.split("\n");
  const parts = prose.split(/`([^`]+)`/).map((part, index) => (index % 2 ? el("code", part) : part));
  return [el("p", parts), lines.length > 0 && el("pre", lines.join("\n"))];
}

export const warning = (message) => el("div.notice.gap", withCode(message));

export function heading(title, { kind, facts = [] } = {}) {
  const items = facts.filter(Boolean).map((fact) => el("li", fact));
  return el("header.heading", kind && el("p.kind", kind), el("h1", title), items.length > 0 && el("ul.facts", items));
}

export function section(id, title, ...content) {
  return el("section", { id, tabindex: -1 }, el("h2", title), content);
}

export function problem(error) {
  if (!(error instanceof ApiError)) console.error(error);
  return el("div.notice.bad", { role: "alert" }, withCode(error.message));
}

/** Links that set one parameter. `options` pairs values with labels, and null is the default. */
export function choices(label, parameter, options, { sectionId, resets = {} }) {
  const links = options.map(([value, name]) => {
    const href = addressWith({ ...resets, [parameter]: value }, sectionId);
    return el("a", { href, "aria-current": (query.get(parameter) || null) === value && "true" }, name);
  });
  return el("div.choices", { role: "group", "aria-label": label }, el("span", label), links);
}

/** Long text shows only its beginning until it is opened. `isCut` says that even `content` is not the whole. */
export function folded(content, { isCut = false, previewLength = PREVIEW_LENGTH } = {}) {
  const characters = [...content];
  const preview = characters.slice(0, previewLength).join("").split("\n", PREVIEW_LINES).join("\n");
  if (preview === content) return el("pre", content);
  const summary = el("summary", `${isCut ? "The first" : "All"} ${count(characters.length)} characters`);
  return el("div.folded", el("pre.preview", `${preview}…`), el("details", summary, el("pre", content)));
}

/** An error for a table's cell, joined from parts such as a type and a message. */
export function foldedError(...parts) {
  const error = parts.filter(Boolean).join(": ");
  return error ? el("div.detail", folded(error, { previewLength: ERROR_PREVIEW_LENGTH })) : null;
}

/** A form that only changes the address. */
export function form(viewKey, action, ...fields) {
  return el("form", viewKey && el("input", { type: "hidden", name: viewKey }), fields, el("button", action));
}

export function input(label, name, attributes = {}) {
  return el("label", label, el("input", { name, value: query.get(name), autocomplete: "off", ...attributes }));
}

/** `options` pairs values with labels. */
export function select(label, name, options) {
  return el("label", label, el("select", { name }, options.map(([value, text]) => option(value, text, query.get(name)))));
}

export const option = (value, text, chosen) => el("option", { value, selected: value === chosen }, text);
