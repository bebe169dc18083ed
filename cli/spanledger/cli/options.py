"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Db = Annotated[str, typer.Option("--db", envvar="SPANLEDGER_DATABASE", metavar="PATH|URL", help="The ledger.")]
DEFAULT_DB = "spanledger.db"
AnalyticsUrl = Annotated[
    str | None,
    typer.Option(
        envvar="SPANLEDGER_ANALYTICS",
        metavar="URL",
        help="A copy of the spend in ClickHouse: clickhouse://user@host:8123/name, or chdb:FOLDER.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the API's body and nothing else.")]
Prices = Annotated[
    str | None,
    typer.Option(
        envvar="SPANLEDGER_PRICES", metavar="FILE", help="A price file (TOML), whose entries join the stored prices."
    ),
]
NoContent = Annotated[bool, typer.Option("--no-content", help="Keep figures only, and no message text.")]
MaxRequestMib = Annotated[
    int,
    typer.Option(
        envvar="SPANLEDGER_MAX_REQUEST_MIB",
        min=1,
        max=2047,
        metavar="N",
        help="The largest OTLP request, decompressed.",
    ),
]
Output = Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default standard output.")]
LatestRun = Annotated[str | None, typer.Argument(metavar="[RUN]", help="By default the latest.", show_default=False)]
OnlyRun = Annotated[str | None, typer.Option("--run", metavar="ID", help="Only this run.")]
Since = Annotated[str | None, typer.Option(metavar="DATE", help="From this ISO date or time (UTC), or age such as 7d.")]
Until = Annotated[str | None, typer.Option(metavar="DATE", help="Up to, but not including, this one.")]
Where = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="A filter, as in tag:env=prod or status!=failed. Can be repeated."),
]
MaxCost = Annotated[str | None, typer.Option(metavar="USD", help="Exit with status 1 if the cost is higher.")]
AllowIncomplete = Annotated[bool, typer.Option("--allow-incomplete", help="Let a gate pass although there are gaps.")]
PageSize = Annotated[int, typer.Option(metavar="N", help="The size of a page, from 1 to 500.")]
PageStart = Annotated[int, typer.Option(metavar="N", help="Where the page begins.")]
