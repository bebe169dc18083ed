"""What tools cost."""

from spanledger.cli.output.terminal import one_line, say, table
from spanledger.ledger.models import ToolReport
from spanledger.ledger.reports.wording import count, duration, money


def show_tools(report: ToolReport) -> None:
    if not report.items:
        say(f"The run {report.run_id!r} has no tool calls.")
        return
    table(
        f"Tools of run {one_line(report.run_id)}",
        ("Tool", ">Calls", ">Errors", ">Mean", ">p95", ">Added*", ">All sent*", ">Cost*"),
        (
            (
                one_line(tool.name) or "unknown",
                *map(count, (tool.call_count, tool.error_count)),
                *map(duration, (tool.avg_latency_ms, tool.p95_latency_ms)),
                *map(count, (tool.estimated_result_tokens, tool.estimated_input_tokens)),
                money(tool.estimated_cost_usd),
            )
            for tool in report.items
        ),
    )
    say()
    say(f"* Input tokens due to the tool's results. {report.method}", "dim")
    if not report.complete:
        say("The run is incomplete; `spanledger report` says what is missing.", "yellow")
