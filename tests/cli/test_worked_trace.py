"""docs/start/concepts.md tells the truth about examples/worked_trace.jsonl."""

import re
from pathlib import Path

import pytest

from spanledger.ledger import Ledger

PROJECT = Path(__file__).parents[2]
TRACE = PROJECT / "examples/worked_trace.jsonl"
PAGE = (PROJECT / "docs/start/concepts.md").read_text(encoding="utf-8")

# From the list prices, in dollars per million tokens.
CLAUDE_USD = (1000 * 3 + 100 * 15) / 1e6
GPT_USD = (1200 * 0.25 + 50 * 2) / 1e6


def table(first_column):
    (rows,) = re.findall(rf"^\| {first_column} \|.*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    return [[cell.strip().replace("`", "") for cell in row.split("|")[1:-1]] for row in rows.splitlines()]


def raised(flags):
    return {name: count for name, count in flags if count}


def assert_page_states(flags):
    assert [name for name, count in flags.items() if f"`{name}` is {count}" not in PAGE] == []


def test_the_report_calls_and_steps(cli, database):
    assert cli("import", TRACE).status == 0
    (quoted,) = re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)
    printed = [line.rstrip() for line in cli("report", "support-eval").out.splitlines()]
    assert [line for line in quoted.splitlines() if line not in printed] == []

    with Ledger(database) as ledger:
        (row,) = ledger.run_usage("support-eval").items
        task = ledger.task(row.task_id)
    assert (task.session_id, task.subject_path, task.complete) == ("chat-7", "order-1042", False)
    assert (task.total_input_tokens, task.total_output_tokens, task.llm_step_count) == (1000 + 1200, 100 + 50, 3)
    assert task.estimated_cost_usd == pytest.approx(CLAUDE_USD + GPT_USD)
    assert (raised(task.gaps), raised(task.caveats)) == ({"calls_without_usage": 1}, {"calls_without_cache_detail": 1})
    assert_page_states(raised(task.gaps) | raised(task.caveats))

    costs = [CLAUDE_USD, 0, GPT_USD, None]
    assert [call.estimated_cost_usd for call in task.calls] == pytest.approx(costs)
    assert [(name, spans, cost) for name, spans, _, cost in table("call")] == [
        (
            call.model_name or call.tool_name,
            ", ".join(span.span_id[0].upper() for span in call.spans),
            "unknown" if cost is None else f"${cost:g}",
        )
        for call, cost in zip(task.calls, costs, strict=True)
    ]

    def content(step):
        if step.role == "tool":
            return step.content_preview
        return step.content or f"a request for the tool {step.tool_calls[0].name}"

    assert table("step") == [[str(step.step_index), step.role, content(step)] for step in task.steps]


def test_settling_again_when_the_root_arrives(cli, database, tmp_path):
    first_five = tmp_path / "first_five.jsonl"
    first_five.write_text("".join(TRACE.read_text().splitlines(keepends=True)[:5]))
    assert cli("import", first_five).status == 0
    with Ledger(database) as ledger:
        before = ledger.run_summary("support-eval")
        assert cli("import", TRACE).status == 0
        after = ledger.run_summary("support-eval")
    assert raised(before.gaps) == {"calls_without_usage": 1, "open_tasks": 1, "calls_without_parent": 4}
    assert_page_states(raised(before.gaps))
    assert (after.task_count, after.total_tokens, raised(after.gaps)) == (1, 2350, {"calls_without_usage": 1})
