"""The answers to questions: spend over all runs, a list of tasks, and one task."""

from collections.abc import Callable, Iterable, Sequence
from math import ceil

from spanledger.cli.output.records import write_csv
from spanledger.cli.output.terminal import complain, facts, one_line, part_shown, say, show, show_advice, table
from spanledger.ledger.models import Dimensions, TaskDetail, TaskPage, Totals, UsageReport, UsageRow
from spanledger.ledger.reports.spreadsheets import answer_rows
from spanledger.ledger.reports.wording import cost_of, count, duration, money, plural, tokens_of, when

VALUES_SHOWN = 5

_COLUMNS: dict[str, Callable[[UsageRow], str]] = {
    ">Task": lambda row: row.task_id,  # an id must stay on one line to be copied
    "Began (UTC)": lambda row: when(row.created_at),
    "Run": lambda row: one_line(row.run_id),
    "Subject": lambda row: one_line(row.subject_path) or "-",
    "Status": lambda row: row.status,
    "Code": lambda row: one_line(row.diagnostic_code),
    ">Steps": lambda row: count(row.llm_step_count),
    ">Tokens": tokens_of,
    ">Time": lambda row: duration(row.duration_ms),
    ">Cost": cost_of,
}


def show_answer(answer: UsageReport | TaskPage, form: str) -> None:
    """Hints go to standard error, so that they are seen beside a file too."""
    if form == "csv":
        write_csv(answer_rows(answer))
        if isinstance(answer, TaskPage) and len(answer.items) < answer.task_count:
            complain(f"These are {len(answer.items):,} of {answer.task_count:,} tasks. See --limit and --offset.")
    elif isinstance(answer, TaskPage):
        show(answer, _show_tasks, as_json=form == "json")
    else:
        show(answer, _show_usage, as_json=form == "json")
    if isinstance(answer, UsageReport) and answer.lag_seconds:
        complain(f"ClickHouse gave this answer, which may lack the last {ceil(answer.lag_seconds):,} s of changes.")
    for hint in answer.hints:
        complain(hint)


def _show_usage(report: UsageReport) -> None:
    if not report.items:
        say("There is no usage in this range.")
        if report.advice:
            show_advice(report.advice)
        return
    rows = [
        (*(one_line(key) or "(none)" for key in group.keys.values()), count(group.task_count), *_figures(group))
        for group in report.items
    ]
    cut = "" if len(rows) == report.group_count else f": {len(rows):,} of {report.group_count:,} groups"
    names = [one_line(name) for name in report.dimensions]
    table(
        f"Usage by {', '.join(names)}{cut}",
        (*names, ">Tasks", ">Calls", ">Input", ">Cached", ">Output", ">Cost"),
        [*rows, ("Total", *[""] * len(names), *_figures(report.total))],
    )
    show_advice(report.advice)


def _figures(totals: Totals) -> tuple[str, ...]:
    tokens = (tokens_of(totals, name) for name in ("total_input_tokens", "cached_input_tokens", "total_output_tokens"))
    return (count(totals.llm_step_count), *tokens, cost_of(totals))


def show_dimensions(dimensions: Dimensions) -> None:
    table(
        "Dimensions, for --by and --where",
        ("Name", ">Values", "The commonest"),
        (
            (
                one_line(one.name),
                "" if one.value_count is None else count(one.value_count),
                ", ".join(one_line(value, 40) for value in one.values[:VALUES_SHOWN]),
            )
            for one in dimensions.items
        ),
    )


def task_table(title: str, headers: Sequence[str], rows: Iterable[UsageRow]) -> None:
    cells = _COLUMNS if ">Task" in headers else _COLUMNS | {"Subject": _subject_or_id}
    table(title, headers, ([cells[header](row) for header in headers] for row in rows))


def _subject_or_id(row: UsageRow) -> str:
    return one_line(row.subject_path) or row.task_id


def _show_tasks(page: TaskPage) -> None:
    tasks, part = plural(page.task_count, "task"), part_shown(page.offset, len(page.items), page.task_count)
    if not page.items:
        say(f"There is no such page: {tasks} in all." if page.task_count else "No task matches.")
    headers = (">Task", "Began (UTC)", "Run", "Subject", "Status", ">Cost")
    task_table(f"Tasks{part}" if part else tasks, headers, page.items)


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
        ("Tokens", f"{tokens_of(task, 'total_input_tokens')} in, {tokens_of(task, 'total_output_tokens')} out"),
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
