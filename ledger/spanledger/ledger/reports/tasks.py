"""Usage rows and their steps."""

import json
from functools import partial
from typing import Any, NamedTuple, get_args

from msgspec.structs import asdict

from spanledger.ledger.errors import NotFound
from spanledger.ledger.figures import total
from spanledger.ledger.models import TaskDetail, TaskPage, TaskStatus, UsagePage
from spanledger.ledger.models.text import figures_only
from spanledger.ledger.reports.advice import advice_for
from spanledger.ledger.reports.calls import call_of, subagent_of
from spanledger.ledger.reports.parameters import Paging, check_choice, from_ns
from spanledger.ledger.reports.questions import hints_for
from spanledger.ledger.reports.totals import Fields, totals_of
from spanledger.ledger.reports.trace_links import TraceViewer
from spanledger.ledger.store import Question, Snapshot, StepRecord, TaskOrder, TaskRecord
from spanledger.ledger.text import PREVIEW_CHARS, storable

_SORTS: dict[str, TaskOrder] = {
    "total_tokens": "total_tokens",
    "estimated_cost_usd": "cost_nanos",
    "duration_ms": "duration_ms",
}


def row_of(task: TaskRecord, viewer: TraceViewer | None) -> Fields:
    return {
        **asdict(task),
        **totals_of(task.sums),
        "user": task.user_id,
        "calls_awaiting_parent": task.sums.calls_without_parent if task.status == "open" else 0,
        "trace_url": viewer and viewer.url(task.trace_id, task.started_ns, task.ended_ns),
        "created_at": from_ns(task.started_ns),
        "steps": None if task.steps is None else list(map(_step, task.steps)),
    }


def _step(step: StepRecord) -> Fields:
    """Each role's model takes the fields that it has."""
    fields = asdict(step)
    if step.role == "tool":
        fields["content_preview"] = step.content
    elif step.role == "ai":
        fields["total_tokens"] = total(step.input_tokens, step.output_tokens)
        fields["tool_calls"] = json.loads(step.tool_calls) if step.tool_calls else []
    return fields


class RowChoice(NamedTuple):
    """What every list of usage rows can be asked for."""

    page: Paging
    sort: str | None
    steps: bool
    complete: bool | None

    def arguments(self) -> dict[str, Any]:
        """For the store's queries."""
        check_choice("sort", self.sort, _SORTS)
        order = _SORTS[self.sort] if self.sort else None
        return {**vars(self.page), "largest_first": order, "with_steps": self.steps, "complete": self.complete}


def usage_page(
    snapshot: Snapshot, run_id: str, rows: RowChoice, viewer: TraceViewer | None, prefix: str | None, status: str | None
) -> UsagePage:
    check_choice("status", status, get_args(TaskStatus))
    found = snapshot.tasks.of_run(run_id, subject_prefix=prefix and storable(prefix), status=status, **rows.arguments())
    return UsagePage.model_validate({"items": [row_of(task, viewer) for task in found], **vars(rows.page)})


def task_page(snapshot: Snapshot, question: Question, rows: RowChoice, viewer: TraceViewer | None) -> TaskPage:
    """The tasks behind any figure."""
    items = [row_of(task, viewer) for task in snapshot.tasks.matching(question, **rows.arguments())]
    is_all = not rows.page.offset and len(items) < rows.page.limit
    count = len(items) if is_all else snapshot.tasks.count_matching(question, rows.complete)
    hints = hints_for(snapshot, question)
    return TaskPage.model_validate({"items": items, **vars(rows.page), "task_count": count, "hints": hints})


def task_detail(snapshot: Snapshot, task_id: str, viewer: TraceViewer | None) -> TaskDetail:
    if (task := snapshot.tasks.one(task_id)) is None:
        raise NotFound(f"There is no task {task_id!r}.")
    row, calls = row_of(task, viewer), list(map(call_of, snapshot.calls.of_task(task)))
    subagents = list(map(subagent_of, snapshot.calls.subagents_of_task(task)))
    unpriced = (call.model_name for call in calls if "unpriced_calls" in call.lacks)
    advice = advice_for(snapshot, row, unpriced, partial(snapshot.findings.of_task, task.id))
    steps = task.steps or []
    sizes = {step.step_index: size for step in steps if (size := _chars(step))}
    of_results = {step.step_index for step in steps if step.role == "tool"}
    details: Fields = {"calls": calls, "subagents": subagents, "advice": advice, "hints": _about_text(steps)}
    details |= {"step_chars": sizes, "result_chars": {index: sizes[index] for index in sizes if index in of_results}}
    return TaskDetail.model_validate({**row, **details})


def _about_text(steps: list[StepRecord]) -> list[str]:
    if figures_only.get():
        return ["This token reads figures only. SPANLEDGER_TOKEN also reads messages and errors."]
    if not steps or any(step.content for step in steps):
        return []
    return [
        "This task has no message text. To keep it from now on, call `instrument(content=True)`, or "
        "`instrument(export_content=True)` if the spans reach the ledger through a server. "
        "A plain SDK's call also needs a `model_call` around it."
    ]


def _chars(step: StepRecord) -> int | None:
    """Steps from before format 0006 have no size of their own. Their text gives it, unless that is a cut preview."""
    if size := step.chars or step.result_chars:
        return size
    is_whole = step.content and (step.role != "tool" or len(step.content) < PREVIEW_CHARS)
    return len(step.content or "") if is_whole else None
