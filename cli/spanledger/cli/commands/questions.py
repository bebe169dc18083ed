"""`usage`, `find`, `task`, `dimensions` and `export`, which answer questions about spend over all runs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from spanledger.cli import options as opt
from spanledger.cli.commands import command
from spanledger.cli.terminal import (
    check_output,
    complain,
    end_with_gate,
    facts,
    harmless,
    one_line,
    opened,
    part_shown,
    say,
    show,
    show_advice,
    show_price_date,
    table,
)
from spanledger.ledger.reports.wording import (
    at_most,
    call_cost_cell,
    cost_cell,
    cost_of,
    count,
    duration,
    money,
    nonzero_flags,
    plural,
    status_name,
    time_of,
    tokens_of,
    when,
)

if TYPE_CHECKING:
    from spanledger.ledger.models import (
        Dimensions,
        Step,
        TaskDetail,
        TaskPage,
        ToolUsage,
        Totals,
        UsageReport,
        UsageRow,
    )
    from spanledger.ledger.reports.spreadsheets import CsvRow

VALUES_SHOWN = 5
STEP_CHARS_SHOWN = 60

_ROLES = {"system": "System", "human": "User", "ai": "Model", "tool": "Tool"}
_COLUMNS: "dict[str, Callable[[UsageRow], str]]" = {
    ">Id": lambda row: row.task_id,  # an id must stay on one line to be copied
    "Started (UTC)": lambda row: when(row.created_at),
    "Run": lambda row: one_line(row.run_id),
    "Task": lambda row: one_line(row.subject_path) or "-",
    "Status": lambda row: status_name(row.status),
    "Code": lambda row: one_line(row.diagnostic_code),
    ">Model calls": lambda row: count(row.llm_step_count),
    ">Tokens": tokens_of,
    ">Duration": lambda row: duration(row.duration_ms),
    ">Cost": cost_cell,
}

AnswerFormat = Annotated[
    Literal["table", "json", "csv"], typer.Option("--format", metavar="FORMAT", help="Print a table, json or csv.")
]


@command()
def usage(
    group_by: Annotated[
        list[str],
        typer.Option(
            "--by", metavar="NAME", help="Group by this dimension, such as day, model or tag:customer. Can be repeated."
        ),
    ] = ["day"],  # noqa: B006
    where: opt.Where = None,
    since: opt.Since = None,
    until: opt.Until = None,
    run: opt.OnlyRun = None,
    top: Annotated[int | None, typer.Option(metavar="N", help="List only the N most expensive groups.")] = None,
    max_cost: opt.MaxCost = None,
    max_missing: opt.MaxMissing = None,
    allow_incomplete: opt.AllowIncomplete = False,
    output_format: AnswerFormat = "table",
    as_json: opt.AsJson = False,
    analytics: opt.AnalyticsUrl = None,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Show spend over all runs, by day, model or any other group.

    `spanledger dimensions` lists the names for --by and --where. A cron job can set a limit with --max-cost.

    Examples:
        spanledger usage --by model --since 7d
        spanledger usage --by tag:customer --where environment=production
        spanledger usage --since 24h --max-cost 200
    """
    from spanledger.ledger import Ledger
    from spanledger.ledger.reports.gates import check_spend, gate_limits

    limits = gate_limits(max_cost=max_cost, max_missing=max_missing, allow_incomplete=allow_incomplete)
    form = "json" if as_json else output_format
    with Ledger(db, analytics=False if limits.are_set else analytics) as ledger:  # a gate must not lag
        found = ledger.usage(
            group_by, where=where, since=since, until=until, run_id=run, top=top, all_groups=form == "csv"
        )
    _show_answer(found, form)
    end_with_gate(check_spend(found, limits), has_body=form != "table")


