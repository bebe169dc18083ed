"""`serve` and `import`, which bring spans into the ledger."""

from pathlib import Path
from typing import Annotated, Any

import typer

from spanledger.cli import options as opt
from spanledger.cli.commands import command
from spanledger.cli.terminal import complain, progress_bar, say
from spanledger.ledger import BadInput
from spanledger.ledger.reports.wording import plural


@command()
def serve(
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS", help="Where to listen. Beyond loopback, set SPANLEDGER_TOKEN or pass --no-auth."
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int,
        typer.Option(
            min=0, max=65535, metavar="N", help="The port for OTLP/HTTP, the API and the page. 0 picks a free one."
        ),
    ] = 8318,
    grpc_port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The port for OTLP/gRPC. 0 picks a free one.")
    ] = 8317,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Allow listening beyond loopback without a token.")
    ] = False,
    no_content: opt.NoContent = False,
    log_content: opt.LogContent = False,
    prices: opt.Prices = None,
    update_prices: Annotated[
        bool,
        typer.Option(
            "--update-prices", envvar="SPANLEDGER_UPDATE_PRICES", help="Fetch the published price table once a day."
        ),
    ] = False,
    prices_url: Annotated[
        str | None,
        typer.Option(envvar=opt.PRICES_URL, metavar="URL", help="With --update-prices, fetch it from this address."),
    ] = None,
    max_request_mib: opt.MaxRequestMib = 64,
    trace_viewer: Annotated[
        str | None,
        typer.Option(
            envvar="SPANLEDGER_TRACE_VIEWER",
            metavar="URL",
            help="Link each task to its trace in the Jaeger or Grafana at this address.",
        ),
    ] = None,
    tempo_datasource: Annotated[
        str | None,
        typer.Option(
            envvar="SPANLEDGER_TEMPO_DATASOURCE",
            metavar="UID",
            help="If the viewer is Grafana, the uid of its Tempo data source.",
        ),
    ] = None,
    analytics: opt.AnalyticsUrl = None,
    retain: Annotated[
        str | None,
        typer.Option(
            envvar="SPANLEDGER_RETAIN", metavar="AGE", help="Keep deleting tasks older than this, such as 90d."
        ),
    ] = None,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Receive OTLP spans and logs, and serve the API and the page.

    It creates the ledger if there is none, and runs until you stop it.

    Examples:
        spanledger serve
        spanledger serve --db usage.db --trace-viewer http://localhost:16686
    """
    from spanledger.api.access import Access
    from spanledger.cli.server import Chore, PriceUpdates, Retention, run_server
    from spanledger.collector.receiver import Receiver
    from spanledger.ledger import Ledger
    from spanledger.ledger.store import Analytics, Store

    access = Access.from_environment(host=host, no_auth=no_auth)
    store = Store(db, prices=prices)
    copy = Analytics(store, analytics) if analytics else None
    ledger = Ledger(store, analytics=copy or False, trace_viewer=trace_viewer, tempo_datasource=tempo_datasource)
    receiver = Receiver(
        store, keep_content=not no_content, keep_log_content=log_content, max_request_bytes=max_request_mib * 2**20
    )
    chores: list[Chore] = [Retention(store, retain)] if retain else []
    chores += [PriceUpdates(store, prices_url)] if update_prices else []
    run_server(
        store, ledger, receiver, access, analytics=copy, chores=chores, host=host, port=port, grpc_port=grpc_port
    )


@command("import")
def import_files(
    files: Annotated[list[str], opt.argument("FILE...")],
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="Put all the spans in this run, even those stored before.")
    ] = None,
    batch: Annotated[
        str | None,
        typer.Option(metavar="ID", help="The batch whose results these are, if the file's name lacks its id."),
    ] = None,
    prices: opt.Prices = None,
    no_content: opt.NoContent = False,
    log_content: opt.LogContent = False,
    max_request_mib: opt.MaxRequestMib = 64,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Read spans, logs or a batch's results from files.

    Each FILE holds spans as JSON, such as OTLP, a download from Jaeger or the output of Python's console exporter.
    Or it holds logs as OTLP/JSON, or the results of a batch at OpenAI, Anthropic or Gemini. It may be compressed with
    gzip. Use - for standard input. Importing twice changes nothing. Results stay where the meter filed them, whatever
    --run says, if it has read them too or has seen their batch submitted.

    Examples:
        spanledger import traces.jsonl
        spanledger import traces.jsonl.gz --run nightly-42
        spanledger import results.jsonl --batch batch_abc123
    """
    import io

    from spanledger.collector.importer import Importer
    from spanledger.ledger.store import Store, retry_while_busy

    for name in files:
        if name != "-" and (Path(name).is_dir() or not Path(name).exists()):
            raise BadInput(
                f"{name} is a folder. Name the files in it." if Path(name).is_dir() else f"There is no file {name}."
            )
    store = Store(db, prices=prices).open(create=True)
    importer = Importer(store, complain, run, not no_content, max_request_mib * 2**20, batch, log_content)
    with progress_bar() as progress:
        for name in files:
            try:
                with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
                    size = Path(name).stat().st_size if name != "-" and Path(name).is_file() else 0
                    source: Any = progress.wrap_file(file, size, description="Importing") if size else file
                    importer.read("standard input" if name == "-" else name, io.BufferedReader(source, 1 << 16))
            except OSError as error:
                importer.report(f"{name}: {error.strerror}.")
        retry_while_busy(store.catch_up)
    store.close()
    if importer.results:
        say(f"Imported {plural(importer.results, 'batch result')}.")
        if run:
            say("Any that the meter has read, or whose batch it saw submitted, stay in the run where it filed them.")
    if importer.records:
        say(f"Read {plural(importer.records, 'log record')}, and kept {importer.records_kept:,} about calls.")
    if importer.spans or not (importer.problems or importer.results or importer.records):
        say(f"Imported {plural(importer.spans, 'span')}.")
    if importer.files_read_in_part:
        raise BadInput("Not all could be read. The rest is stored, and its runs show a gap.")
    if importer.problems:
        raise typer.Exit(2)
