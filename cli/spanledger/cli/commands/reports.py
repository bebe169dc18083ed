"""The commands that only read: they ask the ledger, and show its answer."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from spanledger.cli.commands import options as opt

Format = Annotated[Literal["table", "json", "csv"], typer.Option("--format", help="--json is short for --format json.")]


def report(
    run: opt.LatestRun = None,
    session: Annotated[str | None, typer.Option(metavar="ID", help="Report on a session instead.")] = None,
    max_cost: opt.MaxCost = None,
    allow_incomplete: opt.AllowIncomplete = False,
    limit: opt.Limit = 100,
    offset: opt.Offset = 0,
    as_json: opt.AsJson = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """What a run or a session cost, and what is missing from that."""
    from spanledger.cli.output import comparison, reports, terminal
    from spanledger.ledger import BadInput, Ledger
    from spanledger.ledger.reports.compare import GateLimits, check_gate
    from spanledger.ledger.reports.parameters import dollars

    if run is not None and session is not None:
        raise BadInput("Name a run or a session, not both.")
    limits = GateLimits(dollars(max_cost, "--max-cost"), allow_incomplete)
    with Ledger(db) as ledger:
        if session is None:
            summary = ledger.run_summary(run)
            terminal.show(summary, partial(reports.show_run, ledger), as_json=as_json)
            gate = check_gate(summary.run_id, summary, limits)
        else:
            found = ledger.session_usage(session, limit=limit, offset=offset)
            terminal.show(found, reports.show_session, as_json=as_json)
            gate = check_gate(session, found.session, limits)
    comparison.end_with_gate(gate, has_body=as_json)


def failures(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="By default all.", show_default=False)] = None,
    reason: Annotated[
        str | None, typer.Option(metavar="ID", help="Only the tasks that failed for this reason.")
    ] = None,
    limit: opt.Limit = 100,
    offset: opt.Offset = 0,
    as_json: opt.AsJson = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Why tasks failed, and what the failures cost."""
    from spanledger.cli.output import reports, terminal
    from spanledger.ledger import Ledger

    with Ledger(db) as ledger:
        found = ledger.failures(run, reason=reason, limit=limit, offset=offset)
    terminal.show(found, reports.show_failures, as_json=as_json)


def tools(run: opt.LatestRun = None, as_json: opt.AsJson = False, db: opt.Db = opt.DEFAULT_DB) -> None:
    """Each tool's calls, errors and latency, and what its results cost."""
    from spanledger.cli.output import reports, terminal
    from spanledger.ledger import Ledger

    with Ledger(db) as ledger:
        terminal.show(ledger.tools(run), reports.show_tools, as_json=as_json)


def compare(
    a: Annotated[str, typer.Argument(help="The baseline: a run or a session.")],
    b: Annotated[str, typer.Argument(help="The one to judge.")],
    sessions: Annotated[
        bool, typer.Option("--sessions", help="The ids are sessions', even if runs share them.")
    ] = False,
    max_increase: Annotated[
        str | None,
        typer.Option(metavar="PERCENT", help="Exit with status 1 if the total cost rose by more, as in 10%."),
    ] = None,
    max_cost: opt.MaxCost = None,
    allow_incomplete: opt.AllowIncomplete = False,
    top: Annotated[int, typer.Option(metavar="N", help="How many changed, new and removed subjects to name.")] = 20,
    as_markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    as_json: opt.AsJson = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Two runs or sessions side by side; with a limit, a gate for CI."""
    from spanledger.cli.output import comparison, terminal
    from spanledger.ledger import BadInput, Ledger

    if as_json and as_markdown:
        raise BadInput("Choose --json or --markdown, not both.")
    with Ledger(db) as ledger:
        found = ledger.compare(
            a,
            b,
            kind="sessions" if sessions else None,
            max_increase=max_increase,
            max_cost=max_cost,
            allow_incomplete=allow_incomplete,
            top=top,
        )
    terminal.show(found, comparison.show_as_markdown if as_markdown else comparison.show_comparison, as_json=as_json)
    comparison.end_with_gate(found.gate, has_body=as_json or as_markdown)


def usage(
    group_by: Annotated[
        list[str],
        typer.Option(
            "--by",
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
    from spanledger.cli.output import comparison, questions
    from spanledger.ledger import Ledger
    from spanledger.ledger.reports.compare import GateLimits, check_spend
    from spanledger.ledger.reports.parameters import dollars
    from spanledger.ledger.reports.usage import all_groups

    limits, form = GateLimits(dollars(max_cost, "--max-cost"), allow_incomplete), "json" if as_json else output_format
    with Ledger(db, analytics=analytics if max_cost is None else False) as ledger:  # a gate must not lag
        ask = partial(ledger.usage, group_by, where=where, since=since, until=until, run_id=run)
        found = all_groups(ask) if form == "csv" and top is None else ask(top=top)
    questions.show_answer(found, form)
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
    from spanledger.cli.output.questions import show_answer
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
    from spanledger.cli.output import questions, terminal
    from spanledger.ledger import Ledger

    with Ledger(db) as ledger:
        terminal.show(ledger.task(task_id), questions.show_task, as_json=as_json)


def dimensions(as_json: opt.AsJson = False, db: opt.Db = opt.DEFAULT_DB) -> None:
    """What there is to group and filter by."""
    from spanledger.cli.output import questions, terminal
    from spanledger.ledger import Ledger

    with Ledger(db) as ledger:
        terminal.show(ledger.dimensions(), questions.show_dimensions, as_json=as_json)


def reconcile(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="Usage and cost exports, as CSV or JSON.", show_default=False),
    ] = None,
    fetch: Annotated[
        str | None,
        typer.Option(metavar="PROVIDER", help="Ask openai, anthropic or openrouter, with an admin key. Needs --since."),
    ] = None,
    base_url: Annotated[str | None, typer.Option(metavar="URL", help="The address of that provider's API.")] = None,
    since: opt.Since = None,
    until: opt.Until = None,
    where: opt.Where = None,
    project: Annotated[list[str] | None, typer.Option(metavar="ID|NAME", help="Only this OpenAI project.")] = None,
    workspace: Annotated[list[str] | None, typer.Option(metavar="ID|NAME", help="Only this workspace.")] = None,
    key: Annotated[list[str] | None, typer.Option(metavar="ID|NAME", help="Only this API key's usage.")] = None,
    tolerance: Annotated[str, typer.Option(metavar="PERCENT", help="How far a row may be off.")] = "1%",
    every_row: Annotated[bool, typer.Option("--all", help="List the rows that agree too.")] = False,
    as_json: opt.AsJson = False,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Hold the ledger against the provider's bill. Exit with status 1 if they differ."""
    from spanledger.cli.output import terminal
    from spanledger.cli.output.reconciliation import show_reconciliation
    from spanledger.ledger import Ledger

    with Ledger(db) as ledger:
        found = ledger.reconcile(
            files or [],
            fetch=fetch,
            base_url=base_url,
            since=since,
            until=until,
            where=where,
            project=project,
            workspace=workspace,
            key=key,
            tolerance=tolerance,
        )
    terminal.show(found, partial(show_reconciliation, every_row=every_row), as_json=as_json)
    if not found.agrees:
        raise typer.Exit(1)
