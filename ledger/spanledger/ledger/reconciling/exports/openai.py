"""OpenAI's usage and costs. The dashboard's CSV has the same columns as the API's results, flattened."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from spanledger.ledger.errors import BadInput
from spanledger.ledger.reconciling.exports.table import Page, Table, has_more, json_table, rows_of_buckets
from spanledger.ledger.reconciling.lines import (
    COST,
    DECISIONS,
    IDLE,
    Amounts,
    ChargeKind,
    Export,
    Interval,
    Line,
    TokenKind,
    token_kind_in,
)

_TIME_COLUMNS = {"", "object", "start_time", "end_time", "start_time_iso", "end_time_iso"}
_LABELS = ("organization_id", "project_id", "project_name", "api_key_id", "user_id", "batch", "service_tier")
_TOKENS_PER_UNIT = {"tokens": 1, "1000_tokens": 1000}

# The first of these columns that a table has tells its kind of report.
_REPORTS_BY_COLUMN = {
    "amount_value": COST,
    "amount": COST,
    "amount_currency": COST,
    "output_tokens": "completions",
    "input_cached_tokens": "completions",
    "input_tokens": "embeddings",
    "images": "images",
    "characters": "audio_speeches",
    "seconds": "audio_transcriptions",
    "usage_bytes": "vector_stores",
    "num_sessions": "code_interpreter_sessions",
    "vector_store_id": "file_searches",
    "context_level": "web_searches",
    "num_requests": "web_searches",
}
# The reports that are not of models' calls, each with its charge and the column that counts it.
_OTHER_USAGE: dict[str, tuple[ChargeKind, str]] = {
    "web_searches": ("web_search", "num_requests"),
    "file_searches": ("file_search", "num_requests"),
    "code_interpreter_sessions": ("code_execution", "num_sessions"),
    "vector_stores": ("untraced", "usage_bytes"),
    "moderations": ("untraced", "num_model_requests"),
}

_REPORTS_BY_MODEL = (
    (re.compile(r"embedding"), "embeddings"),
    (re.compile(r"moderation"), "moderations"),
    (re.compile(r"whisper|transcribe"), "audio_transcriptions"),
    (re.compile(r"\btts\b"), "audio_speeches"),
    (re.compile(r"dall.e|gpt-image"), "images"),
    (re.compile(r"^sora"), "videos"),
)

_OTHER_CHARGES: tuple[tuple[re.Pattern[str], ChargeKind], ...] = (
    (re.compile(r"web search"), "web_search"),
    (re.compile(r"file search.*\bcalls?\b"), "file_search"),
    (re.compile(r"code interpreter|\bcontainers?\b|hosted shell"), "code_execution"),
    (re.compile(r"storage|vector store|file search|\btraining\b|scale tier|capacity|subscription|\btax"), "untraced"),
)
_MODALITY = re.compile(r" (text|audio|image|video)$")
_MODEL = re.compile(r"\S+|(gpt|dall|whisper|tts|sora|o\d)\b.*")


class LineItem(NamedTuple):
    charge: ChargeKind
    model: str | None = None
    token_kind: TokenKind | None = None
    tier: str | None = None


def is_header(columns: set[str]) -> bool:
    return columns >= {"start_time", "end_time"} or columns >= {"start_time_iso", "end_time_iso"}


def read_csv(table: Table) -> Export:
    return _export(table, _report_by_columns(table), "CSV")


def read_page(name: str, page: Page) -> Iterator[Export]:
    by_object = defaultdict(list)
    for row in (rows := rows_of_buckets(name, page)):
        if not _TIME_COLUMNS.issuperset(row):
            by_object[row.get("object", "")].append(row)
    idle = _export(json_table(name, rows), IDLE, "JSON")
    idle.has_more = has_more(page)
    if not by_object:
        yield idle
    for kind, some in by_object.items():
        table = json_table(name, some)
        stated = kind.removeprefix("organization.").removeprefix("usage.").removesuffix(".result")
        export = _export(table, COST if stated == "costs" else stated[:40] or _report_by_columns(table), "JSON")
        export.covers, export.has_more = idle.covers, idle.has_more
        yield export


def openai_report_of(model: str) -> str:
    """The usage report that a model's calls are in. OpenAI has one for each kind of model."""
    return next((report for pattern, report in _REPORTS_BY_MODEL if pattern.search(model.lower())), "completions")


@lru_cache(maxsize=4096)
def parse_line_item(line_item: str | None, model: str | None, token_type: str | None) -> LineItem:
    """Read a line item of the costs. `model` and `token_type` are the API's own reading, where it gives one.

    A line item has no documented grammar. Accounts show these forms:
    - gpt-5-mini-2025-08-07, cached input
    - priority | gpt-realtime audio, output, long context
    - text-embedding-3-small
    - web search tool calls
    """
    if not line_item:
        return LineItem("model", model, token_kind_in(token_type))
    tier, _, rest = line_item.rpartition("|")
    name, _, details = (part.strip() for part in rest.partition(","))
    is_fine_tune = name.startswith("ft:")  # its owner chose a part of its name
    words = (details if is_fine_tune else line_item).lower().replace("_", " ")
    if charge := next((charge for pattern, charge in _OTHER_CHARGES if pattern.search(words)), None):
        return LineItem(charge)
    name = _MODALITY.sub("", name)
    kind = token_kind_in(token_type or details) or ("input" if "embedding" in name else None)
    if not (model or (kind and name) or _MODEL.fullmatch(name.lower())):
        return LineItem("unknown")
    return LineItem("model", model or name, kind, tier.strip().lower().removesuffix(" api") or None)


