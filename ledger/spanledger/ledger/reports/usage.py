"""Spend by day, model, provider, agent, service, run or tag."""

from collections import Counter, defaultdict
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, FromClause, and_, func, literal_column, select, text, true

from spanledger.ledger.accounting.tally import NS_PER_DAY
from spanledger.ledger.errors import BadInput
from spanledger.ledger.models import UsageReport
from spanledger.ledger.reports.advice import advice_for
from spanledger.ledger.reports.figures import Fields, add_up, totals_of
from spanledger.ledger.reports.parameters import EPOCH, to_ns
from spanledger.ledger.store.rollups import summed
from spanledger.ledger.store.schema import HAS_MODEL_CALLS, SUMS, TASK_GAPS, run_events, subtotals, tags, tasks
from spanledger.ledger.text import label

MAX_GROUPS = 1_000

_KEYS: dict[str, ColumnElement[Any]] = {
    "day": subtotals.c.started_ns.op("/")(literal_column(str(NS_PER_DAY))),
    "model": subtotals.c.model,
    "provider": subtotals.c.provider,
    "agent": subtotals.c.agent,
    "service": subtotals.c.service,
    "run": subtotals.c.run_id,
}
_HAS_TASK_GAP = (tasks.c.status == "open") | (sum(tasks.c[name] for name in TASK_GAPS) > 0)


def usage_report(
    connection: Connection, group_by: str, since: datetime | None, until: datetime | None, run_id: str | None
) -> UsageReport:
    if since and until and since >= until:
        raise BadInput("since must be earlier than until, which is not included.")

    def chosen(run_column: Any, time_column: Any) -> list[ColumnElement[bool]]:
        conditions = [] if run_id is None else [run_column == run_id]
        conditions += [time_column >= to_ns(since)] if since else []
        return conditions + ([time_column < to_ns(until)] if until else [])

    key, source = _grouping(group_by)
    where = chosen(subtotals.c.run_id, subtotals.c.started_ns)
    sums = [func.count(subtotals.c.task.distinct()).label("task_count"), *(summed(subtotals.c[name]) for name in SUMS)]
    query = select(key.label("key"), *sums).select_from(source).where(*where).group_by(key)
    groups = [dict(row) for row in connection.execute(query).mappings()]
    whole = add_up(groups, SUMS)
    for sums_of_one in (*groups, whole):
        if sums_of_one["tool_call_count"] and not _has_model_calls(sums_of_one):
            sums_of_one.update(dict.fromkeys(SUMS[:6], 0))  # tools cost nothing, which is not unknown

    # A task's own gaps count for each group that it has spend in.
    of_tasks = (tasks.c.id, (tasks.c.status == "open").label("open_tasks"), *(tasks.c[name] for name in TASK_GAPS))
    gap_names = ("open_tasks", *TASK_GAPS)
    joined = select(key.label("key"), *of_tasks).select_from(source.join(tasks, tasks.c.id == subtotals.c.task))
    lacking = connection.execute(select(*of_tasks).where(_HAS_TASK_GAP, *chosen(tasks.c.run_id, tasks.c.started_ns)))
    by_task = {row["id"]: row for row in lacking.mappings()}
    by_group = defaultdict(list)
    if by_task or since:
        for row in connection.execute(joined.where(_HAS_TASK_GAP, *where).distinct()).mappings():
            by_group[row["key"]].append(row)
            by_task[row["id"]] = row
    of_runs = _run_gaps(connection, chosen(run_events.c.run_id, run_events.c.at_ns), where)
    total = totals_of({**whole, **add_up(by_task.values(), gap_names)}, **sum(of_runs.values(), Counter()))

    if group_by in ("model", "provider"):  # tools have neither
        groups = list(filter(_has_model_calls, groups))
    groups.sort(
        key=lambda group: group["key"] if group_by == "day" else (-(group["cost_nanos"] or 0), group["key"] or "")
    )
    items = [
        {
            **totals_of(
                {**group, **add_up(by_group[group["key"]], gap_names)},
                **(of_runs[group["key"]] if group_by == "run" else {}),
            ),
            "key": (EPOCH + timedelta(days=group["key"])).date().isoformat() if group_by == "day" else group["key"],
            "task_count": group["task_count"],
        }
        for group in (groups[-MAX_GROUPS:] if group_by == "day" else groups[:MAX_GROUPS])
    ]
    unpriced = select(subtotals.c.model).where(text(HAS_MODEL_CALLS), subtotals.c.unpriced_calls > 0, *where).distinct()
    advice = advice_for(total, connection.scalars(unpriced) if whole["unpriced_calls"] else ())
    report = {"group_by": group_by, "since": since, "until": until, "group_count": len(groups)}
    return UsageReport.model_validate({**report, "items": items, "total": total, "advice": advice})


def _has_model_calls(sums: Fields) -> bool:
    return bool(sums["llm_step_count"] or sums["failed_llm_step_count"])


def _grouping(group_by: str) -> tuple[ColumnElement[Any], FromClause]:
    if group_by in _KEYS:
        return _KEYS[group_by], subtotals
    if group_by.startswith(("tag:", "tag.")) and (name := label(group_by[4:])):
        return tags.c.value, subtotals.outerjoin(tags, (tags.c.task == subtotals.c.task) & (tags.c.name == name))
    raise BadInput(f"Usage can be grouped by {', '.join(_KEYS)} or tag:NAME, not by {group_by!r}.")


def _run_gaps(
    connection: Connection, of_events: list[ColumnElement[bool]], of_spend: list[ColumnElement[bool]]
) -> dict[str, Counter[str]]:
    """By run. An open run counts if it began in the range or has spend there."""
    end, run_id = run_events.alias(), run_events.c.run_id
    same = (end.c.run_id == run_id, end.c.execution_id.is_not_distinct_from(run_events.c.execution_id))
    is_open = (run_events.c.kind == "run_start") & ~select(end.c.kind).where(end.c.kind == "run_end", *same).exists()
    has_spend = select(subtotals.c.task).where(subtotals.c.run_id == run_id, *of_spend).exists()
    gaps: dict[str, Counter[str]] = defaultdict(Counter)
    for name in connection.scalars(select(run_id).where(is_open, and_(true(), *of_events) | has_spend)):
        gaps[name]["open_runs"] = 1
    dropped = select(run_id, summed(run_events.c.dropped_spans)).where(run_events.c.dropped_spans > 0, *of_events)
    for name, count in connection.execute(dropped.group_by(run_id)):
        gaps[name]["dropped_spans"] = count
    return gaps
