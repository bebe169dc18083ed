"""The token and cost CSVs of Anthropic's Console. Idle days have no rows."""

from collections.abc import Iterator

from spanledger.ledger.reconciling.exports.anthropic_charges import cost_line, token_amounts
from spanledger.ledger.reconciling.exports.table import Table
from spanledger.ledger.reconciling.lines import COST, USAGE, Export, Line, Span, day_around

HALF_A_CENT = 0.005

_LABELS = ("workspace", "api_key", "api_key_id")


def is_header(columns: set[str]) -> bool:
    return "usage_date_utc" in columns


def read_csv(table: Table) -> Export:
    has_tokens = any(column.startswith(("usage_input", "usage_output")) for column in table.columns)
    spans = list(map(day_around, table.times("usage_date_utc")))  # an export by the hour is still of a whole day
    lines = list(_usage_lines(table, spans) if has_tokens else _cost_lines(table, spans))
    for line, tier in zip(lines, table.texts("usage_type"), strict=True):
        line.tier = tier
    what, report = ("tokens", USAGE) if has_tokens else ("costs", COST)
    return table.export("anthropic", f"Anthropic Console {what} (CSV)", report, lines, spans, *_LABELS)


def _usage_lines(table: Table, spans: list[Span]) -> Iterator[Line]:
    columns = ("usage_input_tokens_no_cache", "usage_output_tokens", "usage_input_tokens_cache_read")
    tokens = token_amounts(table, *columns, "usage_input_tokens_cache_write")
    models = table.texts("model_version" if table.has("model_version") else "model")
    for span, amounts, model, searches in zip(spans, tokens, models, table.counts("web_search_count"), strict=True):
        amounts.searches = searches
        yield Line(*span, amounts, model)


def _cost_lines(table: Table, spans: list[Span]) -> Iterator[Line]:
    table.require("an export of Anthropic's Console", "cost_usd")
    table.check_dollars("currency")
    costs = table.filled("cost_usd", table.amounts("cost_usd"))
    is_rounded = all(round(usd, 2) == usd for usd in costs)
    for terms in zip(spans, costs, *map(table.texts, ("model", "cost_type", "token_type")), strict=True):
        line = cost_line(*terms)
        line.rounding = HALF_A_CENT if is_rounded else 0.0
        yield line
