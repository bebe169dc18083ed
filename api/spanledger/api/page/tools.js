// The tools of a run or a task, and what their results cost as model input.
import { bounded, count, hasAllTokens, latency, money, text } from "./format.js";
import { note, section } from "./layout.js";
import { measured, name, number, table } from "./table.js";

export function toolsSection(totals, { items, method }) {
  const columns = [
    name("Tool", (tool) => text(tool.name)),
    measured("Result cost (estimate)", items, "estimated_cost_usd", (tool) =>
      bounded(money, tool.estimated_cost_usd, totals.complete),
    ),
    number("Result tokens (estimate)", (tool) => bounded(count, tool.estimated_input_tokens, hasAllTokens(totals))),
    number("Calls", (tool) => count(tool.call_count)),
    number("Errors", (tool) => count(tool.error_count)),
    number("Mean latency", (tool) => latency(tool.avg_latency_ms, tool.inferred_count)),
    number("p95", (tool) => latency(tool.p95_latency_ms, tool.inferred_count)),
  ];
  return section("tools", "Tools", table("Tools", columns, items, "No tool was called."), items.length > 0 && note(method));
}