def _report_by_columns(table: Table) -> str:
    report = next((report for column, report in _REPORTS_BY_COLUMN.items() if table.has(column)), None)
    if report is None and not table.columns <= _TIME_COLUMNS:
        raise BadInput(f"{table.name} has the time columns of OpenAI's exports, but no input_tokens or amount_value.")
    if report in ("completions", "embeddings"):  # other reports have these columns too
        reports = {openai_report_of(model) for model in set(table.texts("model")) if model}
        if reports in ({"embeddings"}, {"moderations"}):
            return reports.pop()
        if f"{DECISIONS}_usage_" in table.name:  # nothing but the download's name tells it from completions
            return DECISIONS
        if "completions" in reports:
            return "completions"
    # With no activity, only the download's name says that it is not about the models that most calls use.
    named = (
        one for one in {*_REPORTS_BY_COLUMN.values(), DECISIONS} - {"completions"} if f"{one}_usage_" in table.name
    )
    return report or next(named, IDLE)


def _export(table: Table, report: str, medium: str) -> Export:
    intervals = table.intervals(_time_column(table, "start_time"), _time_column(table, "end_time"))
    lines: Iterable[Line | None] = ()
    if report != IDLE and not table.columns <= _TIME_COLUMNS:
        lines = _cost_lines(table, intervals) if report == COST else _usage_lines(table, intervals, report)
    what = {COST: "costs", IDLE: "export without activity"}.get(report, f"{report.replace('_', ' ')} usage")
    return table.export("openai", f"OpenAI {what} ({medium})", report, lines, intervals, *_LABELS)


def _time_column(table: Table, column: str) -> str:
    """Choose the column of seconds, or its ISO twin if a spreadsheet has shortened the seconds to 1.79E+09."""
    is_intact = all(text and text.isdecimal() for text in set(table.texts(column)))
    return f"{column}_iso" if table.has(f"{column}_iso") and not is_intact else column


def _usage_lines(table: Table, intervals: list[Interval], report: str) -> Iterator[Line | None]:
    if report in _OTHER_USAGE:
        charge, column = _OTHER_USAGE[report]
        for interval, count in zip(intervals, table.counts(column), strict=True):
            amounts = Amounts(searches=count if charge.endswith("search") else None)
            yield Line(*interval, amounts, charge=charge, item=report.replace("_", " ")) if count else None
        return
    both = ("input_tokens", "output_tokens")
    counted = {"completions": both, DECISIONS: both, "embeddings": both[:1]}.get(report, ())
    table.require(f"OpenAI's {report} usage", *counted)
    names = ("input_tokens", "output_tokens", "input_cached_tokens", "input_cache_write_tokens", "num_model_requests")
    counts = zip(*map(table.counts, names), strict=True)
    # Before there was a count of text tokens, the totals were of text alone.
    audio_is_apart = not any(table.texts("input_text_tokens"))
    audio = zip(table.counts("input_audio_tokens"), table.counts("output_audio_tokens"), strict=True)
    terms = zip(table.texts("model"), table.texts("batch"), table.texts("service_tier"), strict=True)
    for index, (interval, figures, (audio_in, audio_out), (model, batch, tier)) in enumerate(
        zip(intervals, counts, audio, terms, strict=True)
    ):
        amounts = Amounts(*figures)
        if amounts.is_empty:
            yield None
            continue
        if empty := next((name for name in counted if getattr(amounts, name) is None), None):
            raise table.error_at(index, f"{empty} is empty")
        if audio_is_apart and (audio_in or audio_out):
            amounts += Amounts(audio_in, audio_out)
        yield Line(*interval, amounts, model, tier="batch" if (batch or "").lower() == "true" else tier)


def _cost_lines(table: Table, intervals: list[Interval]) -> Iterator[Line | None]:
    if not table.has("amount"):  # the API may give `amount` as null, which flattens to no amount_value
        table.require("OpenAI's costs", "amount_value")
    elif any(table.texts("amount")):
        raise BadInput(f"{table.name}: `amount` must hold a value and a currency, as it does in OpenAI's costs.")
    table.check_dollars("amount_currency")
    items = table.texts("line_item")
    is_itemised = any(items)
    terms = zip(items, table.texts("model"), table.texts("token_type"), strict=True)
    quantities = zip(table.amounts("quantity"), table.texts("quantity_unit"), strict=True)
    money = zip(table.amounts("amount_value"), table.texts("amount_currency"), strict=True)
    for index, (interval, (usd, currency), words, (quantity, unit)) in enumerate(
        zip(intervals, money, terms, quantities, strict=True)
    ):
        if usd is None:
            if currency:
                raise table.error_at(index, "amount_value is empty")
            yield None
            continue
        charge, model, kind, tier = parse_line_item(*words)
        if charge == "model" and model is None and is_itemised:
            charge = "unknown"
        amounts = Amounts()
        if kind and quantity is not None and unit in _TOKENS_PER_UNIT:
            amounts = _tokens(kind, round(quantity * _TOKENS_PER_UNIT[unit]))
        amounts.cost_usd = usd
        line = Line(*interval, amounts, model, charge, None if charge == "model" else words[0], kind, tier)
        line.is_long_context = "long context" in (words[0] or "")
        line.has_long_writes = kind == "cache_write" and "12h" in (words[2] or words[0] or "")
        yield line


def _tokens(kind: TokenKind, count: int) -> Amounts:
    output, read, written = (count if kind == one else 0 for one in ("output", "cache_read", "cache_write"))
    return Amounts(count - output, output, read, written)
