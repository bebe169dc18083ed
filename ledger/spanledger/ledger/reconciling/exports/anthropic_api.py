"""Pages of Anthropic's Admin API, which has buckets of results, and of its Analytics API, which has flat rows."""

from collections.abc import Iterator

from spanledger.ledger.errors import BadInput
from spanledger.ledger.reconciling.exports.anthropic_charges import cost_line, token_amounts
from spanledger.ledger.reconciling.exports.json_pages import Page, Row, flattened, has_more, json_table, rows_of_buckets
from spanledger.ledger.reconciling.exports.table import Table
from spanledger.ledger.reconciling.lines import COST, IDLE, USAGE, WHOLE_GROUP, Export, Line, Span
from spanledger.ledger.text import hex_digest

_TIMES = ("starting_at", "ending_at")
_LABELS = ("organization_id", "workspace_id", "api_key_id", "service_tier", "context_window", "inference_geo", "speed")


def read_page(name: str, page: Page) -> Export:
    is_analytics = not any("results" in item for item in page["data"])
    rows = [_analytics_row(item) for item in page["data"]] if is_analytics else rows_of_buckets(name, page)
    buckets = json_table(name, rows).spans(*_TIMES)
    table = json_table(name, [row for row in rows if row.keys() - _TIMES])
    if any(table.texts("rbac_group_id")):
        raise BadInput(f"{name} is grouped by rbac_group_id, whose rows overlap. Ask for it without that grouping.")
    report = COST if table.has("amount") else USAGE if len(table) else IDLE
    read = _cost_lines if report == COST else _usage_lines
    lines = [] if report == IDLE else list(read(table, table.spans(*_TIMES)))
    for line, tier in zip(lines, table.texts("service_tier"), strict=True):
        line.tier = tier
    what = f"Anthropic {'Analytics' if is_analytics else 'Admin'} API {'costs' if report == COST else 'usage'} (JSON)"
    used = (one if one.model or one.amounts.tokens or one.amounts.searches or report == COST else None for one in lines)
    export = table.export("anthropic", what, report, used, buckets, *_LABELS, WHOLE_GROUP)
    export.has_more, export.pages_by_row = has_more(page), is_analytics
    if refreshed := page.get("data_refreshed_at"):
        export.refreshed_at = json_table(name, [{"data_refreshed_at": str(refreshed)}]).times("data_refreshed_at")[0]
    return export


def _analytics_row(item: Page) -> Row:
    group, *figures = (
        flattened(part) if isinstance(part := item.get(key), dict) else {} for key in ("group", "usage", "cost")
    )
    times = flattened({key: item.get(key) for key in _TIMES})
    whole = hex_digest(repr(sorted((key, value) for key, value in group.items() if value)))
    return group | figures[0] | figures[1] | times | {WHOLE_GROUP: whole}


def _usage_lines(table: Table, spans: list[Span]) -> Iterator[Line]:
    columns = ("uncached_input_tokens", "output_tokens", "cache_read_input_tokens")
    tokens = token_amounts(table, *columns, "cache_creation_ephemeral")
    others = zip(table.counts("requests"), table.counts("server_tool_use_web_search_requests"), strict=True)
    for span, amounts, model, (calls, searches) in zip(spans, tokens, table.texts("model"), others, strict=True):
        amounts.calls, amounts.searches = calls, searches
        yield Line(*span, amounts, model)


def _cost_lines(table: Table, spans: list[Span]) -> Iterator[Line]:
    table.check_dollars("currency")
    cents = table.filled("amount", table.amounts("amount", decimal_mark="."))
    models, cost_types = table.texts("model"), table.texts("cost_type")
    is_by_model = any(models)
    for span, amount, model, cost_type, token_type, description in zip(
        spans, cents, models, cost_types, table.texts("token_type"), table.texts("description"), strict=True
    ):
        if is_by_model and not model and not cost_type:
            cost_type = description or "a charge that names no model"
        yield cost_line(span, amount / 100, model, cost_type, token_type)
