"""`spanledger serve`."""

from typing import Annotated

import typer

from spanledger.cli.commands import options as opt


def serve(
    host: Annotated[str, typer.Option(help="Beyond loopback it needs SPANLEDGER_TOKEN or --no-auth.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="OTLP/HTTP, the API and the page. 0 picks a free one.")
    ] = 8318,
    grpc_port: Annotated[int, typer.Option(min=0, max=65535, help="OTLP/gRPC. 0 picks a free one.")] = 8317,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Allow listening beyond loopback without a token.")
    ] = False,
    no_content: opt.NoContent = False,
    prices: opt.Prices = None,
    max_request_mib: opt.MaxRequestMib = 64,
    trace_viewer: Annotated[
        str | None, typer.Option(envvar="SPANLEDGER_TRACE_VIEWER", metavar="URL", help="Jaeger's or Grafana's address.")
    ] = None,
    tempo_datasource: Annotated[
        str | None, typer.Option(envvar="SPANLEDGER_TEMPO_DATASOURCE", metavar="UID", help="Link to Tempo in Grafana.")
    ] = None,
    analytics: opt.Analytics = None,
    retain: Annotated[
        str | None,
        typer.Option(envvar="SPANLEDGER_RETAIN", metavar="AGE", help="Delete for good what is older, such as 90d."),
    ] = None,
    db: opt.Db = opt.DEFAULT_DB,
) -> None:
    """Receive OTLP, and serve the API and the page."""
    from spanledger.api.access import Access
    from spanledger.cli.retention import Retention
    from spanledger.cli.server import run_server
    from spanledger.collector.receiver import Receiver
    from spanledger.ledger import Ledger
    from spanledger.ledger.store import Analytics, Store

    access = Access.from_environment(host=host, no_auth=no_auth)
    store = Store(db, prices=prices)
    copy = Analytics(store, analytics) if analytics else None
    ledger = Ledger(store, analytics=copy or False, trace_viewer=trace_viewer, tempo_datasource=tempo_datasource)
    receiver = Receiver(store, keep_content=not no_content, max_request_bytes=max_request_mib * 2**20)
    retention = Retention(store, retain) if retain else None
    run_server(
        store, ledger, receiver, access, analytics=copy, retention=retention, host=host, port=port, grpc_port=grpc_port
    )
