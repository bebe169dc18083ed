"""Answers as CSV, in which users' text stays text."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from spanledger.ledger.models import Call, TaskPage, Totals, UsageReport, UsageRow

CsvRow = list[Any]

# Spreadsheets refer to columns by position, so these never move. Any other field of the models follows them.
_FIRST_COLUMNS = {
    "tasks": """
        task_id run_id subject_path status total_input_tokens total_output_tokens total_tokens cached_input_tokens
        cache_write_tokens reasoning_tokens llm_step_count tool_call_count failed_llm_step_count estimated_cost_usd
        complete gaps caveats session_id trace_id trace_url subject_id model_provider model_name error_type
        error_message diagnostic_code skip_reason duration_ms created_at tags steps user service environment
    """,
    "calls": """
        run_id session_id task_id call_index type status agent call_kind metric_key event_id event_name
        used_fallback model_provider model_name response_id tool_name tool_call_id input_tokens output_tokens
        total_tokens cached_input_tokens cache_write_tokens cache_write_1h_tokens reasoning_tokens
        estimated_cost_usd started_at ttft_ms elapsed_ms tool_latency_ms error_type error_message lacks spans price
        node units passes assumptions user tags
    """,
    "groups": """
        task_count estimated_cost_usd cached_input_tokens cache_write_tokens reasoning_tokens total_input_tokens
        total_output_tokens total_tokens llm_step_count tool_call_count failed_llm_step_count complete gaps caveats
    """,
}
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def record_rows(
    records: Iterable[dict[str, Any]], what: str, *, steps: bool, more: Iterable[str] = ()
) -> Iterator[CsvRow]:
    """A header, and then a row for each task or call."""
    fields = Call.model_fields if what == "calls" else UsageRow.model_fields
    yield (columns := [name for name in _columns(what, [*fields, *more]) if steps or name != "steps"])
    for record in records:
        yield [_cell(record[name]) for name in columns]


def answer_rows(answer: UsageReport | TaskPage, items: Iterable[Totals]) -> Iterator[CsvRow]:
    """A header, and then a row for each of an answer's groups or tasks."""
    records = (item.model_dump(mode="json") for item in items)
    if isinstance(answer, TaskPage):
        first = list(islice(records, 1))
        yield from record_rows(chain(first, records), "tasks", steps=any("steps" in one for one in first))
        return
    figures = _columns("groups", Totals.model_fields)
    # No row shows a run's own gaps, or that `top` left groups out. A row for the total would spoil sums.
    of_all = {
        "all_groups_count": answer.group_count,
        "all_groups_cost_usd": answer.total.estimated_cost_usd,
        "all_groups_complete": answer.total.complete,
    }
    yield [*answer.dimensions, *figures, *of_all]
    for record in records:
        yield list(map(_cell, (*record["keys"].values(), *(record[name] for name in figures), *of_all.values())))


def _columns(what: str, fields: Iterable[str]) -> list[str]:
    return list(dict.fromkeys([*_FIRST_COLUMNS[what].split(), *fields]))


def _cell(value: Any) -> Any:
    """A value for a cell. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, str):
        could_run = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r", "\n"))
        return f"'{value}" if could_run else value
    if isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False)
    return f"{value:.9f}" if isinstance(value, float) else value
