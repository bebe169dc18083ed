"""The two run routes under the names that file-summary services use."""

from typing import TYPE_CHECKING, Any

from fastapi import APIRouter
from pydantic import BaseModel, create_model

from spanledger.api.parameters import PROBLEMS, RowQuery, TheLedger
from spanledger.ledger import models

router = APIRouter(prefix="/repo-knowledge/file-summary-runs", responses=PROBLEMS)

_RENAMED = {"run_id": "file_summary_run_id", "task_count": "file_count", "avg_tokens_per_task": "avg_tokens_per_file"}
_TOKEN_SUMS = (
    *("total_input_tokens", "total_output_tokens", "total_tokens"),
    *("cached_input_tokens", "cache_write_tokens", "reasoning_tokens", "wasted_tokens"),
)


def _variant(name: str, source: type[BaseModel], **overrides: Any) -> Any:
    fields: dict[str, Any] = {
        _RENAMED.get(field, field): (int, ...) if field in _TOKEN_SUMS else (info.annotation, info)
        for field, info in source.model_fields.items()
    }
    return create_model(name, **fields | overrides)


if TYPE_CHECKING:
    FileUsageRow = BaseModel
    FileRunSummary = BaseModel
else:
    FileUsageRow = _variant("FileUsageRow", models.UsageRow)
    FileModelTotals = _variant("FileModelTotals", models.ModelTotals)
    FileRunSummary = _variant("FileRunSummary", models.RunSummary, models=(list[FileModelTotals], ...))


class FileUsagePage(BaseModel):
    items: list[FileUsageRow]
    limit: int
    offset: int


def _converted(source: BaseModel) -> dict[str, Any]:
    """An unreported token sum is 0 here. `complete` and `gaps` still say that it is unknown."""
    return {_RENAMED.get(name, name): (value or 0) if name in _TOKEN_SUMS else value for name, value in source}


@router.get("/{file_summary_run_id:text}/usage/summary")
def file_run_summary(ledger: TheLedger, file_summary_run_id: str) -> FileRunSummary:
    summary = ledger.run_summary(file_summary_run_id)
    return FileRunSummary.model_validate({**_converted(summary), "models": list(map(_converted, summary.models))})


@router.get("/{file_summary_run_id:text}/usage")
def file_run_usage(ledger: TheLedger, file_summary_run_id: str, query: RowQuery) -> FileUsagePage:
    page = ledger.run_usage(file_summary_run_id, **query)
    return FileUsagePage.model_validate({**dict(page), "items": list(map(_converted, page.items))})
