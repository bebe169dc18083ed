"""Anthropic's tokens and costs. The Console's CSVs and the APIs' pages say the same under different spellings."""

from collections.abc import Iterator

from spanledger.ledger.errors import BadInput
from spanledger.ledger.figures import total
from spanledger.ledger.reconciling.exports.table import (
    FlatRow,
    Page,
    Table,
    flattened,
    has_more,
    json_table,
    rows_of_buckets,
)
from spanledger.ledger.reconciling.lines import (
    COST,
    IDLE,
    USAGE,
    WHOLE_GROUP,
    Amounts,
    ChargeKind,
    Export,
    Interval,
    Line,
    day_around,
    token_kind_in,
)
from spanledger.ledger.text import hex_digest

_HALF_A_CENT = 0.005

_CONSOLE_LABELS = ("workspace", "api_key", "api_key_id")

_HOUR_WRITES = ("usage_input_tokens_cache_write_1h", "cache_creation_ephemeral_1h_input_tokens")
_PLAIN_TERMS = ("global", "not_available", "standard", "--")

_TIMES = ("starting_at", "ending_at")
_API_LABELS = (
    "organization_id",
    "workspace_id",
    "api_key_id",
    "service_tier",
    "context_window",
    "inference_geo",
    "speed",
    "product",
)

API_PRODUCTS = ("messages_api", "message_batches_api", "managed_agents_api", "claude_code", "claude_console")
"""The Analytics API's products that an API account is billed for. The others are those of seats, such as chat."""
_UNTRACED_PRODUCTS = {
    *("chat", "chat_cowork_unified", "cowork", "office_agent", "science", "claude_console"),
    *("claude_design", "claude_in_chrome", "claude_meetings", "claude_tag"),
}

_FEES: dict[str, ChargeKind] = {"web_search": "web_search", "code_execution": "code_execution"}


def is_header(columns: set[str]) -> bool:
    return "usage_date_utc" in columns


def read_csv(table: Table) -> Export:
    """Read a download of the Console. Idle days have no rows, so it covers only its first day to its last."""
    has_tokens = any(column.startswith(("usage_input", "usage_output")) for column in table.columns)
    intervals = list(map(day_around, table.times("usage_date_utc")))  # an export by the hour is still of a whole day
    lines = list(_console_usage_lines(table, intervals) if has_tokens else _console_cost_lines(table, intervals))
    for line, tier in zip(lines, table.texts("usage_type"), strict=True):
        line.tier = tier
    _read_terms(table, lines)
    what, report = ("tokens", USAGE) if has_tokens else ("costs", COST)
    return table.export("anthropic", f"Anthropic Console {what} (CSV)", report, lines, intervals, *_CONSOLE_LABELS)


def read_page(name: str, page: Page) -> Export:
    """Read a page of the Admin API, which has buckets of results, or of the Analytics API, which has flat rows."""
    is_analytics = not any("results" in item for item in page["data"])
    rows = [_analytics_row(item) for item in page["data"]] if is_analytics else rows_of_buckets(name, page)
    buckets = json_table(name, rows).intervals(*_TIMES)
    table = json_table(name, [row for row in rows if row.keys() - _TIMES])
    if any(table.texts("rbac_group_id")):
        raise BadInput(f"{name} is grouped by rbac_group_id, whose rows overlap. Ask for it without that grouping.")
    report = COST if table.has("amount") else USAGE if len(table) else IDLE
    read = _api_cost_lines if report == COST else _api_usage_lines
    lines = [] if report == IDLE else list(read(table, table.intervals(*_TIMES)))
    for line, tier in zip(lines, table.texts("service_tier"), strict=True):
        line.tier = tier
    _read_terms(table, lines)
    for index, product in enumerate(table.texts("product") if lines else ()):
        if product in _UNTRACED_PRODUCTS:
            line, item = lines[index], product.replace("_", " ")
            lines[index] = Line(line.start, line.end, Amounts(cost_usd=line.amounts.cost_usd), None, "untraced", item)
    what = f"Anthropic {'Analytics' if is_analytics else 'Admin'} API {'costs' if report == COST else 'usage'} (JSON)"
    used = (one if one.model or one.amounts.tokens or one.amounts.searches or report == COST else None for one in lines)
    export = table.export("anthropic", what, report, used, buckets, *_API_LABELS, WHOLE_GROUP)
    export.has_more, export.pages_by_row = has_more(page), is_analytics
    if refreshed := page.get("data_refreshed_at"):
        export.refreshed_at = json_table(name, [{"data_refreshed_at": str(refreshed)}]).times("data_refreshed_at")[0]
    return export


