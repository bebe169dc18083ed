"""From rows of waste to findings and failed calls: which are worth telling, and which plan for a cache is best."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from spanledger.ledger.errors import BadInput
from spanledger.ledger.models import FailedCalls, Finding
from spanledger.ledger.pricing.caches import cache_rules
from spanledger.ledger.reports.causes import PARTS, Circumstances, explained
from spanledger.ledger.reports.totals import usd
from spanledger.ledger.reviews import EXAMINED, FAILED_CALL, LAST_RESORT, PLANS, message_and_character
from spanledger.ledger.store import Question, Snapshot, WasteRecord

EXAMPLES = 3

# A cache's findings are estimates. Below these shares of what an agent spent on a model, they may be noise.
_LEAST_SHARE_OF_A_CHANGE, _LEAST_SHARE_OF_A_PLAN = 0.01, 0.02
_FEWEST_WRITES = 3
"""Fewer writes that nobody read may just be first requests."""
_FEWEST_VERSIONS = 4
"""Fewer prompts that differ by some words may just be several agents, or a release."""


class Fault(NamedTuple):
    """The rows of one finding."""

    rows: list[WasteRecord]
    nanos: float
    call_count: int

    @property
    def main(self) -> WasteRecord:
        """The row that describes the finding: the one that saves most."""
        return max(self.rows, key=lambda row: (row.cost_nanos, row.kind_json))


def faults_in(rows: Iterable[WasteRecord]) -> list[Fault]:
    """The findings, the largest first. Their savings do not overlap."""
    examined: dict[tuple[str | None, ...], float] = defaultdict(float)
    by_finding: dict[int, list[WasteRecord]] = defaultdict(list)
    for row in rows:
        if row.kind == EXAMINED:
            examined[_whose(row)] += row.cost_nanos
        elif row.kind.cause != FAILED_CALL:
            by_finding[row.finding].append(row)
    faults = [
        Fault(some, sum(row.cost_nanos for row in some), sum(row.call_count for row in some))
        for some in by_finding.values()
    ]
    rivals: dict[tuple[object, ...], list[Fault]] = defaultdict(list)
    for fault in faults:
        main = fault.main
        rivals[(*_whose(main), main.kind.subject) if main.kind.plan else (main.finding,)].append(fault)
    found = (_best(some, examined[_whose(some[0].main)]) for some in rivals.values())
    return sorted(filter(None, found), key=lambda one: (-one.nanos, one.main.finding))


def _best(rivals: list[Fault], examined_nanos: float) -> Fault | None:
    """Plans for the same calls are alternatives, so only the best is a finding, and of equals the simplest."""

    def merit(fault: Fault) -> tuple[float, int]:
        plan = fault.main.kind.plan
        return fault.nanos, -PLANS.index(plan) if plan else 0

    simple = [one for one in rivals if one.main.kind.plan != LAST_RESORT]
    candidates = (max(some, key=merit) for some in (simple, rivals) if some)
    return next((one for one in candidates if one.call_count and _is_telling(one, examined_nanos)), None)


def _whose(row: WasteRecord) -> tuple[str | None, ...]:
    return row.provider, row.model, row.agent


def _is_telling(fault: Fault, examined_nanos: float) -> bool:
    kind = fault.main.kind
    if kind.plan:
        has_enough = kind.cause != "cache_never_read" or fault.call_count >= _FEWEST_WRITES
        return has_enough and fault.nanos > _LEAST_SHARE_OF_A_PLAN * examined_nanos
    if kind.cause in PARTS:
        has_enough = fault.call_count >= _FEWEST_VERSIONS or not all(row.kind.is_doubtful for row in fault.rows)
        return has_enough and fault.nanos > _LEAST_SHARE_OF_A_CHANGE * examined_nanos
    return fault.nanos > 0


def finding_of(snapshot: Snapshot, question: Question, fault: Fault, cost_nanos: float | None) -> Finding:
    main, kind = fault.main, fault.main.kind
    message, character = message_and_character(main.place)
    # A part that changes in only a few of the calls would send the reader looking for little.
    shown = [row for row in fault.rows if row.kind.also and 10 * row.cost_nanos >= fault.nanos]
    also = tuple(dict.fromkeys(cause for row in shown for cause in row.kind.also))
    where = Circumstances(cache_rules(main.provider, main.model), main.provider, message, character, also)
    description, advice = explained(kind, where)
    last_task = max(row.last_task for row in fault.rows if row.call_count)
    examples = snapshot.savings.examples(question, main.finding, last_task, EXAMPLES)
    return Finding.model_validate(
        {
            "finding_id": f"{main.finding:016x}",
            "cause": kind.cause,
            "saving_usd": usd(fault.nanos),
            "saving_pct": 100 * fault.nanos / max(cost_nanos or 0, fault.nanos),
            "calls": fault.call_count,
            "description": description,
            "advice": advice,
            "provider": main.provider,
            "model": main.model,
            "agent": main.agent,
            "part": PARTS.get(kind.cause),
            "message": message,
            "character": character,
            "looks_like": kind.looks_like,
            "setting": kind.subject or None if kind.cause == "settings_changed" else None,
            "tool": kind.subject if kind.cause == "repeated_tool_call" else None,
            "also": also,
            "stated_by_provider": any(row.kind.is_stated for row in fault.rows),
            "examples": [{"task_id": task_id, "subject_path": subject} for task_id, subject in examples],
        }
    )


def finding_key(finding_id: str | None) -> int | None:
    """Reads a `finding_id` as users paste it."""
    if finding_id is None:
        return None
    text = str(finding_id).strip().lower()
    if len(text) != 16 or text.strip("0123456789abcdef") or int(text, 16) >= 2**63:
        raise BadInput(f"{finding_id[:100]!r} is no finding's id. `spanledger savings` gives each finding's.")
    return int(text, 16)


def failed_calls(rows: Iterable[WasteRecord], whole_count: int) -> list[FailedCalls]:
    """The failed calls by their reason, the commonest first. `whole_count` includes those that have no row."""
    by_reason: dict[str, list[WasteRecord]] = defaultdict(list)
    for row in rows:
        if row.kind.cause == FAILED_CALL:
            by_reason[row.kind.subject].append(row)
    found = [
        FailedCalls(
            reason=reason,
            count=sum(row.call_count for row in some),
            cost_usd=usd(sum(row.cost_nanos for row in some)),
            missing_cost_usd=None
            if any(row.kind.is_doubtful for row in some)
            else usd(sum(row.missing_nanos for row in some)),
        )
        for reason, some in sorted(by_reason.items())
    ]
    found.sort(key=lambda one: -one.count)
    if (earlier := whole_count - sum(one.count for one in found)) > 0:
        found.append(FailedCalls(reason=None, count=earlier, cost_usd=None, missing_cost_usd=None))
    return found
