"""Spend over all runs."""

from math import ceil

from spanledger.cli.output.records import write_csv
from spanledger.cli.output.tasks import show_tasks
from spanledger.cli.output.terminal import (
    complain,
    one_line,
    say,
    show,
    show_advice,
    table,
)
from spanledger.ledger.models import Dimensions, TaskPage, Totals, UsageReport
from spanledger.ledger.reports.spreadsheets import answer_rows
from spanledger.ledger.reports.wording import (
    cost_of,
    count,
    tokens_of,
)

VALUES_SHOWN = 5


def show_answer(answer: UsageReport | TaskPage, form: str) -> None:
    """Hints go to standard error, so that they are seen beside a file too."""
    if form == "csv":
        write_csv(answer_rows(answer))
        if isinstance(answer, TaskPage) and len(answer.items) < answer.task_count:
            complain(f"These are {len(answer.items):,} of {answer.task_count:,} tasks. See --limit and --offset.")
    elif isinstance(answer, TaskPage):
        show(answer, show_tasks, as_json=form == "json")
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