@command()
def find(
    where: opt.Where = None,
    since: opt.Since = None,
    until: opt.Until = None,
    run: opt.OnlyRun = None,
    finding: Annotated[
        str | None, typer.Option(metavar="ID", help="Only the tasks that show this finding of `spanledger savings`.")
    ] = None,
    sort: Annotated[
        Literal["estimated_cost_usd", "total_tokens", "duration_ms"] | None,
        typer.Option(metavar="FIELD", help="Put the largest estimated_cost_usd, total_tokens or duration_ms first."),
    ] = None,
    matching: Annotated[
        bool, typer.Option("--matching", help="Count only each task's calls that match, and show their total.")
    ] = False,
    limit: opt.PageSize = 100,
    offset: opt.PageStart = 0,
    output_format: AnswerFormat = "table",
    as_json: opt.AsJson = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """List the tasks that match some filters.

    It takes the filters of `spanledger usage`, and so finds the tasks behind a figure. Without --sort, tasks come in
    the order in which they began.

    Examples:
        spanledger find --where status=failed --since 24h
        spanledger find --where subject=src/app.py --since 2026-12
        spanledger find --run nightly-42 --sort estimated_cost_usd --limit 10
    """
    from spanledger.ledger import Ledger

    with Ledger(db) as ledger:
        found = ledger.tasks(
            where=where,
            since=since,
            until=until,
            run_id=run,
            finding=finding,
            sort=sort,
            matching=matching,
            limit=limit,
            offset=offset,
        )
    _show_answer(found, "json" if as_json else output_format)


@command()
def task(
    task_id: Annotated[str, opt.argument("ID")],
    as_json: opt.AsJson = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Show one task, with its steps, calls and tools.

    ID is the task's id, which `spanledger find` lists.

    Examples:
        spanledger task 4bf92f3577b34da6a3ce929d0e0e4736
    """
    from spanledger.ledger import Ledger

    with Ledger(db) as ledger:
        show(ledger.task(task_id), _show_task, as_json=as_json)


@command()
def dimensions(as_json: opt.AsJson = False, db: opt.Db = opt.DEFAULT_DB) -> None:
    """List the names that you can group and filter by.

    Each comes with its commonest values in this ledger.

    Examples:
        spanledger dimensions
    """
    from spanledger.ledger import Ledger

    with Ledger(db) as ledger:
        show(ledger.dimensions(), _show_dimensions, as_json=as_json)


@command()
def export(
    what: Annotated[Literal["tasks", "calls"], opt.argument("[tasks|calls]")] = "tasks",
    where: opt.Where = None,
    run: opt.OnlyRun = None,
    since: opt.Since = None,
    until: opt.Until = None,
    file_format: Annotated[
        Literal["csv", "jsonl"] | None,
        typer.Option(
            "--format",
            metavar="FORMAT",
            help="csv or jsonl. By default csv, unless the output ends in .jsonl or .ndjson.",
        ),
    ] = None,
    steps: Annotated[bool, typer.Option("--steps", help="Include each task's messages.")] = False,
    output: opt.Output = None,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Write tasks or calls as CSV or JSON Lines.

    It writes tasks unless you ask for calls. Export calls to add up a period, since a task can have calls in two.

    Examples:
        spanledger export --run nightly-42 -o tasks.csv
        spanledger export calls --since 2026-12-01 --format jsonl
    """
    from spanledger.ledger import Ledger

    check_output(output, db)
    as_lines = file_format == "jsonl" or (
        not file_format and output is not None and output.suffix in (".jsonl", ".ndjson")
    )
    with Ledger(db) as ledger:
        records = ledger.export(what, where=where, run_id=run, since=since, until=until, steps=steps)
        _write_records(records, output, what=what, steps=steps, as_lines=as_lines)


def _show_answer(answer: "UsageReport | TaskPage", form: str) -> None:
    """Prints an answer in the chosen format. Hints go to standard error, so that they are seen beside a file too."""
    from spanledger.ledger.models import TaskPage, UsageReport
    from spanledger.ledger.reports.spreadsheets import answer_rows

    if form == "csv":
        _write_csv(answer_rows(answer, answer.items))
        if isinstance(answer, TaskPage) and len(answer.items) < answer.task_count:
            complain(f"These are {len(answer.items):,} of {answer.task_count:,} tasks. See --limit and --offset.")
        if isinstance(answer, UsageReport) and not answer.total.complete:  # a run's own gaps are in no row
            complain(f"Incomplete: spend may be missing ({nonzero_flags(answer.total.gaps)}).")
    elif isinstance(answer, TaskPage):
        show(answer, _show_tasks, as_json=form == "json")
    else:
        show(answer, _show_usage, as_json=form == "json")
    if isinstance(answer, UsageReport) and answer.lag_seconds:
        complain(
            f"ClickHouse gave this answer, which may lack the last {math.ceil(answer.lag_seconds):,} s of changes."
        )
    for hint in answer.hints:
        complain(hint)


def _show_usage(report: "UsageReport") -> None:
    if not report.items:
        say("There is no usage in this range.")
        if report.advice:
            show_advice(report.advice)
        return
    by_tool = "tool" in report.dimensions

    def figures(totals: "Totals") -> tuple[str, ...]:
        return (*[count(totals.tool_call_count)] * by_tool, *_figures(totals))

    rows = [
        (*starmap(_value_name, group.keys.items()), count(group.task_count), *figures(group)) for group in report.items
    ]
    cut = f": {len(rows):,} of {report.group_count:,} groups" if report.rest else ""
    names = [one_line(name) for name in report.dimensions]
    sums = {"The rest": report.rest, "Total": report.total}
    table(
        f"Usage by {', '.join(names)}{cut}",
        (*names, ">Tasks", *[">Tool calls"] * by_tool, ">Model calls", ">Input", ">Of it cached", ">Output", ">Cost"),
        [*rows, *((label, *[""] * len(names), *figures(totals)) for label, totals in sums.items() if totals)],
    )
    if by_tool:
        say("A tool's cost here is that of its own model calls. `spanledger tools` shows what its results cost.", "dim")
    if report.total.missing_cost_usd:
        say(f"\nThe total is {cost_of(report.total)}.")
    show_advice(report.advice)
    show_price_date(report.prices_as_of)


def _value_name(dimension: str, value: str | None) -> str:
    return one_line(value or f"(no {dimension.removeprefix('tag:').replace('_', ' ')})")


def _figures(totals: "Totals") -> tuple[str, ...]:
    tokens = (tokens_of(totals, name) for name in ("total_input_tokens", "cached_input_tokens", "total_output_tokens"))
    return (count(totals.llm_step_count), *tokens, cost_cell(totals))


def _show_dimensions(dimensions: "Dimensions") -> None:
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


def task_table(title: str, headers: Sequence[str], rows: "Iterable[UsageRow]") -> None:
    """Prints the columns that `headers` name. Without an Id column, a task that has no subject shows its id."""
    cells = _COLUMNS if ">Id" in headers else _COLUMNS | {"Task": _subject_or_id}
    table(title, headers, ([cells[header](row) for header in headers] for row in rows))


def _subject_or_id(row: "UsageRow") -> str:
    return one_line(row.subject_path) or row.task_id


def _show_tasks(page: "TaskPage") -> None:
    tasks, part = plural(page.task_count, "task"), part_shown(page.offset, len(page.items), page.task_count)
    if not page.items:
        say(f"There is no such page: {tasks} in all." if page.task_count else "No task matches.")
    headers = (">Id", "Started (UTC)", "Run", "Task", "Status")
    rows = [
        [*(_COLUMNS[header](row) for header in headers), *(cost_cell(one) for one in (row, row.whole) if one)]
        for row in page.items
    ]
    costs = (">Cost", ">Whole task") if any(row.whole for row in page.items) else (">Cost",)
    table(f"Tasks{part}" if part else tasks, (*headers, *costs), rows)
    if page.total and page.items:
        say(f"\nThe calls that match cost {cost_of(page.total)} in all.")


def _show_task(task: "TaskDetail") -> None:
    say(f"Task {task.task_id}: {status_name(task.status)}", "bold")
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
        ("Started", f"{when(task.created_at)} UTC"),
        ("Duration", duration(task.duration_ms)),
        ("Tokens", f"{tokens_of(task, 'total_input_tokens')} in, {tokens_of(task, 'total_output_tokens')} out"),
        ("Cost", cost_of(task)),
    )
    _show_steps(task)
    tool_table("Tools", task.tools)
    if task.tools:
        say("* An estimate of the model input that the tool's results make up.", "dim")
    table(
        "Calls",
        (
            ">#",
            "Model or tool",
            "Status",
            ">Input",
            ">Of it cached",
            ">Output",
            ">Duration",
            ">Cost",
            "Gaps and caveats",
        ),
        (
            (
                str(call.call_index),
                one_line(call.model_name or call.tool_name) or "unknown",
                status_name(call.status),
                *(
                    count(tokens) if call.type == "model" else ""
                    for tokens in (call.input_tokens, call.cached_input_tokens, call.output_tokens)
                ),
                time_of(call),
                call_cost_cell(call) if call.type == "model" else "",
                ", ".join(call.lacks),
            )
            for call in task.calls
        ),
    )
    show_advice(task.advice)
    show_price_date(task.prices_as_of)
    for hint in task.hints:
        say(hint)


def _show_steps(task: "TaskDetail") -> None:
    rows = [
        (
            f"{'! ' * (step.step_index in task.step_findings)}{number}",
            _ROLES[step.role],
            *_described(step, task.step_chars.get(step.step_index)),
        )
        for number, step in enumerate(task.steps or [], 1)
    ]
    headers = (">#", "Role", "Model or tool", ">Size", "Text")[: 5 if any(row[-1] for row in rows) else 4]
    table("Steps", headers, (row[: len(headers)] for row in rows))
    marked: dict[str, list[str]] = {}
    for number, step in enumerate(task.steps or [], 1):
        for finding in task.step_findings.get(step.step_index, ()):
            marked.setdefault(finding.description, []).append(str(number))
    for description, numbers in marked.items():
        say(
            f"! Step{'s' * (len(numbers) > 1)} {one_line(', '.join(numbers), 60)}: {one_line(description, 600)}",
            "yellow",
        )


def _described(step: "Step", chars: int | None) -> tuple[str, str, str]:
    """A step's model or tool, its size, and the start of its text."""
    size = count(chars) if chars is None else plural(chars, "character")
    if step.role == "ai":
        tokens = f"{count(step.input_tokens)} in, {count(step.output_tokens)} out"
        return one_line(step.model_name), tokens, one_line(step.content, STEP_CHARS_SHOWN)
    if step.role == "tool":
        return one_line(step.name), size, one_line(step.content_preview, STEP_CHARS_SHOWN)
    return "", size, one_line(step.content, STEP_CHARS_SHOWN)


def tool_table(title: str, tools: "Iterable[ToolUsage]") -> None:
    table(
        title,
        ("Tool", ">Calls", ">Errors", ">Mean latency", ">p95", ">Added*", ">Result tokens*", ">Result cost*"),
        (
            (
                one_line(tool.name) or "unknown",
                *map(count, (tool.call_count, tool.error_count)),
                *(
                    at_most(duration(ms), exact=not tool.inferred_count)
                    for ms in (tool.avg_latency_ms, tool.p95_latency_ms)
                ),
                *map(count, (tool.estimated_result_tokens, tool.estimated_input_tokens)),
                money(tool.estimated_cost_usd),
            )
            for tool in tools
        ),
    )


def _write_records(
    records: Iterator[dict[str, Any]], output: Path | None, *, what: str, steps: bool, as_lines: bool
) -> None:
    # Reading the first record checks the parameters, which must happen before a file is overwritten.
    import json

    from spanledger.ledger.reports.spreadsheets import record_rows
    from spanledger.ledger.reports.tasks import EXPORTED_TOO

    checked = chain(list(islice(records, 1)), records)
    if not as_lines:
        _write_csv(record_rows(checked, what, steps=steps, more=EXPORTED_TOO[what]), output)
        return
    with opened(output, "utf-8") as file:
        file.writelines(f"{json.dumps(record)}\n" for record in checked)


def _write_csv(rows: "Iterable[CsvRow]", output: Path | None = None) -> None:
    # Excel reads a file as UTF-8 only if it has a byte order mark.
    import csv

    with opened(output, "utf-8-sig" if output else "utf-8") as file:
        if file.isatty():
            rows = ([harmless(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
        csv.writer(file).writerows(rows)
