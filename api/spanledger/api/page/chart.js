// A bar chart of plain elements, so that its text keeps its size at any width.
import { el, sized } from "./dom.js";

const MOST_LABELS = 6;

/**
 * A bar is `{ label, value, part, isBound, href }`: `part` is a portion of `value`, and `isBound` marks a lower bound.
 * A few bars are each labelled; of more, `ends` names the first and the last.
 * The same figures follow each chart as text, so it takes no focus.
 */
export function barChart(bars, { format, ends, caption, partName }) {
  const top = roundUp(bars.reduce((largest, bar) => Math.max(largest, bar.value ?? 0), 0));
  const ticks = top ? [top, top / 2, 0] : [];
  const keys = [
    bars.some((bar) => bar.part) && el("span.key.part", partName),
    bars.some((bar) => bar.isBound && bar.value != null) && el("span.key.lower-bound", "lower bound"),
    bars.some((bar) => bar.value == null) && el("span.key.missing", "unknown"),
  ];
  return el(
    "figure.chart",
    el(
      "div.plot",
      { "aria-hidden": "true" },
      el("div.ticks", ticks.map((tick) => el("span", format(tick)))),
      el("div.bars", bars.map((bar) => slot(bar, top, format))),
      bars.length <= MOST_LABELS
        ? el("div.labels", bars.map((bar) => el("span", bar.label)))
        : el("div.ends", ends.map((end) => el("span", end))),
    ),
    el("figcaption", el("span", caption), keys),
  );
}

function slot({ label, value, part, isBound, href }, top, format) {
  const figure = value == null ? "unknown" : `${isBound ? "at least " : ""}${format(value)}`;
  const bar =
    value == null
      ? el("span.bar.missing")
      : sized(el(isBound ? "span.bar.lower-bound" : "span.bar", sized(el("span.part"), part / value)), value / top);
  return el(href ? "a.slot" : "span.slot", { title: `${label}: ${figure}`, href, tabindex: href && -1 }, bar);
}

/** To a figure that is round, and whose half is too. */
function roundUp(value) {
  if (!value) return 0;
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((step) => step * unit >= value * (1 - 1e-9));
}
