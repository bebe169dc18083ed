"""What Anthropic's Console and its APIs have in common, under different spellings."""

from collections.abc import Iterator

from spanledger.ledger.figures import total
from spanledger.ledger.reconciling.exports.table import Table
from spanledger.ledger.reconciling.lines import Amounts, Charge, Line, Span, token_kind_in

_FEES: dict[str, Charge] = {"web_search": "web_search", "code_execution": "code_execution"}


def token_amounts(table: Table, plain: str, output: str, read: str, written_prefix: str) -> Iterator[Amounts]:
    """The input counts are disjoint, and there is a count of writes for each cache lifetime."""
    table.require("Anthropic's usage", plain, output)
    written = [table.counts(column) for column in table.columns if column.startswith(written_prefix)]
    required = (table.filled(column, table.counts(column)) for column in (plain, output))
    for fresh, produced, cached, *writes in zip(*required, table.counts(read), *written, strict=True):
        yield Amounts(total(fresh, cached, *writes), produced, cached, total(*writes))


def cost_line(span: Span, usd: float, model: str | None, cost_type: str | None, token_type: str | None) -> Line:
    amounts, words = Amounts(cost_usd=usd), (cost_type or "tokens").lower().replace(" ", "_")
    if words.startswith("token"):
        return Line(*span, amounts, model, token_kind=token_kind_in(token_type))
    charge = next((charge for word, charge in _FEES.items() if word in words), None)
    if charge is None:
        charge = "untraced" if "session" in words or "storage" in words else "unknown"
    return Line(*span, amounts, model if charge == "web_search" else None, charge, words.replace("_", " "))
