"""`spanledger demo`, which runs the agent of `demo_agent`, reports and reconciles, and then mends the agent's fault."""

import math
import os
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spanledger.cli import options as opt
from spanledger.cli.commands import command
from spanledger.cli.commands.reconcile import show_reconciliation
from spanledger.cli.commands.reports import show_run
from spanledger.cli.terminal import complain, facts, one_line, say, show
from spanledger.ledger import BadInput, NotFound
from spanledger.ledger.reports.wording import money

if TYPE_CHECKING:
    from spanledger.cli.demo_agent import DemoRun
    from spanledger.instrumentation import Tracing
    from spanledger.ledger import Ledger
    from spanledger.ledger.models import RunSummary

OWN_DB = "spanledger-demo.db"


@command()
def demo(
    folder: Annotated[Path | None, opt.argument("[FOLDER]")] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="PROVIDER:NAME", help="Use a real model, such as openai:gpt-5-mini. It is sent your files."
        ),
    ] = None,
    base_url: Annotated[
        str | None, typer.Option(metavar="URL", help="The address of the API that serves --model.")
    ] = None,
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="The run's id. By default one is made from the time.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=0.001, metavar="SECONDS", help="The time limit for each file.")] = 120,
    max_cost: Annotated[
        float | None,
        typer.Option(min=0, metavar="USD", help="The budget for each file, in dollars. The sample's is 0.005."),
    ] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, max=64, metavar="N", help="How many files to work on at a time.")
    ] = 4,
    prices: opt.Prices = None,
    no_content: opt.NoContent = False,
    as_json: opt.AsJson = False,
    db: Annotated[
        str | None,
        typer.Option(metavar="PATH|URL", help=f"The ledger. By default {OWN_DB}, whatever SPANLEDGER_DATABASE says."),
    ] = None,
) -> None:
    """Run a sample agent, and find what it could save.

    The agent summarises each file in FOLDER, or in a small built-in sample. Without --model, a scripted provider
    answers, so it needs no key or network and nothing is billed. The agent then runs again without its fault, as
    the run ID-mended.

    Examples:
        spanledger demo
        spanledger demo ./src --model openai:gpt-5-mini
    """
    from importlib.util import find_spec

    if folder is not None and not folder.is_dir():
        raise BadInput(f"{folder} is not a folder." if folder.exists() else f"There is no folder {folder}.")
    if max_cost is not None and math.isnan(max_cost):
        raise BadInput("--max-cost must be a number of dollars.")
    if base_url and not model:
        raise BadInput("--base-url needs --model too, such as --model openai:gpt-5-mini.")
    if not all(map(find_spec, ("langchain", "langgraph", "langchain_openai"))):
        raise BadInput("The demo needs LangChain. Add the `demo` extra: pip install '/path/to/spanledger[demo]'")

    from langsmith import tracing_context
    from opentelemetry.sdk.trace import TracerProvider

    from spanledger.cli.demo_agent import DemoRun
    from spanledger.instrumentation import instrument
    from spanledger.ledger.reports.advice import ShellCommands

    # Whatever the environment names may be a real ledger or backend, where made-up spend would pass for real.
    stays_here, db = model is None and db is None, db or OWN_DB
    job = DemoRun(folder, model, base_url, timeout_s=timeout, max_cost=max_cost, concurrency=concurrency)
    with job, tracing_context(enabled=False if stays_here else None):
        provider = TracerProvider() if stays_here else None
        tracing = instrument(database=db, prices=prices, content=not no_content, tracer_provider=provider)
        run_id = run or f"demo-{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.urandom(2).hex()}"
        mended_id = f"{run_id}-mended"
        # Neither the bill nor the other run has the calls that an earlier demo left under these ids.
        is_fresh = run is None or not any(_exists(tracing.ledger, one) for one in (run_id, mended_id))
        summary = _run(job, tracing, run_id, tells_the_time=True)
        show(summary, partial(_show_first_run, job, tracing.ledger, reconciles=is_fresh), as_json=as_json)
        if model is None and summary.largest_finding:
            mended = _run(job, tracing, mended_id, tells_the_time=False)
            if is_fresh and not as_json:
                _show_saving(summary, mended)
    if model is None:
        notice = "These figures are simulated: a scripted provider on this machine answered, and nothing was billed."
        if stays_here and any(name.startswith(("OTEL_EXPORTER_", "OTEL_TRACES_EXPORTER")) for name in os.environ):
            notice += " They were not exported. With --db, they are."
        (complain if as_json else say)(notice)
    if not as_json:
        commands = ShellCommands(db)
        say()
        if summary.failed_count:
            say(f"To see why tasks failed, run:\n{commands.failures(summary.run_id)}")
        say(f"To see this on the page, run:\n{commands.serve()}")


def _exists(ledger: "Ledger", run_id: str) -> bool:
    with suppress(NotFound):
        return bool(ledger.run_summary(run_id))
    return False


def _run(job: "DemoRun", tracing: "Tracing", run_id: str, *, tells_the_time: bool) -> "RunSummary":
    job.summarise(run_id, tells_the_time=tells_the_time)
    if not tracing.flush():
        raise BadInput("The run could not be stored in full. The warning above names the cause.")
    return tracing.ledger.run_summary(run_id)


def _show_first_run(job: "DemoRun", ledger: "Ledger", summary: "RunSummary", *, reconciles: bool) -> None:
    show_run(ledger, summary)
    if job.stopped:
        others = f" and {len(job.stopped) - 1:,} more" if len(job.stopped) > 1 else ""
        say(f"\nA budget of ${job.max_cost:g} a task stopped {one_line(min(job.stopped), 200)}{others}.")
    if job.bill and reconciles and (exports := job.bill.exports()):
        say()
        say("The run against the scripted provider's own bill", "bold")
        show_reconciliation(ledger.reconcile(exports, where=f"run={summary.run_id}"))


def _show_saving(first: "RunSummary", mended: "RunSummary") -> None:
    assert first.largest_finding is not None
    before, after = first.estimated_cost_usd or 0, mended.estimated_cost_usd or 0
    say()
    say(f"The agent ran again without the time in its system text, as {one_line(mended.run_id, 600)}", "bold")
    facts(
        ("Cost", f"{money(after)}, against {money(before)}"),
        ("Predicted saving", money(first.largest_finding.saving_usd)),
        ("Real saving", money(before - after)),
    )
    if first.llm_step_count != mended.llm_step_count:
        say("The two runs made different numbers of calls, so the savings are not of the same work.")
    say()
