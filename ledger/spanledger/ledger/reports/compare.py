"""Two runs or two sessions, side by side."""

from collections.abc import Iterator

from spanledger.ledger.errors import BadInput, NotFound
from spanledger.ledger.figures import Hidden, gaps_hiding
from spanledger.ledger.models import Change, Comparison, Side
from spanledger.ledger.reports.gates import Limits, check_gate
from spanledger.ledger.reports.parameters import check_choice
from spanledger.ledger.reports.runs import read_runs
from spanledger.ledger.reports.sessions import read_sessions
from spanledger.ledger.reports.subjects import bound_of, compare_subjects, difference
from spanledger.ledger.reports.totals import Fields
from spanledger.ledger.reports.wording import raised
from spanledger.ledger.store import Snapshot

# Each figure, with what a gap must hide to make it a lower bound. A rate or a mean duration describes what was seen.
_FIGURES: dict[str, Hidden | None] = {
    "estimated_cost_usd": "cost",
    **dict.fromkeys(("total_tokens", "total_input_tokens", "total_output_tokens", "cached_input_tokens"), "tokens"),
    **dict.fromkeys(("llm_step_count", "tool_call_count"), "calls"),
    "task_count": "tasks",
    "failed_count": "outcomes",
    "cache_hit_pct": None,
    "wasted_cost_usd": "cost",
    "avg_cost_per_task_usd": "cost",
    "avg_tokens_per_task": "tokens",
    "avg_duration_ms": None,
}
_SESSION_FIGURES = _FIGURES | {"fallback_count": "calls", "wall_time_ms": "outcomes", "elapsed_ms": "calls"}


def compare(snapshot: Snapshot, a: str, b: str, limits: Limits, *, kind: str | None, top: int) -> Comparison:
    if top < 1:
        raise BadInput(f"top must be 1 or more, not {top}.")
    kind, (fields_a, fields_b) = _find(snapshot, [a, b], kind)
    side_a, side_b = Side.model_validate({**fields_a, "id": a}), Side.model_validate({**fields_b, "id": b})
    for side in (side_a, side_b):
        if not side.task_count:
            raise BadInput(f"The run {side.id!r} has no tasks, so there is nothing to compare.")
    changes = [_change(name, fields_a, fields_b) for name in (_SESSION_FIGURES if kind == "sessions" else _FIGURES)]
    subjects = compare_subjects(snapshot, kind, side_a, side_b, top)
    return Comparison.model_validate(
        {
            "kind": kind,
            "a": side_a,
            "b": side_b,
            "verdict": _verdict(changes[0]),
            "changes": changes,
            **subjects,
            "warnings": list(_warnings(side_a, side_b, subjects["only_in_a_count"], subjects["only_in_b_count"])),
            "gate": check_gate(b, side_b, limits, baseline=(a, side_a)),
        }
    )


def _find(snapshot: Snapshot, ids: list[str], kind: str | None) -> tuple[str, list[Fields]]:
    check_choice("kind", kind, ("runs", "sessions"))
    found = {
        "sessions": read_sessions(snapshot, ids),
        "runs": read_runs(snapshot, [one for one in ids if snapshot.runs.exists(one)]),
    }
    # A session outside any run is a run too. As a session it has more to compare.
    counts = [[side["task_count"] for side in sides] for sides in found.values()]
    for option in (kind,) if kind else ("sessions", "runs") if counts[0] == counts[1] else ("runs", "sessions"):
        if len(found[option]) == 2:
            return option, found[option]
    known = {side[f"{option[:-1]}_id"] for option in found if kind in (None, option) for side in found[option]}
    for missing in ids:
        if missing not in known:
            raise NotFound(f"There is no {kind[:-1] if kind else 'run or session'} {missing!r}.")
    raise BadInput("One of the two is a run and the other a session. Compare two runs or two sessions.")


def _change(name: str, side_a: Fields, side_b: Fields) -> Change:
    a, b = side_a[name], side_b[name]
    change = difference(a, b)
    return Change(
        name=name,
        a=a,
        b=b,
        change=change,
        change_pct=None if change is None or not a else 100 * change / a,
        bound=bound_of(_is_whole(name, side_a), _is_whole(name, side_b)),
    )


def _is_whole(figure: str, side: Fields) -> bool:
    if figure == "wasted_cost_usd":  # work that is still going on may yet fail
        return not (side["wasted_gaps"] or side["gaps"]["open_tasks"] or side["gaps"]["open_runs"])
    hidden = _SESSION_FIGURES[figure]
    return hidden is None or not any(side["gaps"][gap] for gap in gaps_hiding(hidden))


def _verdict(cost: Change) -> str:
    """It names a direction only where the gaps cannot reverse it."""
    if cost.change is None:
        sides = " and ".join(name for name, figure in (("A", cost.a), ("B", cost.b)) if figure is None)
        return f"The change in cost is unknown, since the cost of {sides} is unknown."
    if cost.bound == "exact" and not cost.change:
        return "The cost did not change."
    if cost.bound == "unknown":
        return "The change in cost is unknown, since A and B are both incomplete."
    if cost.bound == "at_least" and cost.change <= 0:
        return "Whether B costs more or less is unknown, since B is incomplete."
    if cost.bound == "at_most" and cost.change >= 0:
        return "Whether B costs more or less is unknown, since A is incomplete."
    if cost.change_pct is None:
        return "The cost rose from nothing."
    size = f"{abs(cost.change_pct):,.1f}" if abs(cost.change_pct) >= 0.1 else f"{abs(cost.change_pct):.1g}"
    return f"The cost {'rose' if cost.change > 0 else 'fell'} by {'' if cost.bound == 'exact' else 'at least '}{size}%."


def _warnings(a: Side, b: Side, only_in_a: int, only_in_b: int) -> Iterator[str]:
    sides = (a,) if a.id == b.id else (a, b)
    yield from (f"{side.id!r} is incomplete, so its figures are lower bounds." for side in sides if not side.complete)
    if only_in_a or only_in_b:
        yield f"The two cover different subjects: {only_in_a} only in {a.id!r} and {only_in_b} only in {b.id!r}."
    if a.estimated_cost_usd == 0:
        yield f"The baseline {a.id!r} cost nothing, so the change in cost has no percentage."
    if _unfinished(b) > _unfinished(a):
        yield (
            f"More tasks failed, or were cancelled, interrupted or skipped: {_unfinished(b)} in {b.id!r} against"
            f" {_unfinished(a)} in {a.id!r}. Work that is not done costs less."
        )
    for side in sides:
        if caveats := raised(side.caveats):
            yield f"The cost of {side.id!r} may be off ({caveats})."


def _unfinished(side: Side) -> int:
    return side.task_count - side.completed_count - side.open_count
