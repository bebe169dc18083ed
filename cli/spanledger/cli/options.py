"""The options and arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def argument(metavar: str) -> Any:
    """A positional argument, which the command's docstring explains. typer's own list of them shows Python's types."""
    return typer.Argument(metavar=metavar, hidden=True)


Db = Annotated[
    str,
    typer.Option(
        "--db", envvar="SPANLEDGER_DATABASE", metavar="PATH|URL", help="The ledger: a SQLite file or a PostgreSQL URL."
    ),
]
DEFAULT_DB = "spanledger.db"
AnalyticsUrl = Annotated[
    str | None,
    typer.Option(
        envvar="SPANLEDGER_ANALYTICS",
        metavar="URL",
        help="The ledger's copy in ClickHouse: clickhouse://user@host:8123/name, or chdb:FOLDER.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Prices = Annotated[
    str | None,
    typer.Option(
        envvar="SPANLEDGER_PRICES", metavar="FILE", help="First add this TOML file's prices to the stored ones."
    ),
]
PRICES_URL = "SPANLEDGER_PRICES_URL"
NoContent = Annotated[bool, typer.Option("--no-content", help="Store figures only, and no message text.")]
LogContent = Annotated[
    bool, typer.Option("--log-content", help="Also store the text in logs, which some agents send unasked.")
]
MaxRequestMib = Annotated[
    int,
    typer.Option(
        envvar="SPANLEDGER_MAX_REQUEST_MIB",
        min=1,
        max=2047,
        metavar="N",
        help="The largest OTLP request to accept, in MiB after decompression.",
    ),
]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this file instead of standard output.")
]
RunId = Annotated[str | None, argument("[RUN]")]
OnlyRun = Annotated[str | None, typer.Option("--run", metavar="ID", help="Only this run.")]
Since = Annotated[
    str | None,
    typer.Option(metavar="DATE", help="Start here (UTC), as in 2026-12, 2026-12-25, last-month or 7d."),
]
Until = Annotated[str | None, typer.Option(metavar="DATE", help="Stop before this month, date, time or age.")]
Where = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE", help="Only what matches, as in tag:env=prod or status!=failed. Can be repeated."
    ),
]
MaxCost = Annotated[
    str | None,
    typer.Option(metavar="USD", help="Exit with status 1 if the cost is above this many dollars, or incomplete."),
]
MaxMissing = Annotated[
    str | None,
    typer.Option(
        metavar="PERCENT",
        help="Add what gaps are estimated to cost, and exit with status 1 if that is above this share, such as 5%.",
    ),
]
AllowIncomplete = Annotated[
    bool, typer.Option("--allow-incomplete", help="Let a limit pass although some spend may be missing.")
]
PageSize = Annotated[int, typer.Option(metavar="N", help="List at most this many rows, from 1 to 500.")]
PageStart = Annotated[int, typer.Option(metavar="N", help="Skip this many rows first.")]