def _read_terms(table: Table, lines: list[Line]) -> None:
    """Note what else each line's rate depends on. The Console and the APIs spell these differently."""
    hourly = next((one for one in _HOUR_WRITES if table.has(one)), _HOUR_WRITES[0])
    columns = map(table.texts, ("inference_geo", "speed", "context_window", "token_type"))
    for line, count, region, speed, window, kind in zip(lines, table.counts(hourly), *columns, strict=False):
        line.premium = " ".join(one for one in (region, speed) if one and one.lower() not in _PLAIN_TERMS) or None
        line.is_long_context = bool(window and window.startswith("200k"))
        line.hour_writes, line.has_long_writes = count, bool(count or (kind and "1h" in kind))


def _console_usage_lines(table: Table, intervals: list[Interval]) -> Iterator[Line]:
    columns = ("usage_input_tokens_no_cache", "usage_output_tokens", "usage_input_tokens_cache_read")
    tokens = _token_amounts(table, *columns, "usage_input_tokens_cache_write")
    models = table.texts("model_version" if table.has("model_version") else "model")
    for interval, amounts, model, searches in zip(
        intervals, tokens, models, table.counts("web_search_count"), strict=True
    ):
        amounts.searches = searches
        yield Line(*interval, amounts, model)


def _console_cost_lines(table: Table, intervals: list[Interval]) -> Iterator[Line]:
    table.require("an export of Anthropic's Console", "cost_usd")
    table.check_dollars("currency")
    costs = table.required("cost_usd", table.amounts("cost_usd"))
    is_rounded = all(round(usd, 2) == usd for usd in costs)
    for terms in zip(intervals, costs, *map(table.texts, ("model", "cost_type", "token_type")), strict=True):
        line = _cost_line(*terms)
        line.rounding = _HALF_A_CENT if is_rounded else 0.0
        yield line


def _analytics_row(item: Page) -> FlatRow:
    group, *figures = (
        flattened(part) if isinstance(part := item.get(key), dict) else {} for key in ("group", "usage", "cost")
    )
    times = flattened({key: item.get(key) for key in _TIMES})
    whole = hex_digest(repr(sorted((key, value) for key, value in group.items() if value)))
    return group | figures[0] | figures[1] | times | {WHOLE_GROUP: whole}


def _api_usage_lines(table: Table, intervals: list[Interval]) -> Iterator[Line]:
    columns = ("uncached_input_tokens", "output_tokens", "cache_read_input_tokens")
    tokens = _token_amounts(table, *columns, "cache_creation_ephemeral")
    others = zip(table.counts("requests"), table.counts("server_tool_use_web_search_requests"), strict=True)
    for interval, amounts, model, (calls, searches) in zip(
        intervals, tokens, table.texts("model"), others, strict=True
    ):
        amounts.calls, amounts.searches = calls, searches
        yield Line(*interval, amounts, model)


def _api_cost_lines(table: Table, intervals: list[Interval]) -> Iterator[Line]:
    table.check_dollars("currency")
    cents = table.required("amount", table.amounts("amount", decimal_mark="."))
    models, cost_types = table.texts("model"), table.texts("cost_type")
    is_by_model = any(models)
    for interval, amount, model, cost_type, token_type, description in zip(
        intervals, cents, models, cost_types, table.texts("token_type"), table.texts("description"), strict=True
    ):
        if is_by_model and not model and not cost_type:
            cost_type = description or "a charge that names no model"
        yield _cost_line(interval, amount / 100, model, cost_type, token_type)


def _token_amounts(table: Table, plain: str, output: str, read: str, written_prefix: str) -> Iterator[Amounts]:
    """Add up each row's input from Anthropic's disjoint counts, which include one of writes for each cache lifetime."""
    table.require("Anthropic's usage", plain, output)
    written = [table.counts(column) for column in table.columns if column.startswith(written_prefix)]
    required = (table.required(column, table.counts(column)) for column in (plain, output))
    for fresh, produced, cached, *writes in zip(*required, table.counts(read), *written, strict=True):
        yield Amounts(total(fresh, cached, *writes), produced, cached, total(*writes))


def _cost_line(
    interval: Interval, usd: float, model: str | None, cost_type: str | None, token_type: str | None
) -> Line:
    amounts, words = Amounts(cost_usd=usd), (cost_type or "tokens").lower().replace(" ", "_")
    if words.startswith("token"):
        return Line(*interval, amounts, model, token_kind=token_kind_in(token_type))
    charge = next((charge for word, charge in _FEES.items() if word in words), None)
    if charge is None:
        charge = "untraced" if "session" in words or "storage" in words else "unknown"
    return Line(*interval, amounts, model if charge == "web_search" else None, charge, words.replace("_", " "))
