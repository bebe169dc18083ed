"""The savings report: the findings, how much was examined, and beside them what tools and failures cost."""

from collections.abc import Iterator
from dataclasses import replace

from spanledger.ledger.models import SavingsReport
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.reports.alternatives import CAUTION, WhatIf, alternatives
from spanledger.ledger.reports.findings import failed_calls, faults_in, finding_of
from spanledger.ledger.reports.parameters import Period
from spanledger.ledger.reports.questions import typo_hints
from spanledger.ledger.reports.tools import tools_of
from spanledger.ledger.reports.totals import FieldValues, gaps_of_runs, totals_of, usd, waste_of
from spanledger.ledger.reports.wording import at_least, money, percent
from spanledger.ledger.reviews import EXAMINED
from spanledger.ledger.store import Filter, Question, Snapshot
from spanledger.ledger.sums import Sums, add_up

MAX_FINDINGS = 50
TOOLS_LISTED = 5
CALLS_READ_FOR_TOOLS = 20_000
"""What a tool's results cost is worked out call by call. Beyond this many model calls, a sample of tasks gives it."""

_ENDED_BADLY = ("failed", "cancelled")
_NEARLY_ALL_PCT = 99.95


def savings_report(
    snapshot: Snapshot, question: Question, period: Period, asked: list[WhatIf], book: PriceBook | None
) -> SavingsReport:
    """`book` is needed only if any alternatives are asked for."""
    hints, question = typo_hints(snapshot, question), _with_run_in_window(question)
    rows, (sums, of_failed_tasks) = snapshot.savings.waste(question), _spend(snapshot, question)
    total, faults, cost_nanos = totals_of(sums), faults_in(rows), sums.stated().cost_nanos
    # A pass at another model can put a part of a call's cost outside a filter that its call is in.
    examined_nanos = min(sum(row.cost_nanos for row in rows if row.kind == EXAMINED), cost_nanos or 0)
    saving_nanos = sum(fault.nanos for fault in faults)
    figures = {
        "cost_usd": total["estimated_cost_usd"],
        "missing_cost_usd": total["missing_cost_usd"],
        "complete": total["complete"],
        "examined_cost_usd": usd(examined_nanos),
        "examined_pct": 100 * examined_nanos / cost_nanos if cost_nanos else None,
        "saving_usd": usd(saving_nanos),
        "saving_pct": 100 * saving_nanos / cost_nanos if cost_nanos else None,
    }
    failed_tasks = waste_of([one for _, one in of_failed_tasks])
    return SavingsReport.model_validate(
        {
            **figures,
            **_tools(snapshot, question, sums),
            "run_id": question.window.run_id,
            "since": period.since,
            "until": period.until,
            "verdict": " ".join(_verdict(figures, sums)),
            "findings": [finding_of(snapshot, question, fault, cost_nanos) for fault in faults[:MAX_FINDINGS]],
            "finding_count": len(faults),
            "alternatives": alternatives(snapshot, question, asked, book) if book else [],
            "caution": CAUTION if asked else None,
            "failed_call_count": sums.failed_llm_step_count,
            "failed_calls": failed_calls(rows, sums.failed_llm_step_count),
            "failed_tasks": {
                "count": sum(count for count, _ in of_failed_tasks),
                "cost_usd": failed_tasks["wasted_cost_usd"],
                "missing_cost_usd": failed_tasks["missing_cost_usd"],
            },
            "hints": hints,
            "gate": None,
            "prices_as_of": snapshot.prices.as_of(),
        }
    )


def _with_run_in_window(question: Question) -> Question:
    """Takes `run=ID` for the run itself, which has sums of its own."""
    (only,) = question.filters if len(question.filters) == 1 else (Filter(""),)
    if only.dimension != "run" or only.excluded or len(only.allowed) > 1 or question.window.run_id:
        return question
    return replace(question, filters=(), window=replace(question.window, run_id=str(next(iter(only.allowed)) or "")))


def _spend(snapshot: Snapshot, question: Question) -> tuple[Sums, list[tuple[int, Sums]]]:
    """All the spend that matches, and the number and the spend of its failed and its cancelled tasks."""
    of_runs = list(gaps_of_runs(snapshot, question).values())
    if question.is_whole_run:
        by_status = snapshot.runs.by_status([question.window.run_id or ""])
        ended_badly = [(one.task_count, one.sums) for one in by_status if one.status in _ENDED_BADLY]
        return add_up([*of_runs, *(one.sums for one in by_status)]), ended_badly
    failed = replace(question, filters=(*question.filters, Filter("status", frozenset(_ENDED_BADLY))))
    ended_badly = [(one.task_count, one.sums) for one in snapshot.usage.groups(failed)]
    return add_up([*of_runs, *(one.sums for one in snapshot.usage.groups(question))]), ended_badly


def _tools(snapshot: Snapshot, question: Question, sums: Sums) -> FieldValues:
    share = min(CALLS_READ_FOR_TOOLS / max(sums.llm_step_count, 1), 1)
    calls = list(snapshot.calls.in_threads_matching(question, share))
    read_nanos = sum(call.cost_nanos or 0 for call in calls)
    scale = sums.cost_nanos / read_nanos if share < 1 and read_nanos and sums.cost_nanos else 1
    costly = sorted(tools_of(calls), key=lambda tool: -(tool.estimated_cost_usd or 0))[:TOOLS_LISTED]
    return {
        "tools": [
            {"name": tool.name, "call_count": round(tool.call_count * scale), "cost_usd": cost_usd * scale}
            for tool in costly
            if (cost_usd := tool.estimated_cost_usd)
        ],
        "tools_sample_pct": 100 / scale if share < 1 else None,
    }


def _verdict(figures: FieldValues, sums: Sums) -> Iterator[str]:
    cost, examined_pct = at_least(money(figures["cost_usd"]), complete=figures["complete"]), figures["examined_pct"]
    if not figures["cost_usd"]:
        is_unknown = figures["cost_usd"] is None and (sums.llm_step_count or sums.failed_llm_step_count)
        yield "These calls have no known cost, so no saving can be worked out." if is_unknown else "Nothing was spent."
        return
    if not examined_pct:
        yield f"None of {cost} could be examined, so nothing is known of what could be saved."
    elif figures["saving_usd"]:
        yield f"{money(figures['saving_usd'])} of {cost} could be saved, which is {percent(figures['saving_pct'])}."
    else:
        part = "" if examined_pct >= _NEARLY_ALL_PCT else "the examined part of "
        yield f"There is nothing to save in {part}{cost}."
    if examined_pct >= _NEARLY_ALL_PCT:
        yield "All of it was examined." if figures["complete"] else "All that has a known cost was examined."
        return
    if examined_pct:
        yield f"{money(figures['examined_cost_usd'])}, or {percent(examined_pct)}, could be examined."
    yield "Only the requests that `instrument()` reads in a Python process can be."
