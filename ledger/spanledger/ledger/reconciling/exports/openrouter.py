"""OpenRouter's activity: a row for each request, or for each day and model."""

import re

from spanledger.ledger.errors import BadInput
from spanledger.ledger.reconciling.exports.table import Page, Table, flattened, json_table
from spanledger.ledger.reconciling.lines import ACTIVITY, Amounts, Export, Line, day_around

_ROUNDING_USD = 1e-6  # a request's cost is cut off after six places

_TIME_IN_ID = re.compile(r"gen-(?:[a-z]+-)?(\d{10})-")


def is_header(columns: set[str]) -> bool:
    return "generation_id" in columns or columns >= {"date", "usage", "prompt_tokens"}


def read_csv(table: Table) -> Export:
    return _export_of_requests(table) if table.has("generation_id") else _export_of_days(table, "CSV")


def read_page(name: str, page: Page) -> Export:
    return _export_of_days(json_table(name, [flattened(item) for item in page["data"]]), "JSON")


def _export_of_requests(table: Table) -> Export:
    table.require("OpenRouter's activity", "created_at", "cost_total", "tokens_prompt", "tokens_completion")
    ids = table.texts("generation_id")
    times = _request_times(table, ids)
    counts = zip(*map(table.counts, ("tokens_prompt", "tokens_completion", "tokens_cached")), strict=True)
    models = table.texts("model_permaslug" if table.has("model_permaslug") else "model")
    amounts = (
        Amounts(prompt or 0, completion or 0, cached, calls=1, cost_usd=usd)
        for (prompt, completion, cached), usd in zip(counts, _costs(table, "cost_total"), strict=True)
    )
    lines = [
        Line(time, time + 1, figures, model, rounding=_ROUNDING_USD, request_id=request_id)
        for time, figures, model, request_id in zip(times, amounts, models, ids, strict=True)
    ]
    if blank := table.amounts("cost_total").count(None):
        table.notes.append(f"{table.name}: requests with an empty cost_total were taken as free: {blank:,}.")
    days, labels = list(set(map(day_around, times))), ("api_key_name", "workspace_id", "workspace")
    return table.export("openrouter", "OpenRouter requests (CSV)", ACTIVITY, lines, days, *labels)


def _request_times(table: Table, ids: list[str | None]) -> list[int]:
    """Read `created_at`, or else the times in the ids. Excel saves a time with milliseconds as minutes and seconds."""
    try:
        return table.times("created_at")
    except BadInput:
        found = [time for one in ids if (time := _TIME_IN_ID.match(one or ""))]
        if len(found) < len(ids):
            raise
        return [int(time[1]) for time in found]


def _export_of_days(table: Table, medium: str) -> Export:
    if len(table):
        table.require("OpenRouter's activity", "date", "usage", "prompt_tokens", "completion_tokens")
    days = list(map(day_around, table.times("date")))
    tokens = (table.required(column, table.counts(column)) for column in ("prompt_tokens", "completion_tokens"))
    counts = zip(*tokens, table.counts("cached_tokens"), table.counts("requests"), strict=True)
    names = zip(*map(table.texts, ("model", "slug", "model_permaslug")), strict=True)
    table.required("usage", table.amounts("usage"))
    amounts = (
        Amounts(prompt, completion, cached, calls=calls, cost_usd=usd)
        for (prompt, completion, cached, calls), usd in zip(counts, _costs(table, "usage"), strict=True)
    )
    lines = [
        Line(*day, figures, next(filter(None, spellings), None), rounding=_ROUNDING_USD * (figures.calls or 1))
        for day, figures, spellings in zip(days, amounts, names, strict=True)
    ]
    return table.export("openrouter", f"OpenRouter activity ({medium})", ACTIVITY, lines, days, "workspace_id")


def _costs(table: Table, column: str) -> list[float]:
    """Each row's whole cost. With the user's own provider key, OpenRouter's fee and the provider's part are apart."""
    upstream = table.amounts("byok_usage" if table.has("byok_usage") else "byok_usage_inference")
    return [(fee or 0) + (rest or 0) for fee, rest in zip(table.amounts(column), upstream, strict=True)]
