"""The commands that ask about spend over all runs."""

from functools import partial
from typing import Annotated, Literal

import typer

from spanledger.cli.commands import options as opt

Format = Annotated[Literal["table", "json", "csv"], typer.Option("--format", help="--json is short for --format json.")]


def usage(
    group_by: Annotated[
        list[str],
        typer.Option(
            "--by",
            "--group-by",
            metavar="NAME",
            help="A dimension such as day, model or tag:customer. Can be repeated. `spanledger dimensions` lists them.",
        ),
    ] = ["day"],  # noqa: B006
    where: opt.Where = None,
    since: opt.Since = None,
    until: opt.Until = None,
    run: opt.OnlyRun = None,
    top: Annotated[int | None, typer.Option(metavar="N", help="Only the most expensive groups.")] = None,
    max_cost: opt.MaxCost = None,
    allow_incomplete: opt.AllowIncomplete = False,
    output_format: Format = "table",
    as_json: opt.AsJson = False,
    analytics: opt.Analytics = None,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Spend over all runs, in any grouping; with a limit, a check for cron."""
    from spanledger.cli.output import comparison
    from spanledger.cli.output.usage import show_answer
    from spanledger.ledger import Ledger
    from spanledger.ledger.reports.gates import Limits, check_spend
    from spanledger.ledger.reports.parameters import dollars
    from spanledger.ledger.reports.usage import all_groups

    limits, form = Limits(dollars(max_cost, "--max-cost"), allow_incomplete), "json" if as_json else output_format
    with Ledger(db, analytics=analytics if max_cost is None else False) as ledger:  # a gate must not lag
        ask = partial(ledger.usage, group_by, where=where, since=since, until=until, run_id=run)
        found = all_groups(ask) if form == "csv" and top is None else ask(top=top)
    show_answer(found, form)
    comparison.end_with_gate(check_spend(found, limits), has_body=form != "table")


def find(
    where: opt.Where = None,
    since: opt.Since = None,
    until: opt.Until = None,
    run: opt.OnlyRun = None,
    sort: Annotated[
        Literal["estimated_cost_usd", "total_tokens", "duration_ms"] | None,
        typer.Option(help="Largest first. By default tasks come as they began."),
    ] = None,
    limit: opt.Limit = 100,
    offset: opt.Offset = 0,
    output_format: Format = "table",
    as_json: opt.AsJson = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """List the tasks behind any figure."""
    from spanledger.cli.output.usage import show_answer
    from spanledger.ledger import Ledger

    with Ledger(db) as ledger:
        found = ledger.tasks(where=where, since=since, until=until, run_id=run, sort=sort, limit=limit, offset=offset)
    show_answer(found, "json" if as_json else output_format)


def task(
    task_id: Annotated[str, typer.Argument(metavar="ID", help="As `spanledger find` shows it.")],
    as_json: opt.AsJson = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """One task, with each of its calls."""
    from spanledger.cli.output import tasks, terminal
    from spanledger.ledger import Ledger

    with Ledger(db) as ledger:
        terminal.show(ledger.task(task_id), tasks.show_task, as_json=as_json)


def dimensions(as_json: opt.AsJson = False, db: opt.Db = opt.DEFAULT_DB) -> None:
    """What there is to group and filter by."""
    from spanledger.cli.output import terminal
    from spanledger.cli.output.usage import show_dimensions
    from spanledger.ledger import Ledger

    with Ledger(db) as ledger:
        terminal.show(ledger.dimensions(), show_dimensions, as_json=as_json)
