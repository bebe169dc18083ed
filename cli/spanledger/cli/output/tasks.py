"""A list of tasks, and one task."""

from spanledger.cli.output.runs import cost_of
from spanledger.cli.output.terminal import (
    count,
    duration,
    facts,
    money,
    one_line,
    plural,
    say,
    show_advice,
    table,
    when,
)
from spanledger.ledger.models import TaskDetail, TaskPage


def show_tasks(page: TaskPage) -> None:
    if not page.items:
        say(
            f"There is no such page: {plural(page.task_count, 'task')} in all."
            if page.task_count
            else "No task matches."
        )
        return
    shown = f"Tasks {page.offset + 1:,} to {page.offset + len(page.items):,} of {page.task_count:,} (see --offset)"
    table(
        plural(page.task_count, "task") if len(page.items) == page.task_count else shown,
        (">Task", "Began (UTC)", "Run", "Subject", "Status", ">Cost"),  # an id must stay on one line to be copied
        (
            (
                row.task_id,
                when(row.created_at),
                one_line(row.run_id),
                one_line(row.subject_path),
                row.status,
                cost_of(row),
            )
            for row in page.items
        ),
    )


def show_task(task: TaskDetail) -> None:
    say(f"Task {task.task_id}: {task.status}", "bold")
    described = {
        "Subject": task.subject_path,
        "Run": task.run_id,
        "Session": task.session_id,
        "User": task.user,
        "Service": task.service,
        "Environment": task.environment,
        "Tags": ", ".join(f"{name}={value}" for name, value in task.tags.items()),
        "Error": ": ".join(filter(None, (task.error_type, task.error_message))),
        "Skipped": task.skip_reason,
        "Trace": task.trace_url or task.trace_id,
    }
    facts(
        *((name, one_line(text, 2_000)) for name, text in described.items() if text),
        ("Began", f"{when(task.created_at)} UTC"),
        ("Took", duration(task.duration_ms)),
        ("Tokens", f"{count(task.total_input_tokens)} in, {count(task.total_output_tokens)} out"),
        ("Cost", cost_of(task)),
    )
    table(
        "Calls",
        (">#", "Model or tool", "Status", ">Input", ">Cached", ">Output", ">Time", ">Cost", "Lacks"),
        (
            (
                str(call.call_index),
                one_line(call.model_name or call.tool_name) or "unknown",
                call.status,
                *(
                    count(tokens) if call.type == "model" else ""
                    for tokens in (call.input_tokens, call.cached_input_tokens, call.output_tokens)
                ),
                duration(call.elapsed_ms if call.type == "model" else call.tool_latency_ms),
                money(call.estimated_cost_usd) if call.type == "model" else "",
                ", ".join(call.lacks),
            )
            for call in task.calls
        ),
    )
    show_advice(task.advice)
    for hint in task.hints:
        say(hint)
