// A question's period: its fields in a form, and its dates.
import { get } from "./api.js";
import { input, note, select } from "./layout.js";

// Each has a label, and `since` and `until` in the server's words.
const PRESETS = [
  ["all time"],
  ["today", "today"],
  ["yesterday", "yesterday", "today"],
  ["last 24 hours", "24h"],
  ["last 7 days", "7d"],
  ["last 30 days", "30d"],
  ["last 90 days", "90d"],
  ["this week", "this-week"],
  ["last week", "last-week", "this-week"],
  ["this month", "this-month"],
  ["last month", "last-month", "this-month"],
].map(([label, since = "", until = ""]) => ({ label, since, until }));

/**
 * The question with dates in place of words such as `7d`, so that its links and files give the same figures later.
 * An address `toShare` also leaves out the current minute, whose spend is still growing.
 */
export async function withFixedPeriod(question, { toShare = false } = {}) {
  const { since, until } = question;
  if (!since && !until) return question;
  return { ...question, ...(await get("_page/period", { since, until, with_this_minute: String(!toShare) })) };
}

export function periodInWords({ since, until }) {
  const ends = [since && `from ${since}`, until && `before ${until}`].filter(Boolean);
  return ends.length ? `${ends.join(", ").replaceAll("T", " ").replaceAll("Z", "")} (UTC)` : null;
}

export const periodNote = (question) => periodInWords(question) && note(`The period is ${periodInWords(question)}.`);

export function periodFields({ since, until }) {
  const chosen = PRESETS.find((one) => one.since === (since ?? "") && one.until === (until ?? ""));
  const menu = select("Period", "age", [...PRESETS.map((one) => [one.since, one.label]), ["range", "choose dates"]]);
  const range = [dateInput("From (UTC)", "since", since), dateInput("Before (UTC)", "until", until)];
  const showIfChosen = () => range.forEach((end) => (end.hidden = end.control.disabled = menu.control.value !== "range"));
  menu.control.value = chosen?.since ?? "range";
  menu.addEventListener("change", showIfChosen);
  showIfChosen();
  return [menu, range];
}

/** Reads the form data of `periodFields`. */
export function periodIn(fields) {
  const { since, until } = PRESETS.find((one) => one.since === fields.get("age")) ?? Object.fromEntries(fields);
  return { since, until };
}

/** An address may hold an age or a time, which a date field would show as empty. */
function dateInput(label, parameter, value) {
  return input(label, parameter, { type: /^(\d{4}-\d\d-\d\d)?$/.test(value ?? "") ? "date" : "text" });
}
