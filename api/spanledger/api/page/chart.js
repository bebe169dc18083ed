// A bar chart of plain elements, so that its text keeps its size at any width.
import { el, sized } from "./dom.js";

const MOST_LABELS = 8;
export const COLOURS = 7;

/**
 * A bar is `{ label, value, part, isBound, remark, href }`: `part` is a portion of `value`, `isBound` marks a lower bound,
 * and `remark` follows the value in the bar's title.
 * Its `series`, `{ name, colour }`, colours all of it. `isMarked` draws the eye to it, for the reason that `markName` gives.
 * A stacked bar has `segments` in place of `part` and `href`. Each is `{ name, colour, value, href }`, and its colour is
 * a number from 0 to 6, or "other".
 * With `pair`, which names them, each bar has a second value `beside` it.
 * A few bars are each labelled; of more, `ends` names the first and the last. `unit` names the vertical axis.
 * A table or a list follows each chart, so it takes no focus.
 */
export function barChart(bars, { format, ends, caption, partName, unit, pair, markName = pair?.mark }) {
  const top = roundUp(bars.reduce((largest, bar) => Math.max(largest, bar.value ?? 0, bar.beside ?? 0), 0));
  const ticks = top ? [top, top / 2, 0] : [];
  const keys = [
    pair ? [el("span.key.first", pair.value), el("span.key.second", pair.beside)] : seriesKeys(bars),
    bars.some((bar) => bar.isMarked) && el("span.key.marked", markName),
    bars.some((bar) => bar.part) && el("span.key.part", partName),
    bars.some((bar) => bar.isBound && bar.value != null) && el("span.key.lower-bound", "lower bound"),
    bars.some((bar) => bar.value == null) && el("span.key.missing", "unknown"),
  ];
  return el(
    "figure.chart",
    unit && el("p.unit", unit),
    el(
      "div.plot",
      { "aria-hidden": "true" },
      el("div.ticks", ticks.map((tick) => el("span", withoutTrailingZeros(format(tick))))),
      el("div.bars", bars.map((bar) => (pair ? pairSlot(bar, top, format, pair) : slot(bar, top, format)))),
      bars.length <= MOST_LABELS
        ? el("div.labels", bars.map((bar) => el("span", bar.label)))
        : el("div.ends", ends.map((end) => el("span", end))),
    ),
    el("figcaption", el("span", caption), keys),
  );
}

function seriesKeys(bars) {
  const shown = bars.flatMap((bar) => bar.series ?? bar.segments?.filter((segment) => segment.value) ?? []);
  const names = Object.fromEntries(shown.map(({ colour, name }) => [colour, name])); // numbers come first, in order
  return Object.entries(names).map(([colour, name]) => el("span.key", { "data-colour": colour }, name));
}

function slot({ label, value, part, segments, series, isBound, isMarked, remark, href }, top, format) {
  const figure = (amount) => (amount == null ? "unknown" : `${isBound ? "at least " : ""}${format(amount)}`);
  const segment = ({ name, colour, value: amount, href: target }) => {
    const attributes = { title: `${label}, ${name}: ${figure(amount)}`, "data-colour": colour };
    return amount > 0 && sized(el("a.segment", { ...attributes, href: target, tabindex: -1 }), amount / value);
  };
  const inside = segments ? segments.map(segment) : sized(el("span.part"), part / value);
  const known = el(isBound ? "span.bar.lower-bound" : "span.bar", { "data-colour": series?.colour }, inside);
  const bar = value == null ? el("span.bar.missing") : (value > 0 || isBound) && sized(known, value / top);
  const title = `${label}: ${figure(value)}${remark ? `, ${remark}` : ""}`;
  return el(slotSelector(href, isMarked), { title, href, tabindex: href && -1 }, bar);
}

const slotSelector = (href, isMarked) => `${href ? "a" : "span"}.slot${isMarked ? ".marked" : ""}`;

function pairSlot({ label, value, beside, isMarked, href }, top, format, names) {
  const figure = (amount) => (amount == null ? "unknown" : format(amount));
  const title = `${label}: ${names.value} ${figure(value)}, ${names.beside} ${figure(beside)}${isMarked ? `; ${names.mark}` : ""}`;
  const bar = (kind, amount) => (amount == null ? el("span.bar.missing") : sized(el(`span.bar.${kind}`), amount / top));
  const selector = `${slotSelector(href, isMarked)}.pair`;
  return el(selector, { title, href, tabindex: href && -1 }, bar("first", value), bar("second", beside));
}

const withoutTrailingZeros = (figure) => figure.replace(/\.0+$|(?<=\.\d\d+?)0+$/, "");

/** Rounds up to a round figure whose half is round too. */
function roundUp(value) {
  if (!value) return 0;
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((step) => step * unit >= value * (1 - 1e-9));
}
