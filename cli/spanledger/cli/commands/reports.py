"""The commands that report on runs and sessions."""

from functools import partial
from typing import Annotated

import typer

from spanledger.cli.commands import options as opt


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
    from spanledger.cli.output import comparison, runs, sessions, terminal
    from spanledger.ledger import BadInput, Ledger
    from spanledger.ledger.reports.gates import Limits, check_gate
    from spanledger.ledger.reports.parameters import dollars

    if run is not None and session is not None:
        raise BadInput("Name a run or a session, not both.")
    limits = Limits(dollars(max_cost, "--max-cost"), allow_incomplete)
    with Ledger(db) as ledger:
        if session is None:
            summary = ledger.run_summary(run)
            terminal.show(summary, partial(runs.show_run, ledger), as_json=as_json)
            gate = check_gate(summary.run_id, summary, limits)
        else:
            found = ledger.session_usage(session, limit=limit, offset=offset)
            terminal.show(found, sessions.show_session, as_json=as_json)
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
    from spanledger.cli.output import terminal
    from spanledger.cli.output.failures import show_failures
    from spanledger.ledger import Ledger

    with Ledger(db) as ledger:
        found = ledger.failures(run, reason=reason, limit=limit, offset=offset)
    terminal.show(found, show_failures, as_json=as_json)


def tools(run: opt.LatestRun = None, as_json: opt.AsJson = False, db: opt.Db = opt.DEFAULT_DB) -> None:
    """Each tool's calls, errors and latency, and what its results cost."""
    from spanledger.cli.output import terminal
    from spanledger.cli.output.tools import show_tools
    from spanledger.ledger import Ledger

    with Ledger(db) as ledger:
        terminal.show(ledger.tools(run), show_tools, as_json=as_json)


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
