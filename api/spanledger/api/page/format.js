// Figures as text. Null is unknown, and never shows as 0.
import { el } from "./dom.js";

export const unknown = () => el("span.unknown", "unknown");
export const notApplicable = () => el("span.detail", "–");

const orUnknown = (format) => (value) => (value == null ? unknown() : format(value));

/** The digits that JSON shows, with a half rounded away from zero. The terminal has the same rule. */
function decimals(digits) {
  const { format } = new Intl.NumberFormat("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits });
  return (value) => format(String(value));
}

const [whole, tenths, cents, fourPlaces, sixPlaces, ninePlaces] = [0, 1, 2, 4, 6, 9].map(decimals);

export const text = orUnknown(String);
export const count = orUnknown(whole);
export const percent = orUnknown((value) => `${tenths(value)}%`);
export const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

export const money = orUnknown((usd) => {
  const size = Math.abs(usd);
  // The digits are the terminal's. However little something cost, it must not round to nothing.
  const digits = size === 0 || size >= 100 ? cents : size >= 0.01 ? fourPlaces : size >= 1e-6 ? sixPlaces : ninePlaces;
  return `${usd < 0 ? "−" : ""}$${digits(size)}`;
});

export const duration = orUnknown((ms) => {
  const seconds = Math.round(ms / 1000);
  if (ms < 1000) return `${whole(ms)} ms`;
  if (seconds < 60) return `${tenths(ms / 1000)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor(seconds / 60) % 60} min`;
});

/** Times are in UTC, like the days of the usage report. */
export const time = orUnknown((iso) =>
  el("time", { datetime: iso, title: iso }, `${new Date(iso).toISOString().slice(0, 16).replace("T", " ")} UTC`),
);

export function signed(format, value) {
  return value ? `${value > 0 ? "+" : "−"}${format(Math.abs(value))}` : format(value);
}

export function bounded(format, value, isWhole) {
  if (isWhole || value == null) return format(value);
  return el("span.bound", { title: "A lower bound: some spend may be missing" }, "≥\u00a0", format(value));
}

/** The size of a cost's gaps, or null if they have none. The terminal has the same words. */
export const missingInWords = (usd, missing) =>
  missing ? `${usd == null ? "but" : "and"} about ${money(missing)} is missing` : null;

/** `gaps` pairs names with counts. */
export function incompleteInWords(gaps) {
  return `incomplete; ${gaps.map(([name, times]) => `${name.replaceAll("_", " ")}: ${count(times)}`).join(", ")}`;
}

export const estimate = (usd, sign = "") =>
  el("span.bound.estimate", { title: `About ${money(usd)} is missing` }, `${sign}~${money(usd)}`);

/** A cost with the size of its gaps, as short as a table's cell needs it. */
export function costInBrief(usd, missing, isWhole) {
  if (!missing) return bounded(money, usd, isWhole);
  if (usd == null) return estimate(missing);
  return el("span.with-missing", bounded(money, usd, false), " ", estimate(missing, "+\u00a0"));
}

export const costOf = (totals) => costInBrief(totals.estimated_cost_usd, totals.missing_cost_usd, totals.complete);

/** A tool's time, which is only an upper bound if the call was inferred. */
export function latency(ms, isInferred) {
  if (!isInferred || ms == null) return duration(ms);
  const title = "No span timed the tool. This is the time from the model's answer to the next request";
  return el("span", { title }, "≤\u00a0", duration(ms));
}

export const tokensOf = (totals, name = "total_tokens") => bounded(count, totals[name], hasAllTokens(totals));

// The server names the gaps that can hide tokens. A missing price, for example, hides none.
const GAPS_HIDING_TOKENS = document.querySelector("meta[name=gaps-hiding-tokens]").content.split(" ");

export function hasAllTokens({ complete, gaps }) {
  if (complete || !gaps) return complete;
  return GAPS_HIDING_TOKENS.every((gap) => !gaps[gap]);
}
