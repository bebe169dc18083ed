"""`spanledger demo`, which runs the agent of `demo_agent`, and then reports and reconciles."""

import math
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from spanledger.cli import options as opt
from spanledger.cli.commands import command
from spanledger.cli.commands.reconcile import show_reconciliation
from spanledger.cli.commands.reports import show_run
from spanledger.cli.terminal import complain, one_line, say, show
from spanledger.ledger import BadInput, NotFound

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
    """Run a sample agent, and report what it cost.

    The agent summarises each file in FOLDER, or in a small built-in sample. Without --model, a scripted provider
    answers, so it needs no key or network and nothing is billed.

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
        # The bill has none of the calls that an earlier demo left in this run.
        earlier = None
        with suppress(NotFound):
            earlier = None if run is None else tracing.ledger.run_summary(run)
        run_id = job.summarise(run)
    if not tracing.flush():
        raise BadInput("The run could not be stored in full. The warning above names the cause.")
    summary = tracing.ledger.run_summary(run_id)
    show(summary, partial(show_run, tracing.ledger), as_json=as_json)
    if job.stopped and not as_json:
        others = f" and {len(job.stopped) - 1:,} more" if len(job.stopped) > 1 else ""
        first = one_line(min(job.stopped), 200)
        say(f"A budget of ${job.max_cost:g} a task stopped {first}{others}.")
    if job.bill and earlier is None and not as_json and (exports := job.bill.exports()):
        say()
        say("The run against the scripted provider's own bill", "bold")
        show_reconciliation(tracing.ledger.reconcile(exports, where=f"run={summary.run_id}"))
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
        say(f"To see this run on the page, run:\n{commands.serve()}")
